"""First weights with which a new network can already copy from its prompt.

Quoting a name or a fact takes an induction circuit: one layer notes each token's predecessor, and the next looks for
the place whose predecessor is the present token. A large run grows that by itself, and a run of minutes does not.
"""

import math
from typing import Any

import torch
from torch import Tensor

from pangu_dialogue.model.pangu.network import PanguAlphaForCausalLM

_EMBEDDING_SCALE, _NEIGHBOUR_GAIN, _MATCH_GAIN, _COPY_SCALE, _FINAL_NORM = 0.25, 1.5, 1.4, 0.5, 0.35


def _wire(layer: Any, outputs: slice, inputs: slice, block: Tensor) -> None:
    layer.weight[outputs] = 0
    layer.weight[outputs, inputs] = block


@torch.no_grad()
def start_copying(network: PanguAlphaForCausalLM) -> None:
    """The hidden state is laid out as [position, token, previous token]. Training is free to change all of it."""
    body, config = network.transformer, network.config
    width, head = config.hidden_size, config.hidden_size // config.num_attention_heads
    pairs, same = head // 3, torch.eye(head)
    position, previous = slice(0, 2 * pairs), slice(width - head, width)
    heads = [slice(at * head, (at + 1) * head) for at in range(2)]
    token = [slice(position.stop + own.start, position.stop + own.stop) for own in heads]

    speeds = math.pi * (torch.arange(1, pairs + 1) / (pairs + 1)) ** 2.3
    angles = torch.arange(config.max_position_embeddings)[:, None] * speeds
    body.wpe.weight.zero_()
    body.wpe.weight[:, position] = torch.stack([angles.cos(), angles.sin()], -1).flatten(1) * _EMBEDDING_SCALE * 2**0.5
    body.wte.weight.zero_()
    body.wte.weight[:, position.stop : previous.start].normal_(0, _EMBEDDING_SCALE)
    body.ln_f.weight.fill_(_FINAL_NORM)
    for name, weight in body.named_parameters():
        if name.endswith("c_proj.weight"):  # So that no other block drowns the circuit at first.
            weight.zero_()

    noting, matching = body.get_submodule("h.0.attn"), body.get_submodule("h.1.attn")
    one_back = torch.block_diag(
        *(torch.tensor([[c, s], [-s, c]]) for c, s in zip(speeds.cos(), speeds.sin(), strict=True))
    )
    _wire(noting.q_proj, position, position, _NEIGHBOUR_GAIN * one_back)
    _wire(noting.k_proj, position, position, _NEIGHBOUR_GAIN * torch.eye(2 * pairs))
    _wire(noting.v_proj, heads[0], token[0], same)
    _wire(noting.c_proj, previous, heads[0], _EMBEDDING_SCALE * same)
    for own, copied in zip(heads, token, strict=True):
        _wire(matching.q_proj, own, token[0], _MATCH_GAIN * same)
        _wire(matching.k_proj, own, previous, _MATCH_GAIN * same)
        _wire(matching.v_proj, own, copied, same)
        _wire(matching.c_proj, copied, own, _COPY_SCALE * same)
