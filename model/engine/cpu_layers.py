"""Faster stand-ins for a network's layers on a CPU, for inference only."""

import ctypes
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pangu_dialogue.model.ops.memory import Arena

_PANEL, INPUT_MULTIPLE, _ROUNDED_AT_ONCE = 16, 16, 2**21


class Int8Weights(NamedTuple):
    """They stand for centre + spread * values * scale. values: [outputs, inputs]; scale: [outputs]."""

    values: Tensor
    scale: Tensor
    spread: Tensor
    centre: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "Int8Weights":
        """Huge activations meet columns that are nearly constant, so each column is first centred and scaled."""
        pieces = weight.split(max(1, _ROUNDED_AT_ONCE // weight.shape[1]))
        centre = torch.stack([piece.sum(0) for piece in pieces]).sum(0) / len(weight)
        squares = torch.stack([(piece - centre).square_().sum(0) for piece in pieces]).sum(0)
        spread = (squares / len(weight)).sqrt().clamp(min=1e-12)
        values, scales = torch.empty(weight.shape, dtype=torch.int8), []
        for piece, rounded in zip(pieces, values.split(len(pieces[0])), strict=True):
            piece = (piece - centre).div_(spread)
            scales.append(piece.abs().amax(1).clamp(min=1e-12) / 127)
            rounded.copy_(piece.div_(scales[-1][:, None]).round_())
        return cls(values, torch.cat(scales), spread, centre)

    def restored(self) -> Tensor:
        return self.centre + self.spread * self.values * self.scale[:, None]


class _Matrix(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "bias", "scale", "spread", "centre")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs")),
    )


def _checked(x: Tensor, width: int) -> Tensor:
    """A kernel would read past the end of anything else."""
    if x.shape[-1] != width or x.dtype != torch.float32:
        raise ValueError(f"expected {width} floats a row, found {x.shape[-1]} of {x.dtype}")
    return x.contiguous()


def _whole_panels(values: Tensor) -> Tensor:
    missing = -len(values) % _PANEL
    return torch.cat([values, values.new_zeros(missing, *values.shape[1:])]) if missing else values


class StandIn(nn.Module):
    """Calls skip torch's hooks, since Python is much of a small step's time."""

    def __init_subclass__(cls) -> None:
        cls.__call__ = cls.forward  # type: ignore[method-assign]


class PackedLinear(StandIn):
    """Holds its weights in the order in which the compiled kernel reads them."""

    def __init__(self, weight: Tensor, bias: Tensor, kernels: ctypes.CDLL, arena: Arena, *, int8: bool) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self._linear, self._bias, self._scales = kernels.linear, _whole_panels(bias.clone()), list[Tensor]()
        self.bias = self._bias[: self.out_features]
        if int8:
            weight, scale, spread, centre = Int8Weights.of(weight)
            self._scales = [_whole_panels(scale), spread, centre]
        by_step = _whole_panels(weight).reshape(-1, _PANEL, self.in_features // (1 + int8), 1 + int8).transpose(1, 2)
        self._packed = arena.empty(*by_step.shape, dtype=weight.dtype).copy_(by_step)
        addresses = [each.data_ptr() for each in (self._packed, self._bias, *self._scales)]
        self._matrix = _Matrix(*addresses, inputs=self.in_features, outputs=self.out_features)
        self._address = ctypes.addressof(self._matrix)

    @property
    def weight(self) -> Tensor:
        """For the few networks that reach past a layer for its weights."""
        values = self._packed.transpose(1, 2).reshape(-1, self.in_features)
        return (Int8Weights(values, *self._scales).restored() if self._scales else values)[: self.out_features]

    def forward(self, x: Tensor) -> Tensor:
        x = _checked(x, self.in_features)
        y, rows = x.new_empty((*x.shape[:-1], self.out_features)), x.numel() // self.in_features
        if self._linear(self._address, x.data_ptr(), y.data_ptr(), rows, torch.get_num_threads()):
            raise MemoryError
        return y


class Int8Linear(nn.Module):
    """For CPUs without the compiled kernel."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self._weights, self.bias = Int8Weights.of(weight), bias.clone()
        self._ones = torch.ones(len(weight), dtype=torch.bfloat16)

    @property
    def weight(self) -> Tensor:
        return self._weights.restored()

    def forward(self, x: Tensor) -> Tensor:
        values, scale, spread, centre = self._weights
        # Private, but torch's only int8 product in which one row's scale does not depend on the others.
        product = torch._weight_int8pack_mm((x * spread).flatten(0, -2).bfloat16(), values, self._ones)
        return product.view(*x.shape[:-1], len(values)) * scale + (x * centre).sum(-1, keepdim=True) + self.bias


class LayerNorm(StandIn):
    def __init__(self, layer: nn.LayerNorm, kernels: ctypes.CDLL) -> None:
        super().__init__()
        self.weight, self.bias, self._width = layer.weight.clone(), layer.bias.clone(), len(layer.bias)
        self._normalize = partial(
            kernels.layer_norm, self.weight.data_ptr(), self.bias.data_ptr(), self._width, layer.eps
        )

    def forward(self, x: Tensor) -> Tensor:
        x = _checked(x, self._width)
        y = torch.empty_like(x)
        self._normalize(x.data_ptr(), y.data_ptr(), x.numel() // self._width, torch.get_num_threads())
        return y


class TanhGelu(StandIn):
    def __init__(self, kernels: ctypes.CDLL | None) -> None:
        super().__init__()
        self._kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        if self._kernels is None or x.shape[-1] % 8 or x.dtype != torch.float32 or not x.is_contiguous():
            return functional.gelu(x, approximate="tanh")
        y = torch.empty_like(x)
        self._kernels.tanh_gelu(x.data_ptr(), y.data_ptr(), x.numel(), torch.get_num_threads())
        return y
