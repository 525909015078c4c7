"""Every use of a private part of torch or DeepSpeed. Each has a test that fails when the library moves it."""

from datetime import timedelta
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address
from torch.distributed.distributed_c10d import _set_pg_timeout


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed would spend minutes, and need a compiler, to build an op that only inference uses."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def set_collective_timeout(engine: deepspeed.DeepSpeedEngine, seconds: float) -> None:
    """The timeout given at start-up does not reach the group that reduces gradients."""
    for group in (None, engine.data_parallel_group):
        _set_pg_timeout(timedelta(seconds=seconds), group)


class _DataOnlyCheckpoints(TorchCheckpointEngine):  # type: ignore[misc]
    def load(self, path: str, map_location: Any = None) -> Any:
        with torch.serialization.safe_globals([set, LossScaler, DynamicLossScaler, ZeroStageEnum, fragment_address]):
            return torch.load(path, map_location="cpu", weights_only=True)


def refuse_code_in_checkpoints(engine: deepspeed.DeepSpeedEngine) -> None:
    """DeepSpeed unpickles checkpoints without limits, which would run whatever one holds."""
    engine.checkpoint_engine = _DataOnlyCheckpoints(engine._config)
