"""Runs the network's forward pass on the new tokens of many sequences at once."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError, ModelError, first_line
from pangu_dialogue.model.engine.attention import (
    NO_WINDOW,
    PAGED_ATTENTION,
    Attention,
    CompiledAttention,
    GatheringAttention,
    Span,
)
from pangu_dialogue.model.engine.cpu_layers import optimize_for_cpu
from pangu_dialogue.model.engine.cuda_graphs import DecodeGraphs
from pangu_dialogue.model.engine.kernels import compiled_kernels
from pangu_dialogue.model.ops.compiling import KERNELS_ENV_VAR
from pangu_dialogue.model.ops.memory import Arena

_MIN_SLOTS, _MAX_SLOTS = 16, 2**18
_GIB, _PROBE_TOKENS = 2**30, 6


class PlainRunner:
    """The fallback for a network that cannot use the paged cache. It recomputes every sequence at every step."""

    def __init__(self, network: PreTrainedModel) -> None:
        self._network, self.capacity = network, _MAX_SLOTS
        self.max_length = self.capacity
        self._token_in = [0] * self.capacity

    def __call__(self, spans: Sequence[Span]) -> Tensor:
        logits = []
        for span in spans:
            for position, token in zip(span.positions, span.tokens, strict=True):
                self._token_in[span.slots[position]] = token
            ids = torch.tensor([[self._token_in[slot] for slot in span.slots]], device=self._network.device)
            logits.append(self._network(input_ids=ids, use_cache=False).logits[0, len(span.slots) - span.num_logits :])
        return torch.cat(logits)


class PagedRunner:
    """Owns the KV cache. `shapes` gives each layer's number of key heads and their width."""

    def __init__(
        self, network: PreTrainedModel, shapes: Sequence[tuple[int, int]], capacity: int, dtype: torch.dtype
    ) -> None:
        self._network, self.capacity, self._device = network, capacity, network.device
        empty: Any = Arena().empty if self._device.type == "cpu" else partial(torch.empty, device=self._device)
        # The padding rows of a CUDA graph write to the extra slot.
        self._cache = [empty(2, heads, capacity + 1, width, dtype=dtype) for heads, width in shapes]
        self._kernels = _attention_kernels(network, shapes)
        self.graphs: DecodeGraphs | None = None
        self.max_length = capacity

    def use_graphs(self) -> None:
        self.graphs = DecodeGraphs(self._forward, self._cache)

    def __call__(self, spans: Sequence[Span]) -> Tensor:
        """Returns the logits that the spans ask for: [rows, vocab]."""
        if self.graphs and self.graphs.supports(spans):
            return self.graphs.run(spans)
        attend: Attention = (
            CompiledAttention(spans, self._cache, self._kernels)
            if self._kernels
            else GatheringAttention.of(spans, self._cache)
        )
        ends = accumulate(len(span.tokens) for span in spans)
        kept = [at for span, end in zip(spans, ends, strict=True) for at in range(end - span.num_logits, end)]
        tokens = [token for span in spans for token in span.tokens]
        positions = [position for span in spans for position in span.positions]
        inputs = (torch.tensor(values, dtype=torch.long, device=self._device) for values in (tokens, positions, kept))
        return self._forward(attend, *inputs)

    def _forward(self, attend: Attention, tokens: Tensor, positions: Tensor, kept: Tensor) -> Tensor:
        logits: Tensor = self._network(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=kept, attend=attend
        ).logits[0]
        return logits


def _attention_kernels(network: PreTrainedModel, shapes: Sequence[tuple[int, int]]) -> ctypes.CDLL | None:
    fits = network.device.type == "cpu" and network.dtype == torch.float32 and not any(width % 8 for _, width in shapes)
    return compiled_kernels() if fits else None


