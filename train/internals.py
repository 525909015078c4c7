"""Every use of a private part of torch or DeepSpeed. Each has a test that fails when the library moves it."""

from datetime import timedelta
from typing import Any

import deepspeed
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import _set_pg_timeout

LOSS_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed would spend minutes, and need a compiler, to build an op that only inference uses."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def allow_fp16_on_cpu() -> None:
    """DeepSpeed refuses it where the CPU is slow at it, which would leave a GPU recipe untestable there."""
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


def set_collective_timeout(group: ProcessGroup | None, seconds: float) -> None:
    """The timeout given at start-up does not reach the group that reduces gradients."""
    _set_pg_timeout(timedelta(seconds=seconds), group)


def expose_optimizer_state(engine: deepspeed.DeepSpeedEngine) -> None:
    """ZeRO 1 and 2 link parameters to their state once the first group has stepped, and so miss every later group."""
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer._relink_hp_params_optimizer_state()


def loss_scaler(engine: deepspeed.DeepSpeedEngine) -> Any:
    """fp16's moving loss scale. The attributes in LOSS_SCALER_STATE decide its next move."""
    return engine.optimizer.loss_scaler
