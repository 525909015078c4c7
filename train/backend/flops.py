"""Count the floating-point operations of a step, for the MFU and the straggler watchdog."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pangu_dialogue.train.backend.chunked_head import ChunkedHead
from pangu_dialogue.train.backend.objective import Objective
from pangu_dialogue.train.data.batches import MicroBatch

LINEAR_LAYERS = (nn.Linear, Conv1D)


class FlopCounter:
    """Counts matrix multiplications, forward and backward. Recomputation for activation checkpointing is left out."""

    def __init__(self, objective: Objective) -> None:
        self.flops, self._counting = 0, False
        config = objective.network.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 0)
        head_width = getattr(config, "head_dim", None) or config.hidden_size // max(heads, 1)
        # 2 matmuls (scores and values) × 2 operations an element × 3 (the forward pass and two gradients).
        self._per_attended_pair = 12 * heads * head_width * config.num_hidden_layers
        self._vocab = config.vocab_size
        for module in objective.modules():
            if isinstance(module, (*LINEAR_LAYERS, ChunkedHead)):
                module.register_forward_hook(self._count_matmul)

    @contextmanager
    def forward_pass(self, batch: MicroBatch) -> Iterator[None]:
        self.flops += self._per_attended_pair * sum(length * (length + 1) // 2 for length in batch.lengths)
        self._counting = True
        try:
            yield
        finally:
            self._counting = False

    def _count_matmul(self, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if self._counting:
            outputs = self._vocab if isinstance(module, ChunkedHead) else output.shape[-1]
            self.flops += 2 * inputs[0].numel() * outputs * (1 + inputs[0].requires_grad + module.weight.requires_grad)
