"""Faster versions of a network's layers for inference on a CPU, and the function that swaps them in."""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.models.gpt2.modeling_gpt2 import GPT2Block
from transformers.pytorch_utils import Conv1D

from pangu_dialogue.model.engine.attention import NO_WINDOW, Attention
from pangu_dialogue.model.ops.memory import Arena, keep_freed_memory, release_freed_memory
from pangu_dialogue.model.pangu.network import Block

# The linear kernel computes a panel of 16 outputs at a time, and needs a multiple of 16 inputs.
_PANEL, _INPUT_MULTIPLE = 16, 16
_QUANTIZED_AT_ONCE = 2**21
Layer = Callable[[Tensor], Tensor]


class Int8Weights(NamedTuple):
    """The weights are about centre + spread * values * scale. values: [outputs, inputs]; scale: [outputs]."""

    values: Tensor
    scale: Tensor
    spread: Tensor
    centre: Tensor

    @classmethod
    def quantize(cls, weight: Tensor) -> "Int8Weights":
        """Each column is centred and scaled first, because outlier activations tend to meet nearly constant columns."""
        pieces = weight.split(max(1, _QUANTIZED_AT_ONCE // weight.shape[1]))
        centre = torch.stack([piece.sum(0) for piece in pieces]).sum(0) / len(weight)
        squares = torch.stack([(piece - centre).square_().sum(0) for piece in pieces]).sum(0)
        spread = (squares / len(weight)).sqrt().clamp(min=1e-12)
        values, scales = torch.empty(weight.shape, dtype=torch.int8), []
        for piece, rounded in zip(pieces, values.split(len(pieces[0])), strict=True):
            piece = (piece - centre).div_(spread)
            scales.append(piece.abs().amax(1).clamp(min=1e-12) / 127)
            rounded.copy_(piece.div_(scales[-1][:, None]).round_())
        return cls(values, torch.cat(scales), spread, centre)

    def dequantize(self) -> Tensor:
        return self.centre + self.spread * self.values * self.scale[:, None]


class _Matrix(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "bias", "scale", "spread", "centre")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs")),
    )


def _checked(x: Tensor, width: int) -> Tensor:
    """With any other width or type, a kernel would read out of bounds."""
    if x.shape[-1] != width or x.dtype != torch.float32:
        raise ValueError(f"expected {width} floats a row, found {x.shape[-1]} of {x.dtype}")
    return x.contiguous()


def _pad_to_panels(values: Tensor) -> Tensor:
    missing = -len(values) % _PANEL
    return torch.cat([values, values.new_zeros(missing, *values.shape[1:])]) if missing else values


class HooklessModule(nn.Module):
    """A call goes straight to `forward` and skips torch's hooks, because Python overhead dominates a small step."""

    def __init_subclass__(cls) -> None:
        cls.__call__ = cls.forward  # type: ignore[method-assign]


class PackedLinear(HooklessModule):
    """Holds its weights in the order in which the compiled kernel reads them."""

    def __init__(self, weight: Tensor, bias: Tensor, kernels: ctypes.CDLL, arena: Arena, *, int8: bool) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self._linear, self._bias, self._scales = kernels.linear, _pad_to_panels(bias.clone()), list[Tensor]()
        self.bias = self._bias[: self.out_features]
        if int8:
            weight, scale, spread, centre = Int8Weights.quantize(weight)
            self._scales = [_pad_to_panels(scale), spread, centre]
        by_step = _pad_to_panels(weight).reshape(-1, _PANEL, self.in_features // (1 + int8), 1 + int8).transpose(1, 2)
        self._packed = arena.empty(*by_step.shape, dtype=weight.dtype).copy_(by_step)
        addresses = [tensor.data_ptr() for tensor in (self._packed, self._bias, *self._scales)]
        self._matrix = _Matrix(*addresses, inputs=self.in_features, outputs=self.out_features)
        self._address = ctypes.addressof(self._matrix)

    @property
    def weight(self) -> Tensor:
        """For the few networks that read a layer's weights directly."""
        values = self._packed.transpose(1, 2).reshape(-1, self.in_features)
        return (Int8Weights(values, *self._scales).dequantize() if self._scales else values)[: self.out_features]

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
        self._weights, self.bias = Int8Weights.quantize(weight), bias.clone()
        self._ones = torch.ones(len(weight), dtype=torch.bfloat16)

    @property
    def weight(self) -> Tensor:
        return self._weights.dequantize()

    def forward(self, x: Tensor) -> Tensor:
        values, scale, spread, centre = self._weights
        # A private API, but torch's only int8 product in which a row's result does not depend on the other rows.
        product = torch._weight_int8pack_mm((x * spread).flatten(0, -2).bfloat16(), values, self._ones)
        return product.view(*x.shape[:-1], len(values)) * scale + (x * centre).sum(-1, keepdim=True) + self.bias


class LayerNorm(HooklessModule):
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


class TanhGelu(HooklessModule):
    def __init__(self, kernels: ctypes.CDLL | None) -> None:
        super().__init__()
        self._kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        if self._kernels is None or x.shape[-1] % 8 or x.dtype != torch.float32 or not x.is_contiguous():
            return functional.gelu(x, approximate="tanh")
        y = torch.empty_like(x)
        self._kernels.tanh_gelu(x.data_ptr(), y.data_ptr(), x.numel(), torch.get_num_threads())
        return y


class FusedBlock(HooklessModule):
    """A pre-LayerNorm block of PanGu-α or GPT-2, with a third of the Python calls."""

    def __init__(self, layers: tuple[Layer, ...], index: int, head_width: int, scaling: float) -> None:
        super().__init__()
        self._layers, self._index, self._head_width, self._scaling = layers, index, head_width, scaling

    def forward(self, hidden: Tensor, *_: Any, attend: Attention, **__: Any) -> Tensor:
        first_norm, qkv_proj, out_proj, second_norm, up_proj, activate, down_proj = self._layers
        states = qkv_proj(first_norm(hidden)).view(1, hidden.shape[1], 3, -1, self._head_width)
        query, key, value = states.permute(2, 0, 3, 1, 4).unbind()
        hidden = out_proj(attend(self._index, query, key, value, self._scaling, NO_WINDOW).flatten(2)).add_(hidden)
        return down_proj(activate(up_proj(second_norm(hidden)))).add_(hidden)


class _LayerConverter:
    def __init__(self, kernels: ctypes.CDLL | None, *, int8: bool) -> None:
        self._kernels, self._int8, self._arena = kernels, int8, Arena()

    def convert_layer(self, layer: Any) -> Any:
        """A faster layer, or the same one. Types must match exactly, since a subclass may compute something else."""
        if type(layer) is NewGELUActivation:
            return TanhGelu(self._kernels)
        if type(layer) in (nn.Linear, Conv1D):
            weight = layer.weight.T if type(layer) is Conv1D else layer.weight
            return self._linear(weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias) or layer
        is_plain_norm = type(layer) is nn.LayerNorm and layer.bias is not None and layer.bias.ndim == 1
        return (
            LayerNorm(layer, self._kernels) if self._kernels and is_plain_norm and len(layer.bias) % 8 == 0 else layer
        )

    def convert_block(self, block: Any) -> Any:
        if not self._kernels or type(block) not in (Block, GPT2Block) or len(block.ln_1.bias) % _INPUT_MULTIPLE:
            return block
        attention, mlp = block.attn, block.mlp
        if type(block) is GPT2Block:
            qkv_proj, activate, shape = attention.c_attn, mlp.act, (attention.head_dim, attention.scaling)
        elif attention.layer_idx == attention.config.num_hidden_layers - 1:  # PanGu-α's query layer is different.
            return block
        else:
            parts = (attention.q_proj, attention.k_proj, attention.v_proj)
            qkv_proj = self._linear(
                torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
            )
            activate, shape = functional.gelu, (attention.head_width, attention.head_width**-0.5)
        layers = (block.ln_1, qkv_proj, attention.c_proj, block.ln_2, mlp.c_fc, activate, mlp.c_proj)
        return FusedBlock(tuple(map(self.convert_layer, layers)), attention.layer_idx, *shape)

    def _linear(self, weight: Tensor, bias: Tensor) -> nn.Module | None:
        if weight.shape[1] % _INPUT_MULTIPLE:
            return None
        if self._kernels:
            return PackedLinear(weight, bias, self._kernels, self._arena, int8=self._int8)
        return Int8Linear(weight, bias) if self._int8 else None


@torch.no_grad()
def optimize_for_cpu(network: nn.Module, kernels: ctypes.CDLL | None, *, int8: bool, is_paged: bool) -> None:
    """Replaces the layers one by one, so that the old weights are freed along the way."""
    converter = _LayerConverter(kernels, int8=int8)
    if is_paged:
        _replace_within(network, converter.convert_block)
    _replace_within(network, converter.convert_layer)
    if kernels or int8:
        for parameter in network.parameters():
            parameter.data = parameter.data.clone()  # A memory-mapped tensor would keep its whole file resident.
    release_freed_memory()
    keep_freed_memory()


def _replace_within(module: nn.Module, convert: Callable[[nn.Module], nn.Module]) -> None:
    for name in [name for name, _ in module.named_children()]:
        module.add_module(name, convert(module.get_submodule(name)))
        _replace_within(module.get_submodule(name), convert)
