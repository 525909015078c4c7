"""Matrix multiplication by the library that is fastest on this processor, and linear layers that use it."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pangu_dialogue.train.backend import internals
from pangu_dialogue.train.backend.precision import fastest_precision


@cache
def _prefers_onednn(dtype: torch.dtype) -> bool:
    """Whether calling oneDNN directly is faster than torch's default.

    In fp32, torch uses Intel's MKL, which is slower than oneDNN on AMD's processors. In bf16, torch uses oneDNN
    too, but adds the bias in a separate pass.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return fastest_precision(torch.device("cpu")) == "bf16"
    return dtype == torch.float32 and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _uses_onednn(tensor: Tensor) -> bool:
    return tensor.is_cpu and _prefers_onednn(tensor.dtype)


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left: [rows, inner]; right: [inner, columns]; bias: [columns]. Not differentiable."""
    # oneDNN's linear layer copies a transposed `left`. Only in fp32 is that still faster than torch's product.
    if _uses_onednn(left) and left.numel() and (left.is_contiguous() or left.dtype == torch.float32):
        return internals.onednn_linear(left, right.T, bias)
    return left @ right if bias is None else torch.addmm(bias, left, right)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(hidden if weight.requires_grad else None, weight)
        return matmul(hidden, weight.T, bias)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), (needs_hidden, needs_weight, needs_bias) = context.saved_tensors, context.needs_input_grad
        return (
            matmul(grad_output, weight) if needs_hidden else None,
            matmul(grad_output.T, hidden) if needs_weight else None,
            grad_output.sum(0) if needs_bias else None,
        )


def _forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
    output: Tensor = _Linear.apply(hidden.flatten(0, -2), layer.weight, layer.bias)
    return output.view(*hidden.shape[:-1], layer.out_features)


def use_fastest_matmul(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is nn.Linear and _uses_onednn(layer.weight):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
