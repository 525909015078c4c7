"""Initialize a new network with induction heads, so that it can copy from its prompt from the first step.

Copying a name or a fact takes two attention layers. A previous-token head stores each token's predecessor. An induction
head then attends to the position whose predecessor is the current token, and outputs the token that it finds there.
A long training run learns this circuit by itself, but a run of a few minutes does not.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pangu_dialogue.model.pangu.network import PanguAlphaForCausalLM

_EMBEDDING_SCALE, _NEIGHBOUR_GAIN, _MATCH_GAIN, _COPY_SCALE, _FINAL_NORM = 0.25, 1.5, 1.4, 0.5, 0.35


def _set_block(layer: Any, outputs: slice, inputs: slice, block: Tensor) -> None:
    """Make these outputs of a linear layer depend on these inputs alone."""
    layer.weight[outputs] = 0
    layer.weight[outputs, inputs] = block


@torch.no_grad()
def init_induction_heads(network: PanguAlphaForCausalLM) -> None:
    """The hidden state is split into [position, token, previous token]. No weight is frozen."""
    body, config = network.transformer, network.config
    width, head_width = config.hidden_size, config.hidden_size // config.num_attention_heads
    pairs, identity = head_width // 3, torch.eye(head_width)
    position, previous = slice(0, 2 * pairs), slice(width - head_width, width)
    heads = [slice(index * head_width, (index + 1) * head_width) for index in range(2)]
    token = [slice(position.stop + head.start, position.stop + head.stop) for head in heads]

    frequencies = math.pi * (torch.arange(1, pairs + 1) / (pairs + 1)) ** 2.3
    angles = torch.arange(config.max_position_embeddings)[:, None] * frequencies
    body.wpe.weight.zero_()
    body.wpe.weight[:, position] = torch.stack([angles.cos(), angles.sin()], -1).flatten(1) * _EMBEDDING_SCALE * 2**0.5
    body.wte.weight.zero_()
    body.wte.weight[:, position.stop : previous.start].normal_(0, _EMBEDDING_SCALE)
    body.ln_f.weight.fill_(_FINAL_NORM)
    for name, weight in body.named_parameters():
        if name.endswith("c_proj.weight"):  # The other blocks then add nothing to the hidden state at first.
            weight.zero_()

    previous_token, induction = body.get_submodule("h.0.attn"), body.get_submodule("h.1.attn")
    rotate_back = torch.block_diag(
        *(torch.tensor([[c, s], [-s, c]]) for c, s in zip(frequencies.cos(), frequencies.sin(), strict=True))
    )
    _set_block(previous_token.q_proj, position, position, _NEIGHBOUR_GAIN * rotate_back)
    _set_block(previous_token.k_proj, position, position, _NEIGHBOUR_GAIN * torch.eye(2 * pairs))
    _set_block(previous_token.v_proj, heads[0], token[0], identity)
    _set_block(previous_token.c_proj, previous, heads[0], _EMBEDDING_SCALE * identity)
    for head, copied in zip(heads, token, strict=True):
        _set_block(induction.q_proj, head, token[0], _MATCH_GAIN * identity)
        _set_block(induction.k_proj, head, previous, _MATCH_GAIN * identity)
        _set_block(induction.v_proj, head, copied, identity)
        _set_block(induction.c_proj, copied, head, _COPY_SCALE * identity)
