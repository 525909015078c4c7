"""Paged attention with a page size of one: each token has a slot in the KV cache, and a sequence is a list of slots."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface

from pangu_dialogue.model.ops.packed_attention import refuse_unsupported

PAGED_ATTENTION, NO_WINDOW = "pangu_paged", 2**31 - 1


class Span(NamedTuple):
    """The tokens that one sequence adds in a step. Logits are computed for the last `num_logits` of them."""

    tokens: Sequence[int]
    slots: "array[int]"  # Of the whole sequence, these tokens included.
    num_logits: int

    @property
    def positions(self) -> range:
        return range(len(self.slots) - len(self.tokens), len(self.slots))


class Attention(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float, window: int) -> Tensor:
        """query, key, value: [1, heads, tokens, head_width]. Returns [1, tokens, heads, head_width]."""


def paged_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attention,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    refuse_unsupported(options)
    if attention_mask is not None:
        raise NotImplementedError("it makes a mask of its own")
    layer: Any = module.layer_idx
    return attend(layer, query, key, value, scaling or query.shape[-1] ** -0.5, sliding_window or NO_WINDOW), None


AttentionInterface.register(PAGED_ATTENTION, paged_attention)


class CompiledAttention:
    """Calls the C kernel. cache: a [2, key_heads, slots, head_width] for each layer, in fp32 or fp16."""

    def __init__(self, spans: Sequence[Span], cache: Sequence[Tensor], kernels: ctypes.CDLL) -> None:
        self._cache, self._kernels, self._longest = cache, kernels, max(len(span.slots) for span in spans)
        self._arrays = table, starts, ends = array("i"), array("i"), array("i")
        for span in spans:
            starts.extend([len(table)] * len(span.tokens))
            table.extend(span.slots)
            ends.extend(range(len(table) - len(span.tokens) + 1, len(table) + 1))
        self._addresses = [values.buffer_info()[0] for values in self._arrays]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float, window: int) -> Tensor:
        states = [state if state.stride(3) == 1 else state.contiguous() for state in (query, key, value)]
        addresses = array("Q", [state.data_ptr() for state in states])
        strides = array("q", [stride for state in states for stride in state.stride()[1:3]])
        (_, heads, tokens, width), cache = query.shape, self._cache[layer]
        out = query.new_empty((1, tokens, heads, width))
        pointers = (addresses.buffer_info()[0], strides.buffer_info()[0], cache.data_ptr(), out.data_ptr())
        sizes = (tokens, self._longest, heads, *cache.shape[1:], window, cache.itemsize)
        if self._kernels.attend(*pointers, *self._addresses, *sizes, scaling, torch.get_num_threads()):
            raise MemoryError
        return out


class SpanBatch(NamedTuple):
    """Spans with the same number of tokens. slots: [rows, longest]; positions: [rows, new tokens]."""

    slots: Tensor
    positions: Tensor

    @classmethod
    def of(cls, spans: Sequence[Span], length: int) -> "SpanBatch":
        """Pads with a sequence's first slot. An unwritten slot may hold NaN, which would spread even if masked."""
        table = array("i")
        for span in spans:
            table += span.slots + span.slots[:1] * (length - len(span.slots))
        slots = torch.frombuffer(table, dtype=torch.int32).view(len(spans), length).long()
        return cls(slots, torch.tensor([span.positions for span in spans]))

    def to(self, device: torch.device) -> "SpanBatch":
        return SpanBatch(self.slots.to(device), self.positions.to(device))


class GatheringAttention:
    """Gathers the keys and values, and calls torch's attention. With fixed shapes, a CUDA graph can capture it."""

    def __init__(self, batches: Sequence[SpanBatch], cache: Sequence[Tensor]) -> None:
        self._batches, self._cache, self._masks = batches, cache, dict[int, list[Tensor]]()

    @classmethod
    def of(cls, spans: Sequence[Span], cache: Sequence[Tensor]) -> "GatheringAttention":
        """Gathering makes a copy, so a batch is limited to as many slots as the cache has."""
        batches = []
        for run in (list(run) for _, run in groupby(spans, lambda span: len(span.tokens))):
            rows = max(1, cache[0].shape[2] // (longest := max(len(span.slots) for span in run)))
            batches += [
                SpanBatch.of(run[at : at + rows], longest).to(cache[0].device) for at in range(0, len(run), rows)
            ]
        return cls(batches, cache)

    @cached_property
    def _new_slots(self) -> Tensor:
        return torch.cat([batch.slots.gather(1, batch.positions).flatten() for batch in self._batches])

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float, window: int) -> Tensor:
        cache = self._cache[layer]
        cache.index_copy_(2, self._new_slots, torch.cat([key, value]))
        if window not in self._masks:
            self._masks[window] = [_causal_mask(batch, window) for batch in self._batches]
        pieces, sizes = [], [batch.positions.numel() for batch in self._batches]
        for batch, mask, queries in zip(self._batches, self._masks[window], query[0].split(sizes, 1), strict=True):
            keys, values = cache[:, :, batch.slots].transpose(1, 2)
            queries = queries.unflatten(1, batch.positions.shape).transpose(0, 1)
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=scaling, enable_gqa=key.shape[1] != query.shape[1]
            )
            pieces.append(mixed.transpose(1, 2).flatten(0, 1))
        return torch.cat(pieces)[None]


def _causal_mask(batch: SpanBatch, window: int) -> Tensor:
    """[rows, 1, new tokens, longest]."""
    distance = batch.positions[:, None, :, None] - torch.arange(batch.slots.shape[1], device=batch.slots.device)
    return (distance >= 0) & (distance < window)
