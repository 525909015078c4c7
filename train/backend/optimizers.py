"""AdamW, alone or beside Muon, and the learning rate of each step."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, distributed
from transformers import PreTrainedModel

from pangu_dialogue.train.backend.flops import LINEAR_LAYERS
from pangu_dialogue.train.backend.matmul import matmul
from pangu_dialogue.train.config import TrainConfig

_ADAM_BETAS, _MUON_MOMENTUM = (0.9, 0.95), 0.95
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# The usual root mean square of AdamW's updates. Muon's are scaled to it, so that both take one learning rate.
_UPDATE_RMS = 0.2


def learning_rate_at(step: int, last_step: int, config: TrainConfig) -> float:
    """The schedule has no state, so a checkpoint need not store it."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    progress = (step - config.warmup_steps) / (last_step - config.warmup_steps)
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * progress)) / 2
    else:
        height = min(1.0, (1 - progress) / config.decay_share)
    return config.learning_rate * (config.final_learning_rate_share + (1 - config.final_learning_rate_share) * height)


def orthogonalized(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """The matrix with each singular value brought close to 1, by a Newton-Schulz iteration in `dtype`."""
    is_tall, (linear, cubic, quintic) = matrix.shape[0] > matrix.shape[1], _NEWTON_SCHULZ
    wide = matrix.T if is_tall else matrix
    wide = (wide / wide.norm().clamp(min=1e-12)).to(dtype, memory_format=torch.contiguous_format)
    for _ in range(_ITERATIONS):
        gram = matmul(wide, wide.T)
        factor = matmul(gram, gram.T).mul_(quintic).add_(gram, alpha=cubic)
        factor.diagonal().add_(linear)
        wide = matmul(factor, wide)
    return wide.T if is_tall else wide


class MuonWithAdamW(torch.optim.AdamW):
    """A group with `matrices` = (count, rows, columns) takes Muon's update, and any other takes AdamW's.

    Under ZeRO, a group's matrices are flattened into one vector, and each rank's optimizer gets only a slice of it.
    """

    def __init__(self, groups: list[dict[str, Any]], network: PreTrainedModel, *, is_sliced: bool) -> None:
        super().__init__(groups, betas=_ADAM_BETAS, fused=True)
        self._device, self._is_sliced = network.device, is_sliced
        self._dtype = torch.bfloat16 if network.dtype == torch.bfloat16 else torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if "matrices" not in group]
        super().step()
        self.param_groups = groups
        for group in (group for group in groups if "matrices" in group):
            for weights in group["params"]:
                if weights.grad is not None:
                    self._muon_step(weights, weights.grad, group)

    def _muon_step(self, weights: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (_, rows, columns) = self.state[weights], group["matrices"]
        if not state:
            state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weights))
        state["step"] += 1
        nesterov = torch.lerp(gradient, state["exp_avg"].lerp_(gradient, 1 - _MUON_MOMENTUM), _MUON_MOMENTUM)
        if self._is_sliced:
            update = self._orthogonalized_slice(nesterov, *group["matrices"])
        else:
            update = orthogonalized(nesterov, self._dtype)
        weights.mul_(1 - group["lr"] * group["weight_decay"])
        weights.add_(update, alpha=-group["lr"] * _UPDATE_RMS * math.sqrt(max(rows, columns)))

    def _orthogonalized_slice(self, local: Tensor, count: int, rows: int, columns: int) -> Tensor:
        """Gather the whole vector, orthogonalize the matrices that overlap this rank's slice, and return the slice."""
        whole, start, size = local.to(self._device), distributed.get_rank() * len(local), rows * columns
        if distributed.get_world_size() > 1:
            slices = whole.new_empty(distributed.get_world_size(), len(local))
            distributed.all_gather(list(slices), whole)
            whole = slices.flatten()
        for matrix in whole[: count * size].view(count, rows, columns)[
            start // size : -(-(start + len(local)) // size)
        ]:
            matrix.copy_(orthogonalized(matrix, self._dtype))
        return whole[start : start + len(local)].to(local.device)


def muon_matrices(network: PreTrainedModel, config: TrainConfig) -> list[Tensor]:
    """The trained weights of the blocks' linear layers. Muon does not suit embeddings, the head or vectors."""
    layers = (module for module in network.base_model.modules() if isinstance(module, LINEAR_LAYERS))
    return [layer.weight for layer in layers if layer.weight.requires_grad] if config.optimizer == "muon" else []


def build_optimizer(network: PreTrainedModel, config: TrainConfig, zero_stage: int) -> torch.optim.Optimizer:
    """Uses torch's AdamW, because DeepSpeed's has to be compiled."""
    matrices, by_shape = muon_matrices(network, config), defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    muon_ids = set(map(id, matrices))
    others = [param for param in network.parameters() if param.requires_grad and id(param) not in muon_ids]
    groups: list[dict[str, Any]] = [
        {"params": [param for param in others if param.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [param for param in others if param.ndim <= 1], "weight_decay": 0.0},
    ]
    for shape, params in by_shape.items():
        groups.append({"params": params, "weight_decay": config.weight_decay, "matrices": (len(params), *shape)})
    groups = [group for group in groups if group["params"]]
    if not matrices:
        return torch.optim.AdamW(groups, betas=_ADAM_BETAS, fused=True)
    return MuonWithAdamW(groups, network, is_sliced=zero_stage > 0)
