"""Causal attention within each example of a packed row, without building a mask over the whole row.

It uses the first kernel that fits: variable-length FlashAttention on a GPU, our C kernel on a CPU, or torch's SDPA.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from pangu_dialogue.model.ops.training_kernels import HEAD_WIDTH_MULTIPLE, CausalAttention, has_kernels_for

PACKED_ATTENTION = "pangu_packed"
BLOCK_TOKENS = 48
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias")


class BlockGroup(NamedTuple):
    """Consecutive blocks of equal length, which share one SDPA call. mask: [blocks, 1, length, length], or None."""

    blocks: int
    length: int
    mask: Tensor | None


class Segments:
    """The boundaries of the examples in a packed row."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths, self.longest = lengths, max(lengths)
        self.bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)

    @cached_property
    def groups(self) -> list[BlockGroup]:
        """Each SDPA call has a fixed cost, so neighbouring short examples are joined into one masked block."""
        blocks: list[list[int]] = []
        for length in self._lengths:
            if blocks and sum(blocks[-1]) + length <= BLOCK_TOKENS:
                blocks[-1].append(length)
            else:
                blocks.append([length])
        return [self._group(list(group), length) for length, group in groupby(blocks, sum)]

    def _group(self, blocks: list[list[int]], length: int) -> BlockGroup:
        if all(len(block) == 1 for block in blocks):
            return BlockGroup(len(blocks), length, None)
        numbers = [[number for number, size in enumerate(block) for _ in range(size)] for block in blocks]
        example = torch.tensor(numbers, device=self.bounds.device)
        return BlockGroup(len(blocks), length, (example[:, None, :, None] == example[:, None, None, :]).tril())


def fits_flash_kernel(query: Tensor, value: Tensor, dropout: float) -> bool:
    head_width = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and not dropout
        and head_width == value.shape[-1]
        and head_width in range(8, 257, 8)
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def _fits_cpu_kernel(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    is_plain = not dropout and query.shape == key.shape == value.shape and query.dtype == key.dtype == value.dtype
    return is_plain and query.shape[-1] % HEAD_WIDTH_MULTIPLE == 0 and has_kernels_for(query)


def refuse_unsupported(options: Mapping[str, Any]) -> None:
    if unsupported := [name for name in _UNSUPPORTED_OPTIONS if options.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {unsupported[0]}")


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: Segments,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """query, key, value: [1, heads, tokens, head_width]. Returns [1, tokens, heads, head_width]."""
    refuse_unsupported(options)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    kernel_options: dict[str, Any] = {"scale": scaling, "enable_gqa": key.shape[1] != query.shape[1]}
    if fits_flash_kernel(query, value, dropout):
        window = (-1 if sliding_window is None else sliding_window - 1, 0)
        bounds, longest = segments.bounds, segments.longest
        output: Any = varlen_attn(
            query, key, value, bounds, bounds, longest, longest, window_size=window, **kernel_options
        )
        return output.unsqueeze(0), None
    if sliding_window is None and _fits_cpu_kernel(query, key, value, dropout):
        scale = query.shape[-1] ** -0.5 if scaling is None else scaling
        return CausalAttention.apply(query, key, value, segments.bounds, scale).unsqueeze(0), None

    sizes = [group.blocks * group.length for group in segments.groups]
    outputs = []
    for group, *states in zip(segments.groups, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        mask = _sliding_window_mask(group, sliding_window, query.device)
        queries, keys, values = (tensor.unflatten(0, group[:2]).transpose(1, 2) for tensor in states)
        output = functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=mask, dropout_p=dropout, is_causal=mask is None, **kernel_options
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).unsqueeze(0), None


def _sliding_window_mask(group: BlockGroup, window: int | None, device: torch.device) -> Tensor | None:
    if window is None or group.length <= window:
        return group.mask
    causal = torch.ones(group.length, group.length, dtype=torch.bool, device=device).tril()
    return (causal if group.mask is None else group.mask).triu(1 - window)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
