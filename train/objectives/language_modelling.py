"""What DeepSpeed wraps: a network, and the way from a micro-batch of examples to its summed loss."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from pangu_dialogue.errors import first_line
from pangu_dialogue.model.loss import token_nats
from pangu_dialogue.model.ops.packed_attention import BLOCK_TOKENS, PACKED_ATTENTION, Segments
from pangu_dialogue.model.pangu.network import PanguAlphaModel
from pangu_dialogue.model.tokenization.chat_format import Example
from pangu_dialogue.train.backend.chunked_head import ChunkedHead
from pangu_dialogue.train.data.packing import best_fit

# A rank with no examples still has to take part in the others' collectives.
_NOTHING = Example([0, 0], [False, False])
# oneDNN compiles a kernel for each shape of a product and keeps it. Padding to a multiple leaves few shapes.
_TOKENS_MULTIPLE = 32


def _in_blocks(examples: Sequence[Example]) -> list[Example]:
    """The order that takes the fewest calls of the attention kernel: full blocks, and equally long ones together."""
    lengths = [len(example.ids) - 1 for example in examples]
    blocks = sorted(best_fit(lengths, BLOCK_TOKENS), key=lambda block: -sum(lengths[index] for index in block))
    return [examples[index] for block in blocks for index in block]


class MicroBatch:
    """Not a list, because DeepSpeed would search a list's every item for tensors."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = _in_blocks(examples) or [_NOTHING]
        # An example's last token predicts nothing, so the network never sees it.
        self.lengths = [len(example.ids) - 1 for example in self.examples]
        self.supervised_tokens = sum(sum(example.supervised) for example in examples)


class Objective(nn.Module):
    """An example a row, padded. It suits any causal model."""

    def __init__(self, network: PreTrainedModel) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: MicroBatch) -> Tensor:
        return token_nats(self.network, batch.examples).sum()

    @contextmanager
    def plain_network(self) -> Iterator[PreTrainedModel]:
        """The network as `transformers` expects it, to generate with or to save."""
        yield self.network


class PackedObjective(Objective):
    """All examples in one row, and the head only where there is loss."""

    def __init__(self, network: PreTrainedModel) -> None:
        super().__init__(network)
        self.head = ChunkedHead(network.get_output_embeddings())
        self._plain_attention = network.config._attn_implementation
        network.set_attn_implementation(PACKED_ATTENTION)

    def forward(self, batch: MicroBatch) -> Tensor:
        device, body = self.network.device, self.network.base_model
        ids, positions, scored, targets = (torch.from_numpy(array).to(device) for array in _in_one_row(batch))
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


def _in_one_row(batch: MicroBatch) -> tuple[np.ndarray, ...]:
    """The ids, their positions and the places that carry loss, all padded, and what each real place should predict."""
    ids = np.fromiter(chain.from_iterable(example.ids[:-1] for example in batch.examples), np.int64)
    following = np.fromiter(chain.from_iterable(example.ids[1:] for example in batch.examples), np.int64)
    scored = np.flatnonzero(np.fromiter(chain.from_iterable(each.supervised[1:] for each in batch.examples), np.bool_))
    positions = np.concatenate([np.arange(length) for length in batch.lengths])
    return *(np.pad(each, (0, -len(each) % _TOKENS_MULTIPLE)) for each in (ids, positions, scored)), following[scored]


@torch.no_grad()
def obstacle_to_packing(network: PreTrainedModel) -> str | None:
    """Try it out. A recurrent layer would leak between packed examples, and some heads rescale their logits."""
    if isinstance(network.base_model, PanguAlphaModel):
        return None
    if not network.is_backend_compatible():
        return "its attention cannot be replaced"
    ids = np.random.default_rng(0).integers(network.config.get_text_config().vocab_size, size=(3, 14)).tolist()
    scored = Example(ids[0][:12], [False] + [True] * 11)
    # One longer and one shorter, so that one of them comes first in any order.
    neighbours = [[Example(other, [False] * 14), Example(other[:6], [False] * 6)] for other in ids[1:]]
    attention = network.config._attn_implementation
    alone = token_nats(network.eval(), [scored]).sum().item()
    try:
        objective = PackedObjective(network)
        first, second = (objective(MicroBatch([*others, scored])).item() for others in neighbours)
    except Exception as error:  # Any architecture may turn up here, and each fails in its own way.
        return first_line(error)
    finally:
        network.set_attn_implementation(attention)
    rounding = 1e-5 if network.dtype == torch.float32 else 2e-2
    if abs(first - second) > 1e-6 * alone or abs(first - alone) > rounding * alone:
        return "packing changes its loss"
    return None
