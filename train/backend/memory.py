"""How much memory a run will take, and what to change if that is more than there is."""

import resource
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from transformers import PreTrainedModel

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.backend.chunked_head import chunk_tokens
from pangu_dialogue.train.backend.engine import BUCKET_ELEMENTS, zero_stage
from pangu_dialogue.train.backend.flops import LINEAR_LAYERS
from pangu_dialogue.train.backend.ranks import Rank
from pangu_dialogue.train.config import TrainConfig
from pangu_dialogue.train.data.batches import BatchShape

GIB = 2**30
# Python and its libraries on the host; the CUDA context and NCCL's buffers on a GPU.
_PROCESS_BYTES, _CUDA_BYTES = 0.7 * GIB, 1.5 * GIB
# Without ZeRO, DeepSpeed reduces gradients through a flat buffer of up to this many elements.
_FLAT_GRADIENTS = 500_000_000
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SUGGESTED_LORA_RANK = 16


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    layers: int
    width: int
    vocab: int
    # The input and output features of all linear layers in the blocks. A token has about this many activations.
    linear_features: int
    trained: int

    @classmethod
    def of(cls, network: PreTrainedModel) -> "ModelSize":
        config = network.config.get_text_config()
        linears = [
            module
            for name, module in network.base_model.named_modules()
            if isinstance(module, LINEAR_LAYERS) and "lora_" not in name
        ]
        return cls(
            network.num_parameters(),
            config.num_hidden_layers,
            config.hidden_size,
            config.vocab_size,
            sum(sum(module.weight.shape) for module in linears),
            network.num_parameters(only_trainable=True),
        )


class Memory(NamedTuple):
    """Bytes for one rank. On a CPU, the device is the host."""

    device: float
    host: float

    def can_hold(self, need: "Memory") -> bool:
        return need.device <= self.device and need.host <= self.host


@dataclass(frozen=True)
class MemoryEstimator:
    """Everything that decides how much memory one rank of a run needs."""

    model: ModelSize
    train: TrainConfig
    row_tokens: int
    ranks: int
    dtype: torch.dtype
    device_type: str

    def with_settings(self, **changes: Any) -> "MemoryEstimator":
        return replace(self, train=self.train.model_copy(update=changes))

    def estimate(self) -> Memory:
        model, stage, itemsize = self.model, zero_stage(self.train, self.dtype), self.dtype.itemsize
        # The trained parameters whose optimizer state this rank holds.
        shard = model.trained / self.ranks if stage else model.trained
        weights = itemsize * (
            model.parameters / self.ranks + min(model.parameters, 4 * BUCKET_ELEMENTS)
            if stage == 3
            else model.parameters
        )
        gradients = 4 * shard if stage >= 2 else itemsize * model.trained
        buckets = itemsize * (2 * BUCKET_ELEMENTS if stage else min(model.trained, _FLAT_GRADIENTS))
        # Adam's two moments. ZeRO adds fp32 weights, and stages 1 and 2 an fp32 copy of the gradients for the update.
        optimizer = shard * (8, 16, 16, 12)[stage]
        offloaded = shard * 16 if self.train.offload_optimizer else 0
        if itemsize < 4 and stage == 2:  # Its gradients are summed on the device, in fp32, and used as they are.
            optimizer -= 4 * shard
        elif offloaded and stage >= 2:
            gradients = 0
        device = weights + gradients + buckets + (0 if offloaded else optimizer) + self._activations()
        device = max(device, itemsize * model.parameters)  # The weights are whole until ZeRO-3 splits them.
        if self.device_type == "cpu":
            return Memory(total := device + offloaded + _PROCESS_BYTES, total)
        return Memory(device + _CUDA_BYTES, max(offloaded, itemsize * model.parameters) + _PROCESS_BYTES)

    def _activations(self) -> float:
        model, itemsize = self.model, self.dtype.itemsize
        tokens = BatchShape.of(self.train, self.row_tokens, self.ranks).rows_at_once * self.row_tokens
        per_layer = 1.25 * model.linear_features / model.layers
        kept = model.width if self.train.activation_checkpointing else per_layer
        logits = 8 * min(tokens, chunk_tokens(self.device_type)) * model.vocab
        head_gradient = 8 * model.vocab * model.width if model.trained == model.parameters else 0
        return itemsize * tokens * (model.layers * kept + per_layer) + logits + head_gradient


def available_memory(device: torch.device, rank: Rank) -> Memory:
    host = psutil.virtual_memory().total
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            host = min(host, int(Path(path).read_text()))
    host /= rank.count_on_host
    return Memory(torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host, host)


def peak_memory_bytes(device: torch.device) -> int:
    """Of this process so far."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _savings(estimator: MemoryEstimator) -> Iterator[dict[str, Any]]:
    """Settings that save memory and change results only by rounding, cheapest first."""
    if estimator.ranks > 1:
        yield from ({"zero_stage": stage} for stage in (1, 2))
    tokens = BatchShape.of(estimator.train, estimator.row_tokens, estimator.ranks).rows_at_once * estimator.row_tokens
    while tokens > estimator.row_tokens:
        yield {"micro_batch_tokens": (tokens := max(estimator.row_tokens, tokens // 2))}
    yield {"activation_checkpointing": True}
    splits_weights = estimator.ranks > 1 and estimator.train.optimizer != "muon"
    if splits_weights:
        yield {"zero_stage": 3}
    if estimator.device_type != "cpu":
        yield {"offload_optimizer": True, "zero_stage": max(estimator.train.zero_stage, 3 if splits_weights else 2)}


def _changes_that_fit(estimator: MemoryEstimator, available: Memory) -> list[str] | None:
    def need(changes: Mapping[str, Any]) -> Memory:
        return estimator.with_settings(**changes).estimate()

    changes: dict[str, Any] = {}
    for saving in _savings(estimator):
        if not available.can_hold(need(changes)) and need(changes | saving).device < need(changes).device:
            changes |= saving
    if not available.can_hold(need(changes)):
        return None
    for key in ("micro_batch_tokens", "activation_checkpointing"):  # A later saving may have made these needless.
        fewer = {other: value for other, value in changes.items() if other != key}
        changes = fewer if available.can_hold(need(fewer)) else changes
    return [f"train.{key}={str(value).lower()}" for key, value in changes.items()]


def _advice(estimator: MemoryEstimator, available: Memory) -> str:
    if changes := _changes_that_fit(estimator, available):
        return f"It should fit with {' '.join(changes)}"
    adapters = _SUGGESTED_LORA_RANK * estimator.model.linear_features
    if adapters < estimator.model.trained:
        adapted = replace(
            estimator,
            model=replace(estimator.model, trained=adapters, parameters=estimator.model.parameters + adapters),
        )
        if (changes := _changes_that_fit(adapted, available)) is not None:
            settings = " ".join([f"lora.rank={_SUGGESTED_LORA_RANK}", *changes])
            return f"Use more or larger devices, or a smaller model. Finetuning should fit with {settings}"
    return "Use more or larger devices, or a smaller model"


def check_fits(estimator: MemoryEstimator, available: Memory) -> None:
    need = estimator.estimate()
    if estimator.train.check_memory and not available.can_hold(need):
        kind, needed, present = ("device", need.device, available.device)
        if needed <= present or estimator.device_type == "cpu":
            kind, needed, present = ("host", need.host, available.host)
        raise ConfigError(
            f"Each rank needs about {needed / GIB:.1f} GiB of {kind} memory, and has {present / GIB:.1f} GiB. "
            f"{_advice(estimator, available)}. To try it as it is, set train.check_memory=false."
        )
