"""Matrix products by the library that is fastest on this processor, and linear layers that train with them."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from pangu_dialogue.train.backend import internals
from pangu_dialogue.train.backend.precision import fastest_precision


@cache
def _prefers_onednn(dtype: torch.dtype) -> bool:
    """torch gives fp32 products to Intel's MKL, which takes a slower path on AMD's processors than oneDNN does.

    It gives bf16 products to oneDNN itself, but adds the bias in a pass of its own.
    """
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return fastest_precision(torch.device("cpu")) == "bf16"
    return dtype == torch.float32 and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _takes_onednn(tensor: Tensor) -> bool:
    return tensor.is_cpu and _prefers_onednn(tensor.dtype)


def matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """left: [rows, inner]; right: [inner, columns]; bias: [columns]. Autograd does not see through it."""
    # oneDNN's linear layer copies a transposed `left`. Only in fp32 is that still faster than torch's product.
    if _takes_onednn(left) and left.numel() and (left.is_contiguous() or left.dtype == torch.float32):
        return internals.onednn_linear(left, right.T, bias)
    return left @ right if bias is None else torch.addmm(bias, left, right)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(hidden if weight.requires_grad else None, weight)
        return matmul(hidden, weight.T, bias)

    @staticmethod
    def backward(context: Any, by_output: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), (needs_hidden, needs_weight, needs_bias) = context.saved_tensors, context.needs_input_grad
        return (
            matmul(by_output, weight) if needs_hidden else None,
            matmul(by_output.T, hidden) if needs_weight else None,
            by_output.sum(0) if needs_bias else None,
        )


def _forward(layer: nn.Linear, hidden: Tensor) -> Tensor:
    output: Tensor = _Linear.apply(hidden.flatten(0, -2), layer.weight, layer.bias)
    return output.view(*hidden.shape[:-1], layer.out_features)


def use_fastest_matmul(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is nn.Linear and _takes_onednn(layer.weight):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]
