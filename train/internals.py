"""Every use of a private part of torch or DeepSpeed. Each has a test that fails when the library moves it."""

from datetime import timedelta

import deepspeed
from torch.distributed.distributed_c10d import _set_pg_timeout


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed would spend minutes, and need a compiler, to build an op that only inference uses."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def set_collective_timeout(engine: deepspeed.DeepSpeedEngine, seconds: float) -> None:
    """The timeout given at start-up does not reach the group that reduces gradients."""
    for group in (None, engine.data_parallel_group):
        _set_pg_timeout(timedelta(seconds=seconds), group)


def expose_optimizer_state(engine: deepspeed.DeepSpeedEngine) -> None:
    """ZeRO 1 and 2 link parameters to their state once the first group has stepped, and so miss every later group."""
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer._relink_hp_params_optimizer_state()
