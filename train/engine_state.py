"""The engine's weights and optimizer state as whole tensors, however ZeRO has split them.

Each function here runs collectives, so every rank must call it.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from deepspeed import DeepSpeedEngine, utils, zero
from torch import Tensor, nn

from pangu_dialogue.errors import ModelError, OutputError
from pangu_dialogue.model.loss import PackedRows
from pangu_dialogue.train import internals
from pangu_dialogue.train.checkpoints import read_checkpoint, write_checkpoint
from pangu_dialogue.train.engine import leader_first, optimize
from pangu_dialogue.train.ranks import Rank

_WEIGHT = "weight"
_KINDS = (_WEIGHT, "exp_avg", "exp_avg_sq")


def _get(engine: DeepSpeedEngine, parameter: nn.Parameter, kind: str) -> Tensor:
    tensor: Tensor
    if not engine.zero_optimization():
        tensor = parameter if kind == _WEIGHT else engine.basic_optimizer.state[parameter][kind]
    elif kind == _WEIGHT:
        tensor = utils.safe_get_full_fp32_param(parameter)
    else:
        tensor = utils.safe_get_full_optimizer_state(parameter, kind)
    return tensor


@torch.no_grad()
def _set(engine: DeepSpeedEngine, parameter: nn.Parameter, kind: str, value: Tensor) -> None:
    if not engine.zero_optimization():
        _get(engine, parameter, kind).copy_(value)
    elif kind == _WEIGHT:
        # ZeRO keeps two copies: the optimizer's in fp32, and the one that the model computes with.
        utils.safe_set_full_fp32_param(parameter, value)
        with zero.GatheredParameters([parameter], modifier_rank=0):
            parameter.copy_(value)
    else:
        utils.safe_set_full_optimizer_state(parameter, value, kind)


def _whole_tensors(engine: DeepSpeedEngine) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in engine.module.named_parameters():
        for kind in _KINDS:
            yield f"{kind}/{name}", _get(engine, parameter, kind)


def save_state(engine: DeepSpeedEngine, rank: Rank, folder: Path, step: int, keep: int) -> None:
    internals.expose_optimizer_state(engine)
    tensors, failure = _whole_tensors(engine), None
    if rank.is_leader:
        try:
            write_checkpoint(folder, step, tensors, keep)
        except OutputError as error:
            failure = error
    # The others take part in each gather, and so must a leader whose disk is full, or they would hang.
    deque(tensors, maxlen=0)
    with leader_first(rank):
        if failure:
            raise failure


def load_state(engine: DeepSpeedEngine, path: Path, step: int, any_batch: Sequence[PackedRows]) -> None:
    # The optimizer makes its state at its first step. With no learning rate, that step changes nothing else.
    optimize(engine, any_batch, learning_rate=0.0)
    internals.expose_optimizer_state(engine)
    parameters = engine.module.named_parameters()
    wanted = {f"{kind}/{name}": (parameter, kind) for name, parameter in parameters for kind in _KINDS}
    for name, value in read_checkpoint(path):
        if name not in wanted:
            raise _other_model(path, name)
        _set(engine, *wanted.pop(name), value.to(engine.device))
    if wanted:
        raise _other_model(path, min(wanted))
    for state in engine.basic_optimizer.state.values():
        state["step"].fill_(step)


def _other_model(path: Path, name: str) -> ModelError:
    return ModelError(f"{path}: it is of another model, as {name} shows. Choose another output_dir.")