@torch.inference_mode()
def create_runner(network: PreTrainedModel, cache_gib: float | None, *, int8: bool) -> PagedRunner | PlainRunner:
    """Modifies the network in place: its attention is replaced, and on a CPU most of its other layers too."""
    plain_attention, on_cpu = network.config._attn_implementation, network.device.type == "cpu"
    try:
        shapes, has_window = _enable_paged_attention(network)
    # An unsupported architecture can fail with any exception.
    except Exception as error:
        warn(f"This model cannot share a cache ({first_line(error)}), so its replies are much slower.")
        network.config._attn_implementation, shapes = plain_attention, []
    if on_cpu and (shapes or int8):
        optimize_for_cpu(network, compiled_kernels(), int8=int8, is_paged=bool(shapes))
    if not shapes:
        return _warmed_up(PlainRunner(network))
    budget = cache_gib * _GIB if cache_gib else _GIB if on_cpu else torch.cuda.mem_get_info()[0] / 2
    dtype = torch.float16 if int8 and _attention_kernels(network, shapes) else network.dtype
    slot_bytes = 2 * dtype.itemsize * sum(heads * width for heads, width in shapes)
    if budget < _MIN_SLOTS * slot_bytes:
        raise ConfigError(
            f"A token takes {slot_bytes:,} bytes of cache, which is too much for {cache_gib} GiB. Give more."
        )
    try:
        runner = PagedRunner(network, shapes, min(int(budget / slot_bytes) - 1, _MAX_SLOTS), dtype)
    except (RuntimeError, OSError) as error:
        raise ConfigError(f"The cache does not fit in memory ({first_line(error)}). Give a smaller one.") from None
    runner.max_length = min(runner.capacity, _max_exact_length(network.config.get_text_config(), has_window))
    if not on_cpu:
        runner.use_graphs()
    return _warmed_up(runner)


def _warmed_up(runner: PagedRunner | PlainRunner) -> PagedRunner | PlainRunner:
    """One small step, so that a failure shows at loading and the first request does not pay for setting up."""
    try:
        runner([Span([0, 0], array("i", [0, 1]), 1)])
    except Exception as error:
        raise ModelError(
            f"This model does not run in the engine ({first_line(error)}). "
            f"Try without int8, and with {KERNELS_ENV_VAR}=off."
        ) from None
    return runner


def _max_exact_length(config: Any, passes_window: bool) -> int:
    """The longest sequence for which the paged cache gives the network's exact logits.

    Beyond it, the network would need its own attention mask, or one long sequence would rescale the rotary positions
    of the whole batch.
    """
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [_MAX_SLOTS, getattr(config, "attention_chunk_size", None)]
    limits += [] if passes_window else [getattr(config, "sliding_window", None)]
    limits += [rope.get("original_max_position_embeddings")] if rope.get("rope_type") == "longrope" else []
    return int(min(filter(None, limits)))


def _enable_paged_attention(network: PreTrainedModel) -> tuple[list[tuple[int, int]], bool]:
    """Switches the network to paged attention, and checks on two short sequences that its logits stay the same.

    Returns the shapes of its cache, and whether any layer passes a sliding window to the attention function.
    """
    ids = torch.arange(10, 10 + 2 * _PROBE_TOKENS, device=network.device).view(2, -1)
    expected = network(input_ids=ids, use_cache=False).logits[:, -1].float().log_softmax(-1)
    network.config._attn_implementation, shapes = PAGED_ATTENTION, dict[int, tuple[int, int]]()
    windows = set[int]()

    def record_shape(layer: int, query: Tensor, key: Tensor, value: Tensor, _: float, window: int) -> Tensor:
        windows.add(window)
        if key.shape != value.shape or layer != len(shapes) or key.dtype != network.dtype:
            raise ValueError("its layers attend in a way of their own")
        shapes[layer] = (key.shape[1], key.shape[3])
        return query.transpose(1, 2).contiguous()

    network(input_ids=ids[:1], use_cache=False, attend=record_shape)
    if not shapes:
        raise ValueError("it does not use the library's attention interface")
    runner = PagedRunner(network, list(shapes.values()), ids.numel(), network.dtype)
    rows = [(tokens, array("i", [token - 10 for token in tokens])) for tokens in ids.tolist()]
    runner([Span(tokens[:-1], slots[:-1], 0) for tokens, slots in rows])
    found = runner([Span(tokens[-1:], slots, 1) for tokens, slots in rows]).float().log_softmax(-1)
    if (found - expected).abs().mean() > (1e-4 if network.dtype == torch.float32 else 0.3):
        raise ValueError("it keeps a state beside its keys and values")
    return list(shapes.values()), windows != {NO_WINDOW}
