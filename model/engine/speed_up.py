"""Swap a network's layers for the faster stand-ins, on a CPU."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import NewGELUActivation
from transformers.models.gpt2.modeling_gpt2 import GPT2Block
from transformers.pytorch_utils import Conv1D

from pangu_dialogue.model.engine.attention import NO_WINDOW, Attention
from pangu_dialogue.model.engine.layers import INPUT_MULTIPLE, Int8Linear, LayerNorm, PackedLinear, StandIn, TanhGelu
from pangu_dialogue.model.ops.memory import Arena, give_back_freed_memory, keep_freed_memory
from pangu_dialogue.model.pangu.network import Block

Layer = Callable[[Tensor], Tensor]


class LeanBlock(StandIn):
    """A pre-LayerNorm block of PanGu-α or GPT-2, in a third of the Python calls."""

    def __init__(self, layers: tuple[Layer, ...], index: int, head_width: int, scaling: float) -> None:
        super().__init__()
        self._layers, self._index, self._head_width, self._scaling = layers, index, head_width, scaling

    def forward(self, hidden: Tensor, *_: Any, attend: Attention, **__: Any) -> Tensor:
        first_norm, project, mix, second_norm, widen, activate, narrow = self._layers
        states = project(first_norm(hidden)).view(1, hidden.shape[1], 3, -1, self._head_width)
        query, key, value = states.permute(2, 0, 3, 1, 4).unbind()
        hidden = mix(attend(self._index, query, key, value, self._scaling, NO_WINDOW).flatten(2)).add_(hidden)
        return narrow(activate(widen(second_norm(hidden)))).add_(hidden)


class StandIns:
    def __init__(self, kernels: ctypes.CDLL | None, *, int8: bool) -> None:
        self._kernels, self._int8, self._arena = kernels, int8, Arena()

    def of(self, layer: Any) -> Any:
        """The layer itself if there is none. Types must match exactly, since a subclass may compute something else."""
        if type(layer) is NewGELUActivation:
            return TanhGelu(self._kernels)
        if type(layer) in (nn.Linear, Conv1D):
            weight = layer.weight.T if type(layer) is Conv1D else layer.weight
            return self._linear(weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias) or layer
        is_plain_norm = type(layer) is nn.LayerNorm and layer.bias is not None and layer.bias.ndim == 1
        return (
            LayerNorm(layer, self._kernels) if self._kernels and is_plain_norm and len(layer.bias) % 8 == 0 else layer
        )

    def of_block(self, block: Any) -> Any:
        if not self._kernels or type(block) not in (Block, GPT2Block) or len(block.ln_1.bias) % INPUT_MULTIPLE:
            return block
        attention, mlp = block.attn, block.mlp
        if type(block) is GPT2Block:
            project, activate, shape = attention.c_attn, mlp.act, (attention.head_dim, attention.scaling)
        elif attention.layer_idx == attention.config.num_hidden_layers - 1:  # The query layer.
            return block
        else:
            parts = (attention.q_proj, attention.k_proj, attention.v_proj)
            project = self._linear(torch.cat([each.weight for each in parts]), torch.cat([each.bias for each in parts]))
            activate, shape = functional.gelu, (attention.head_width, attention.head_width**-0.5)
        layers = (block.ln_1, project, attention.c_proj, block.ln_2, mlp.c_fc, activate, mlp.c_proj)
        return LeanBlock(tuple(map(self.of, layers)), attention.layer_idx, *shape)

    def _linear(self, weight: Tensor, bias: Tensor) -> nn.Module | None:
        if weight.shape[1] % INPUT_MULTIPLE:
            return None
        if self._kernels:
            return PackedLinear(weight, bias, self._kernels, self._arena, int8=self._int8)
        return Int8Linear(weight, bias) if self._int8 else None


@torch.no_grad()
def speed_up(network: nn.Module, kernels: ctypes.CDLL | None, *, int8: bool, is_paged: bool) -> None:
    """One by one, so that the old weights are freed as it goes."""
    stand_ins = StandIns(kernels, int8=int8)
    for stand_in_of in (stand_ins.of_block, stand_ins.of) if is_paged else (stand_ins.of,):
        _replace_within(network, stand_in_of)
    if kernels or int8:
        for parameter in network.parameters():
            parameter.data = parameter.data.clone()  # One mapped tensor would keep its whole file resident.
    give_back_freed_memory()
    keep_freed_memory()


def _replace_within(module: nn.Module, stand_in_of: Callable[[nn.Module], nn.Module]) -> None:
    for name in [name for name, _ in module.named_children()]:
        module.add_module(name, stand_in_of(module.get_submodule(name)))
        _replace_within(module.get_submodule(name), stand_in_of)
