"""Replays a decode step as one CUDA graph, because launching its kernels one by one takes longer than running them."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pangu_dialogue.console import warn
from pangu_dialogue.errors import first_line
from pangu_dialogue.model.engine.attention import GatheringAttention, Span, SpanBatch

_MIN_LENGTH = 128


class _Recorded(NamedTuple):
    inputs: Sequence[Tensor]
    replay: Callable[[], Tensor]


def _padded_shape(spans: Sequence[Span]) -> tuple[int, int]:
    length = max(_MIN_LENGTH, *(len(span.slots) for span in spans))
    return 1 << (len(spans) - 1).bit_length(), 1 << (length - 1).bit_length()


class DecodeGraphs:
    """Pads rows and lengths to powers of two, and keeps a graph for each shape. On a CPU, the padded step just runs."""

    def __init__(self, forward: Callable[..., Tensor], cache: Sequence[Tensor]) -> None:
        self._forward, self._cache, self._device = forward, cache, cache[0].device
        self._padding = Span([0], array("i", [cache[0].shape[2] - 1]), 1)
        self._recorded: dict[tuple[int, int], _Recorded] = {}
        self.captures = self._device.type == "cuda"
        self._memory: Any = torch.cuda.graph_pool_handle() if self.captures else None

    def supports(self, spans: Sequence[Span]) -> bool:
        """True for a step without prefill whose gathered keys and values are at most twice a layer's cache."""
        rows, length = _padded_shape(spans)
        return (
            all(len(span.tokens) == span.num_logits == 1 for span in spans)
            and rows * length <= 2 * self._cache[0].shape[2]
        )

    def run(self, spans: Sequence[Span]) -> Tensor:
        """The logits are valid until the next call."""
        rows, length = _padded_shape(spans)
        padded = [*spans, *[self._padding] * (rows - len(spans))]
        inputs = (torch.tensor([span.tokens[0] for span in padded]), *SpanBatch.of(padded, length))
        if (rows, length) not in self._recorded:
            self._recorded[rows, length] = self._record([tensor.to(self._device, copy=True) for tensor in inputs])
        recorded = self._recorded[rows, length]
        for fixed, new in zip(recorded.inputs, inputs, strict=True):
            fixed.copy_(new)
        return recorded.replay()[: len(spans)]

    def _record(self, inputs: Sequence[Tensor]) -> _Recorded:
        tokens, slots, positions = inputs

        def step() -> Tensor:
            attend = GatheringAttention([SpanBatch(slots, positions)], self._cache)
            return self._forward(attend, tokens, positions[:, 0], torch.arange(len(tokens), device=self._device))

        if self.captures:
            try:
                return _Recorded(inputs, self._capture(step))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                warn(f"This model's step cannot be a CUDA graph ({first_line(error)}), so replies are slower.")
                self.captures = False
        return _Recorded(inputs, step)

    def _capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            step()  # Warm up: libraries initialize at their first call, which cannot be captured.
        torch.cuda.current_stream().wait_stream(side_stream)
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
            logits = step()

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay
