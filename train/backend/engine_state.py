"""Save and load the engine's weights and optimizer state as whole tensors, however ZeRO has sharded them.

Each function here runs collectives, so every rank must call it.
"""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from deepspeed import DeepSpeedEngine, utils, zero
from torch import Tensor, nn

from pangu_dialogue.errors import ModelError
from pangu_dialogue.train.backend import internals
from pangu_dialogue.train.backend.best_step import BestStep
from pangu_dialogue.train.backend.checkpoints import read_checkpoint, write_checkpoint
from pangu_dialogue.train.backend.engine import TrainingEngine, diverged
from pangu_dialogue.train.data.packing import Position

_WEIGHT = "weight"
_ADAM_KINDS, _MUON_KINDS = (_WEIGHT, "exp_avg", "exp_avg_sq"), (_WEIGHT, "exp_avg")
# These numbers are stored as tensors too, so that the checksums cover them.
_POSITION, _UPDATES, _LOSS_SCALER = "data_position", "updates", "loss_scaler"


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


def _stored_tensors(engine: TrainingEngine) -> dict[str, tuple[nn.Parameter, str]]:
    """What a checkpoint stores, by name. Frozen weights are left out: a resumed run reads them from `init_from`."""
    return {
        f"{kind}/{name}": (parameter, kind)
        for name, parameter in engine.objective.network.named_parameters()
        if parameter.requires_grad
        for kind in (_MUON_KINDS if id(parameter) in engine.muon_ids else _ADAM_KINDS)
    }


def _whole_tensors(engine: TrainingEngine, position: Position, step: int) -> Iterator[tuple[str, Tensor]]:
    yield _POSITION, torch.tensor(position)
    yield _UPDATES, torch.tensor(engine.updates)
    if engine.deepspeed.fp16_enabled():
        scaler = internals.loss_scaler(engine.deepspeed)
        yield (
            _LOSS_SCALER,
            torch.tensor([getattr(scaler, key) for key in internals.LOSS_SCALER_STATE], dtype=torch.int64),
        )
    for name, (parameter, kind) in _stored_tensors(engine).items():
        tensor = _get(engine.deepspeed, parameter, kind)
        if not tensor.isfinite().all():
            raise diverged(step, f"a value that is not finite in {name}")
        yield name, tensor


def save_state(engine: TrainingEngine, position: Position, folder: Path, step: int, keep: int, best: BestStep) -> None:
    internals.expose_optimizer_state(engine.deepspeed)
    tensors = _whole_tensors(engine, position, step)
    with engine.job.failing_together():
        try:
            if engine.job.rank.is_leader:
                write_checkpoint(folder, step, tensors, keep, best)
        finally:
            # Producing each tensor is a collective. Every rank must go through all of them, even after a failed write.
            deque(tensors, maxlen=0)


def load_state(engine: TrainingEngine, path: Path) -> Position:
    """Returns the position in the data to continue from."""
    internals.expose_optimizer_state(engine.deepspeed)
    wanted, numbers = _stored_tensors(engine), dict[str, Any]()
    for name, value in read_checkpoint(path):
        if name in (_POSITION, _UPDATES, _LOSS_SCALER):
            numbers[name] = value.tolist()
        elif name in wanted:
            _set(engine.deepspeed, *wanted.pop(name), value.to(engine.job.device))
        else:
            raise _other_model(path, name)
    if missing := (wanted.keys() | {_POSITION, _UPDATES}) - numbers.keys():
        raise _other_model(path, min(missing))
    engine.updates = numbers[_UPDATES]
    if engine.deepspeed.fp16_enabled() and _LOSS_SCALER in numbers:
        vars(internals.loss_scaler(engine.deepspeed)).update(
            zip(internals.LOSS_SCALER_STATE, numbers[_LOSS_SCALER], strict=True)
        )
    return Position(*numbers[_POSITION])


def _other_model(path: Path, name: str) -> ModelError:
    return ModelError(f"{path}: it is of another model, as {name} shows. Choose another output_dir.")
