"""Next-token prediction: the cross-entropy of the supervised tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from pangu_dialogue.errors import first_line
from pangu_dialogue.model.loss import token_nats
from pangu_dialogue.model.ops.packed_attention import PACKED_ATTENTION, Segments
from pangu_dialogue.model.pangu.network import PanguAlphaModel
from pangu_dialogue.model.tokenization.chat_format import Example
from pangu_dialogue.train.backend.chunked_head import ChunkedHead
from pangu_dialogue.train.backend.objective import Objective
from pangu_dialogue.train.data.batches import MicroBatch

# oneDNN compiles and keeps a kernel for each matrix shape. Padding to a multiple of this leaves few shapes.
_TOKENS_MULTIPLE = 32


class PaddedLanguageModelling(Objective):
    """One example a row, with padding. It works with any causal model."""

    def forward(self, batch: MicroBatch) -> Tensor:
        return token_nats(self.network, batch.examples).sum()


class PackedLanguageModelling(Objective):
    """All examples in one sequence, each attending only to itself. Logits are computed only where there is loss."""

    def __init__(self, network: PreTrainedModel) -> None:
        super().__init__(network)
        self.head = ChunkedHead(network.get_output_embeddings())
        self._plain_attention = network.config._attn_implementation
        network.set_attn_implementation(PACKED_ATTENTION)

    def forward(self, batch: MicroBatch) -> Tensor:
        device, body = self.network.device, self.network.base_model
        ids, positions, scored, targets = (torch.from_numpy(array).to(device) for array in _concatenate(batch))
        padding = len(ids) - sum(batch.lengths)
        inputs: dict[str, Any] = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False}
        inputs["segments"] = Segments([*batch.lengths, padding] if padding else batch.lengths, device)
        if isinstance(body, PanguAlphaModel):
            hidden = body(**inputs, outputs_to_keep=scored).last_hidden_state
        else:
            hidden = body(**inputs).last_hidden_state.index_select(1, scored)
        nats: Tensor = self.head(hidden.squeeze(0), targets)
        return nats

    @contextmanager
    def plain_network(self) -> Iterator[PreTrainedModel]:
        self.network.set_attn_implementation(self._plain_attention)
        try:
            yield self.network
        finally:
            self.network.set_attn_implementation(PACKED_ATTENTION)


def _concatenate(batch: MicroBatch) -> tuple[np.ndarray, ...]:
    """Returns the input ids, their position ids and the indices that carry loss, all padded, and then the targets."""
    examples = batch.examples
    ids = np.fromiter(chain.from_iterable(example.ids[:-1] for example in examples), np.int64)
    next_ids = np.fromiter(chain.from_iterable(example.ids[1:] for example in examples), np.int64)
    scored = np.flatnonzero(np.fromiter(chain.from_iterable(example.supervised[1:] for example in examples), np.bool_))
    positions = np.concatenate([np.arange(length) for length in batch.lengths])
    padded = (np.pad(array, (0, -len(array) % _TOKENS_MULTIPLE)) for array in (ids, positions, scored))
    return *padded, next_ids[scored]


@torch.no_grad()
def obstacle_to_packing(network: PreTrainedModel) -> str | None:
    """Why this network cannot train on packed examples, or None if it can.

    The check compares the loss of an example alone and between others. They differ if a recurrent layer leaks
    across examples, or if the network rescales its logits.
    """
    if isinstance(network.base_model, PanguAlphaModel):
        return None
    if not network.is_backend_compatible():
        return "its attention cannot be replaced"
    ids = np.random.default_rng(0).integers(network.config.get_text_config().vocab_size, size=(3, 14)).tolist()
    scored = Example(ids[0][:12], [False] + [True] * 11)
    batches = [MicroBatch([Example(other, [False] * 14), scored, Example(other[:6], [False] * 6)]) for other in ids[1:]]
    attention = network.config._attn_implementation
    alone = token_nats(network.eval(), [scored]).sum().item()
    try:
        objective = PackedLanguageModelling(network)
        first, second = (objective(batch).item() for batch in batches)
    except Exception as error:  # Any architecture may turn up here, and each fails in its own way.
        return first_line(error)
    finally:
        network.set_attn_implementation(attention)
    rounding = 1e-5 if network.dtype == torch.float32 else 2e-2
    if abs(first - second) > 1e-6 * alone or abs(first - alone) > rounding * alone:
        return "packing changes its loss"
    return None
