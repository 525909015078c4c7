"""Every use of a private API of torch or DeepSpeed. Each has a test that fails when the library changes it."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, cast

import deepspeed
import torch
from torch import Tensor, distributed, nn
from torch.distributed import ProcessGroup
from torch.distributed.distributed_c10d import _get_default_group, _set_pg_timeout

_DEEPSPEED_COLLECTIVES = (
    "all_reduce",
    "reduce",
    "broadcast",
    "all_gather",
    "all_gather_into_tensor",
    "reduce_scatter_tensor",
)
LOSS_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def skip_shared_memory_op() -> None:
    """On a CPU, DeepSpeed would spend minutes, and need a compiler, to build an op that only inference uses."""
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def allow_fp16_on_cpu() -> None:
    """DeepSpeed refuses fp16 on CPUs that are slow at it, so an fp16 recipe could not be tested on them."""
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


def onednn_linear(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """torch has no public way to give an fp32 product of plain tensors to oneDNN."""
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(hidden, weight, bias, "none", [], ""))


def set_collective_timeout(group: ProcessGroup | None, seconds: float) -> None:
    """The timeout given at start-up does not reach the group that reduces gradients."""
    _set_pg_timeout(timedelta(seconds=seconds), group)


def expose_optimizer_state(engine: deepspeed.DeepSpeedEngine) -> None:
    """Make `safe_get_full_optimizer_state` work for all parameter groups.

    ZeRO 1 and 2 link parameters to their state after the first group's step, before later groups have any state.
    """
    if engine.zero_optimization_stage() in (1, 2):
        engine.optimizer._relink_hp_params_optimizer_state()


def loss_scaler(engine: deepspeed.DeepSpeedEngine) -> Any:
    """fp16's dynamic loss scaler. LOSS_SCALER_STATE names the attributes that a checkpoint must keep."""
    return engine.optimizer.loss_scaler


def local_weights(parameter: nn.Parameter) -> Tensor:
    """The weights that this rank holds: all of them, or its shard under ZeRO-3."""
    weights: Tensor = getattr(parameter, "ds_tensor", parameter)
    return weights.data


def full_numel(parameter: nn.Parameter) -> int:
    """The number of weights on all ranks together. Under ZeRO-3, `numel()` is 0."""
    return int(getattr(parameter, "ds_numel", parameter.numel()))


def collective_sequence() -> int:
    """How many collectives this rank has started in the default group."""
    return int(cast(Any, _get_default_group())._get_sequence_number_for_group())


def flight_records() -> list[dict[str, Any]]:
    """This rank's latest collectives, oldest first, from torch's flight recorder. The JSON dump avoids unpickling."""
    library: Any = torch._C._distributed_c10d
    dump = library._dump_nccl_trace_json if torch.cuda.is_available() else library._dump_fr_trace_json
    return list(json.loads(dump()).get("entries", ()))


def time_collectives(communicating: Callable[[], AbstractContextManager[None]]) -> None:
    """Run DeepSpeed's collectives inside `communicating`. It has no hook for this, but they all use one object."""

    class TimedWork:
        def __init__(self, work: Any) -> None:
            self._work = work

        def wait(self) -> Any:
            with communicating():
                return self._work.wait()

        def __getattr__(self, name: str) -> Any:
            return getattr(self._work, name)

    def timed(collective: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with communicating():
            work = collective(*arguments, **options)
        return None if work is None else TimedWork(work)

    backend = deepspeed.comm.comm.cdb
    for name in _DEEPSPEED_COLLECTIVES:
        setattr(backend, name, partial(timed, getattr(backend, name)))


@contextmanager
def rerouted_collectives(
    route: Callable[[str, Tensor, Callable[[Any], Any]], None],
    min_bytes: int,
    communicating: Callable[[], AbstractContextManager[None]],
) -> Iterator[None]:
    """Send DeepSpeed's large all-reduces and all-gathers over all ranks to `route`.

    `route` gets the collective's name, its tensor, and a function that runs the original call on a given process group.
    """
    backend = deepspeed.comm.comm.cdb
    all_reduce, all_gather = backend.all_reduce, backend.all_gather_into_tensor

    def send(name: str, tensor: Tensor, group: Any, is_plain: bool, on_group: Callable[[Any], Any]) -> Any:
        spans_all_ranks = distributed.get_world_size(group) == distributed.get_world_size()
        if not (is_plain and spans_all_ranks and tensor.nbytes >= min_bytes and tensor.is_contiguous()):
            return on_group(group)
        with communicating():
            return route(name, tensor, lambda other: on_group(other or group))

    def reduced(tensor: Tensor, op: Any = distributed.ReduceOp.SUM, group: Any = None, async_op: bool = False) -> Any:
        is_plain = not async_op and backend._reduce_op(op) == distributed.ReduceOp.SUM
        return send("all_reduce", tensor, group, is_plain, lambda chosen: all_reduce(tensor, op, chosen, async_op))

    def gathered(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
        on_group = partial(all_gather, output_tensor, input_tensor, async_op=async_op)
        return send("all_gather", output_tensor, group, not async_op, lambda chosen: on_group(group=chosen))

    backend.all_reduce, backend.all_gather_into_tensor = reduced, gathered
    try:
        yield
    finally:
        backend.all_reduce, backend.all_gather_into_tensor = all_reduce, all_gather
