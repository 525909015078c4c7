"""Run a network on the new tokens of many sequences at once."""

import ctypes
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pangu_dialogue.model.engine.attention import (
    Attention,
    CompiledAttention,
    GatheringAttention,
    Span,
)
from pangu_dialogue.model.engine.graphs import StepGraphs
from pangu_dialogue.model.engine.kernels import compiled_kernels
from pangu_dialogue.model.ops.memory import Arena

MOST_SLOTS = 2**18


class PlainRunner:
    """For a network that cannot share a cache. Its slots hold token ids, and each sequence is computed anew."""

    def __init__(self, network: PreTrainedModel) -> None:
        self._network, self.capacity = network, MOST_SLOTS
        self.longest = self.capacity
        self._token_in = [0] * self.capacity

    def __call__(self, spans: Sequence[Span]) -> Tensor:
        logits = []
        for span in spans:
            for position, token in zip(span.positions, span.tokens, strict=True):
                self._token_in[span.slots[position]] = token
            ids = torch.tensor([[self._token_in[slot] for slot in span.slots]], device=self._network.device)
            logits.append(self._network(input_ids=ids, use_cache=False).logits[0, len(span.slots) - span.wanted :])
        return torch.cat(logits)


class PagedRunner:
    """`shapes` has the key heads and their width, for each layer."""

    def __init__(
        self, network: PreTrainedModel, shapes: Sequence[tuple[int, int]], capacity: int, dtype: torch.dtype
    ) -> None:
        self._network, self.capacity, self._device = network, capacity, network.device
        empty: Any = Arena().empty if self._device.type == "cpu" else partial(torch.empty, device=self._device)
        # The one further slot takes what a graph's padding writes.
        self._cache = [empty(2, heads, capacity + 1, width, dtype=dtype) for heads, width in shapes]
        self._kernels = attention_kernels(network, shapes)
        self.graphs: StepGraphs | None = None
        self.longest = capacity

    def use_graphs(self) -> None:
        self.graphs = StepGraphs(self._forward, self._cache)

    def __call__(self, spans: Sequence[Span]) -> Tensor:
        """Returns [wanted tokens, vocab]."""
        if self.graphs and self.graphs.takes(spans):
            return self.graphs.run(spans)
        attend: Attention = (
            CompiledAttention(spans, self._cache, self._kernels)
            if self._kernels
            else GatheringAttention.of(spans, self._cache)
        )
        ends = accumulate(len(span.tokens) for span in spans)
        wanted = [at for span, end in zip(spans, ends, strict=True) for at in range(end - span.wanted, end)]
        tokens = [token for span in spans for token in span.tokens]
        positions = [position for span in spans for position in span.positions]
        inputs = (torch.tensor(each, dtype=torch.long, device=self._device) for each in (tokens, positions, wanted))
        return self._forward(attend, *inputs)

    def _forward(self, attend: Attention, *inputs: Tensor) -> Tensor:
        tokens, positions, wanted = inputs
        logits: Tensor = self._network(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, logits_to_keep=wanted, attend=attend
        ).logits[0]
        return logits


def attention_kernels(network: PreTrainedModel, shapes: Sequence[tuple[int, int]]) -> ctypes.CDLL | None:
    fits = network.device.type == "cpu" and network.dtype == torch.float32 and not any(width % 8 for _, width in shapes)
    return compiled_kernels() if fits else None
