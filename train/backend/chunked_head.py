"""A fused output layer and cross-entropy. It takes a chunk of tokens at a time, and never holds all the logits."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pangu_dialogue.model.ops.training_kernels import cross_entropy_, has_kernels_for
from pangu_dialogue.train.backend.matmul import matmul

# Multiples of what a row is padded to, so that no chunk is all padding.
_CPU_CHUNK_TOKENS, _GPU_CHUNK_TOKENS = 1024, 2048


def chunk_tokens(device_type: str) -> int:
    """On a CPU the chunk should fit the cache. On a GPU, fewer and larger kernel calls are faster."""
    return _CPU_CHUNK_TOKENS if device_type == "cpu" else _GPU_CHUNK_TOKENS


def _cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """logits: [tokens, vocab]; targets: [tokens]. Returns the summed loss, and turns the logits into its gradient."""
    if has_kernels_for(logits):
        return cross_entropy_(logits, targets)
    grad_logits, targets = logits.float(), targets[:, None]
    nats = -torch.log_softmax(grad_logits, -1, out=grad_logits).gather(1, targets).sum()
    logits.copy_(grad_logits.exp_().scatter_add_(1, targets, grad_logits.new_full(targets.shape, -1)))
    return nats


class _SummedNats(torch.autograd.Function):
    """The gradients are taken in the forward pass, while each chunk's logits exist, so nothing is computed twice."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
        _, trains_weight, trains_bias, _ = context.needs_input_grad
        total, grad_hidden = hidden.new_zeros((), dtype=torch.float32), torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if trains_weight else None
        grad_bias = weight.new_zeros(len(weight), dtype=torch.float32) if trains_bias else None
        size = chunk_tokens(hidden.device.type)
        chunks = zip(hidden.split(size), targets.split(size), grad_hidden.split(size), strict=True)
        for states, labels, grad_states in chunks:
            grad_logits = matmul(states, weight.T, bias)
            total += _cross_entropy_(grad_logits[: len(labels)], labels)
            grad_logits[len(labels) :] = 0
            grad_states.copy_(matmul(grad_logits, weight))
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0, dtype=torch.float32)
            if grad_weight is not None:
                grad_weight += matmul(grad_logits.T, states)
        context.save_for_backward(grad_hidden, grad_weight, grad_bias)
        return total

    @staticmethod
    def backward(context: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        dtype = context.saved_tensors[0].dtype
        return *(None if grad is None else (grad * factor).to(dtype) for grad in context.saved_tensors), None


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
            functional.cross_entropy(logits[: len(labels)].float(), labels, reduction="sum")
            for logits, labels in zip(all_logits, targets.split(size), strict=True)
        ]
        return torch.stack(chunks).sum()
