"""The kernels of training_kernels.c, as operations that autograd can differentiate."""

import ctypes
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pangu_dialogue.model.ops.compiling import compiled

HEAD_WIDTH_MULTIPLE = 32
_SOURCE = Path(__file__).with_suffix(".c")
_AVX512 = ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512")


def _library() -> Any:
    vector_flags = _AVX512 if torch.backends.cpu.get_cpu_capability() == "AVX512" else ()
    return compiled(_SOURCE, "-O3", "-fno-math-errno", "-fno-trapping-math", *vector_flags)


def has_kernels_for(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16) and _library() is not None


def _address(tensor: Tensor | None) -> c_void_p:
    return c_void_p(None if tensor is None else tensor.data_ptr())


def _precision_and_threads(tensor: Tensor) -> tuple[bool, int]:
    return tensor.dtype == torch.bfloat16, torch.get_num_threads()


def cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """logits: [tokens, vocab], contiguous, replaced by their gradient; targets: [tokens]. Returns the summed loss."""
    (tokens, vocab), nats, targets = logits.shape, torch.empty(len(logits)), targets.contiguous()
    if tokens and not 0 <= targets.min() <= targets.max() < vocab:
        raise IndexError(f"a target is outside the vocabulary of {vocab}")
    addresses = map(_address, (logits, targets, nats))
    if not _library().cross_entropy(*addresses, c_int64(tokens), vocab, *_precision_and_threads(logits)):
        raise MemoryError
    return nats.sum()


def _gelu(hidden: Tensor, grad_output: Tensor | None) -> Tensor:
    """The forward pass, or the backward pass if `grad_output` is given."""
    result = torch.empty_like(hidden)
    addresses = map(_address, (hidden, grad_output, result))
    _library().gelu(*addresses, c_int64(hidden.numel()), *_precision_and_threads(hidden))
    return result


class Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor) -> Tensor:
        ctx.save_for_backward(hidden := hidden.contiguous())
        return _gelu(hidden, None)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return _gelu(ctx.saved_tensors[0], grad_output.contiguous())


def _attend(tensors: list[Tensor], bounds: Tensor, scale: float) -> None:
    addresses, (_, heads, width) = (ctypes.c_void_p * 7)(*map(_address, tensors)), tensors[0].shape
    shape = (len(bounds) - 1, heads, width)
    if not _library().attend(addresses, _address(bounds), *shape, c_float(scale), *_precision_and_threads(tensors[0])):
        raise MemoryError


class CausalAttention(torch.autograd.Function):
    """query, key, value: [tokens, heads, head_width]; bounds: [examples + 1] of int32, where each example starts."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> Tensor:
        inputs = [tensor.contiguous() for tensor in (query, key, value)]
        ctx.save_for_backward(*inputs, bounds)
        ctx.scale, output = scale, torch.empty_like(inputs[0])
        _attend([*inputs, output], bounds, scale)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, bounds = ctx.saved_tensors
        gradients = [torch.empty_like(tensor) for tensor in inputs]
        _attend([*inputs, grad_output.contiguous(), *gradients], bounds, ctx.scale)
        return *gradients, None, None
