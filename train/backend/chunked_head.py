"""The head and the cross-entropy in one, a chunk of tokens at a time, so that the logits are never all held."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pangu_dialogue.model.ops.training_kernels import cross_entropy_, has_kernels_for
from pangu_dialogue.train.backend.matmul import matmul

# Multiples of what a row is padded to, so that no chunk is all padding.
_CPU_CHUNK_TOKENS, _GPU_CHUNK_TOKENS = 1024, 2048


def chunk_tokens(device_type: str) -> int:
    """A CPU wants the chunk in its cache, and a GPU wants few, large kernels."""
    return _CPU_CHUNK_TOKENS if device_type == "cpu" else _GPU_CHUNK_TOKENS


def _cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """logits: [tokens, vocab]; targets: [tokens]. Returns the summed loss, and turns the logits into its gradient."""
    if has_kernels_for(logits):
        return cross_entropy_(logits, targets)
    slopes, targets = logits.float(), targets[:, None]
    nats = -torch.log_softmax(slopes, -1, out=slopes).gather(1, targets).sum()
    logits.copy_(slopes.exp_().scatter_add_(1, targets, slopes.new_full(targets.shape, -1)))
    return nats


class _SummedNats(torch.autograd.Function):
    """The gradients are taken in the forward pass, while each chunk's logits exist, so nothing is computed twice."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
        _, trains_weight, trains_bias, _ = context.needs_input_grad
        total, by_hidden = hidden.new_zeros((), dtype=torch.float32), torch.empty_like(hidden)
        by_weight = torch.zeros_like(weight, dtype=torch.float32) if trains_weight else None
        by_bias = weight.new_zeros(len(weight), dtype=torch.float32) if trains_bias else None
        size = chunk_tokens(hidden.device.type)
        for states, wanted, by_states in zip(*(each.split(size) for each in (hidden, targets, by_hidden)), strict=True):
            slopes = matmul(states, weight.T, bias)
            total += _cross_entropy_(slopes[: len(wanted)], wanted)
            slopes[len(wanted) :] = 0
            by_states.copy_(matmul(slopes, weight))
            if by_bias is not None:
                by_bias += slopes.sum(0, dtype=torch.float32)
            if by_weight is not None:
                by_weight += matmul(slopes.T, states)
        context.save_for_backward(by_hidden, by_weight, by_bias)
        return total

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        dtype = context.saved_tensors[0].dtype
        return *(None if each is None else (each * factor).to(dtype) for each in context.saved_tensors), None


class ChunkedHead(nn.Module):
    """Shares the weights of a network's head. It is a module, because ZeRO-3 gathers weights module by module."""

    def __init__(self, head: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = head.weight, head.bias

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """hidden: [tokens + padding, width]; targets: [tokens]. Returns the summed loss."""
        if torch.is_grad_enabled():
            total: Tensor = _SummedNats.apply(hidden, self.weight, self.bias, targets)
            return total
        size = chunk_tokens(hidden.device.type)
        all_logits = (functional.linear(states, self.weight, self.bias) for states in hidden.split(size))
        chunks = [
            functional.cross_entropy(logits[: len(wanted)].float(), wanted, reduction="sum")
            for logits, wanted in zip(all_logits, targets.split(size), strict=True)
        ]
        return torch.stack(chunks).sum()
