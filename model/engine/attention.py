"""Attention over a shared cache, in which each token has one slot and each sequence is a list of slots."""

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
    """New tokens of one sequence. `slots` covers all of it, these included. The last `wanted` tokens need logits."""

    tokens: Sequence[int]
    slots: "array[int]"
    wanted: int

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
    """cache: a [2, key_heads, slots, head_width] for each layer, in fp32 or fp16."""

    def __init__(self, spans: Sequence[Span], cache: Sequence[Tensor], kernels: ctypes.CDLL) -> None:
        self._cache, self._kernels, self._longest = cache, kernels, max(len(span.slots) for span in spans)
        self._arrays = table, starts, ends = array("i"), array("i"), array("i")
        for span in spans:
            starts.extend([len(table)] * len(span.tokens))
            table.extend(span.slots)
            ends.extend(range(len(table) - len(span.tokens) + 1, len(table) + 1))
        self._addresses = [each.buffer_info()[0] for each in self._arrays]

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float, window: int) -> Tensor:
        states = [each if each.stride(3) == 1 else each.contiguous() for each in (query, key, value)]
        addresses = array("Q", [each.data_ptr() for each in states])
        strides = array("q", [stride for each in states for stride in each.stride()[1:3]])
        (_, heads, tokens, width), cache = query.shape, self._cache[layer]
        out = query.new_empty((1, tokens, heads, width))
        places = (addresses.buffer_info()[0], strides.buffer_info()[0], cache.data_ptr(), out.data_ptr())
        sizes = (tokens, self._longest, heads, *cache.shape[1:], window, cache.itemsize)
        if self._kernels.attend(*places, *self._addresses, *sizes, scaling, torch.get_num_threads()):
            raise MemoryError
        return out


class Group(NamedTuple):
    """Sequences with equally many new tokens. slots: [rows, longest]; positions: [rows, new tokens]."""

    slots: Tensor
    positions: Tensor

    @classmethod
    def of(cls, spans: Sequence[Span], length: int) -> "Group":
        """Padding repeats a sequence's first slot, since even a masked NaN from an unwritten one would spread."""
        table = array("i")
        for span in spans:
            table += span.slots + span.slots[:1] * (length - len(span.slots))
        slots = torch.frombuffer(table, dtype=torch.int32).view(len(spans), length).long()
        return cls(slots, torch.tensor([span.positions for span in spans]))

    def to(self, device: torch.device) -> "Group":
        return Group(self.slots.to(device), self.positions.to(device))


class GatheringAttention:
    """On any device. Given groups of fixed shapes, it can be captured in a CUDA graph."""

    def __init__(self, groups: Sequence[Group], cache: Sequence[Tensor]) -> None:
        self._groups, self._cache, self._masks = groups, cache, dict[int, list[Tensor]]()

    @classmethod
    def of(cls, spans: Sequence[Span], cache: Sequence[Tensor]) -> "GatheringAttention":
        """A group's keys and values are copied, so none may hold more of them than the cache does."""
        groups = []
        for run in (list(run) for _, run in groupby(spans, lambda span: len(span.tokens))):
            rows = max(1, cache[0].shape[2] // (longest := max(len(span.slots) for span in run)))
            groups += [Group.of(run[at : at + rows], longest).to(cache[0].device) for at in range(0, len(run), rows)]
        return cls(groups, cache)

    @cached_property
    def _written(self) -> Tensor:
        return torch.cat([group.slots.gather(1, group.positions).flatten() for group in self._groups])

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scaling: float, window: int) -> Tensor:
        cache = self._cache[layer]
        cache.index_copy_(2, self._written, torch.cat([key, value]))
        if window not in self._masks:
            self._masks[window] = [_visible(group, window) for group in self._groups]
        pieces, sizes = [], [group.positions.numel() for group in self._groups]
        for group, mask, queries in zip(self._groups, self._masks[window], query[0].split(sizes, 1), strict=True):
            keys, values = cache[:, :, group.slots].transpose(1, 2)
            queries = queries.unflatten(1, group.positions.shape).transpose(0, 1)
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=scaling, enable_gqa=key.shape[1] != query.shape[1]
            )
            pieces.append(mixed.transpose(1, 2).flatten(0, 1))
        return torch.cat(pieces)[None]


def _visible(group: Group, window: int) -> Tensor:
    """[rows, 1, new tokens, longest]."""
    age = group.positions[:, None, :, None] - torch.arange(group.slots.shape[1], device=group.slots.device)
    return (age >= 0) & (age < window)
