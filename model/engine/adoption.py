"""Take a network over: find out whether it can share a cache, speed it up, and give it its runner."""

from array import array
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError, ModelError, first_line
from pangu_dialogue.model.engine.attention import NO_WINDOW, PAGED_ATTENTION, Span
from pangu_dialogue.model.engine.kernels import compiled_kernels
from pangu_dialogue.model.engine.runner import MOST_SLOTS, PagedRunner, PlainRunner, attention_kernels
from pangu_dialogue.model.engine.speed_up import speed_up
from pangu_dialogue.model.ops.compiling import SWITCH

_GIB, _LEAST_SLOTS, _PROBE_TOKENS = 2**30, 16, 6


@torch.inference_mode()
def runner_for(network: PreTrainedModel, cache_gib: float | None, *, int8: bool) -> PagedRunner | PlainRunner:
    """It takes the network over: its attention is replaced, and on a CPU its linear layers are."""
    plain_attention, on_cpu = network.config._attn_implementation, network.device.type == "cpu"
    try:
        shapes, has_window = _probe(network)
    # Networks that do not fit fail in ways of their own.
    except Exception as error:
        warn(f"This model cannot share a cache ({first_line(error)}), so its replies are much slower.")
        network.config._attn_implementation, shapes = plain_attention, []
    if on_cpu and (shapes or int8):
        speed_up(network, compiled_kernels(), int8=int8, is_paged=bool(shapes))
    if not shapes:
        return _tried(PlainRunner(network))
    budget = cache_gib * _GIB if cache_gib else _GIB if on_cpu else torch.cuda.mem_get_info()[0] / 2
    dtype = torch.float16 if int8 and attention_kernels(network, shapes) else network.dtype
    slot_bytes = 2 * dtype.itemsize * sum(heads * width for heads, width in shapes)
    if budget < _LEAST_SLOTS * slot_bytes:
        raise ConfigError(
            f"A token takes {slot_bytes:,} bytes of cache, which is too much for {cache_gib} GiB. Give more."
        )
    try:
        runner = PagedRunner(network, shapes, min(int(budget / slot_bytes) - 1, MOST_SLOTS), dtype)
    except (RuntimeError, OSError) as error:
        raise ConfigError(f"The cache does not fit in memory ({first_line(error)}). Give a smaller one.") from None
    runner.longest = min(runner.capacity, _exact_context(network.config.get_text_config(), has_window))
    if not on_cpu:
        runner.use_graphs()
    return _tried(runner)


def _tried(runner: PagedRunner | PlainRunner) -> PagedRunner | PlainRunner:
    """A fault should show at loading. The first reply is also spared the setting up of memory."""
    try:
        runner([Span([0, 0], array("i", [0, 1]), 1)])
    except Exception as error:
        raise ModelError(
            f"This model does not run in the engine ({first_line(error)}). Try without int8, and with {SWITCH}=off."
        ) from None
    return runner


def _exact_context(config: Any, passes_window: bool) -> int:
    """Past this length, the network would need a mask of its own, or would let one sequence change all positions."""
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [MOST_SLOTS, getattr(config, "attention_chunk_size", None)]
    limits += [] if passes_window else [getattr(config, "sliding_window", None)]
    limits += [rope.get("original_max_position_embeddings")] if rope.get("rope_type") == "longrope" else []
    return int(min(filter(None, limits)))


def _probe(network: PreTrainedModel) -> tuple[list[tuple[int, int]], bool]:
    """Switches the network to paged attention, and checks on two short sequences that its logits stay the same.

    Returns the shapes of its cache, and whether any layer has asked for a window.
    """
    ids = torch.arange(10, 10 + 2 * _PROBE_TOKENS, device=network.device).view(2, -1)
    expected = network(input_ids=ids, use_cache=False).logits[:, -1].float().log_softmax(-1)
    network.config._attn_implementation, shapes = PAGED_ATTENTION, dict[int, tuple[int, int]]()
    windows = set[int]()

    def note_shape(layer: int, query: Tensor, key: Tensor, value: Tensor, _: float, window: int) -> Tensor:
        windows.add(window)
        if key.shape != value.shape or layer != len(shapes) or key.dtype != network.dtype:
            raise ValueError("its layers attend in a way of their own")
        shapes[layer] = (key.shape[1], key.shape[3])
        return query.transpose(1, 2).contiguous()

    network(input_ids=ids[:1], use_cache=False, attend=note_shape)
    if not shapes:
        raise ValueError("it does not use the library's attention interface")
    runner = PagedRunner(network, list(shapes.values()), ids.numel(), network.dtype)
    rows = [(tokens, array("i", [token - 10 for token in tokens])) for tokens in ids.tolist()]
    runner([Span(tokens[:-1], slots[:-1], 0) for tokens, slots in rows])
    found = runner([Span(tokens[-1:], slots, 1) for tokens, slots in rows]).float().log_softmax(-1)
    if (found - expected).abs().mean() > (1e-4 if network.dtype == torch.float32 else 0.3):
        raise ValueError("it keeps a state beside its keys and values")
    return list(shapes.values()), windows != {NO_WINDOW}
