"""Attention within each example of a packed row. No mask is built, and no score across examples is computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

PACKED_ATTENTION = "pangu_packed"
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias")


@dataclass(frozen=True)
class Segments:
    """Where the examples lie. `runs` holds (count, length) for each run of equally long ones."""

    runs: list[tuple[int, int]]
    bounds: Tensor
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Segments":
        runs = [(len(list(run)), length) for length, run in groupby(lengths)]
        return cls(runs, torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device), max(lengths))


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
    if unsupported := [name for name in _UNSUPPORTED_OPTIONS if options.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {unsupported[0]}")
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    shared: dict[str, Any] = {"scale": scaling, "enable_gqa": key.shape[1] != query.shape[1]}
    if fits_flash_kernel(query, value, dropout):
        window = (-1 if sliding_window is None else sliding_window - 1, 0)
        bounds, longest = segments.bounds, segments.longest
        mixed: Any = varlen_attn(query, key, value, bounds, bounds, longest, longest, window_size=window, **shared)
        return mixed.unsqueeze(0), None

    sizes = [count * length for count, length in segments.runs]
    pieces = []
    for run, *states in zip(segments.runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        band = _band(run[1], sliding_window, query.device)
        queries, keys, values = (each.unflatten(0, run).transpose(1, 2) for each in states)
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, attn_mask=band, dropout_p=dropout, is_causal=band is None, **shared
        )
        pieces.append(mixed.transpose(1, 2).flatten(0, 1))
    return torch.cat(pieces).unsqueeze(0), None


def _band(length: int, window: int | None, device: torch.device) -> Tensor | None:
    if window is None or length <= window:
        return None
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - window)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
