"""The loss of examples laid side by side in rows. Training and perplexity share it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pangu_dialogue.model.chat_format import Example


class PackedRows(NamedTuple):
    """ids, positions, predicts: [rows, tokens]; targets: [supervised tokens], in reading order."""

    ids: Tensor
    positions: Tensor
    predicts: Tensor
    targets: Tensor

    def to(self, device: torch.device) -> "PackedRows":
        return PackedRows(*(tensor.to(device) for tensor in self))


def pack_rows(rows: Sequence[Sequence[Example]]) -> PackedRows:
    """Positions restart with each example, which is what keeps examples from attending to each other."""
    width = max(1, *(sum(len(example.ids) for example in row) for row in rows))
    ids: list[int] = []
    positions: list[int] = []
    predicts: list[bool] = []
    targets: list[int] = []
    for row in rows:
        padding = width - sum(len(example.ids) for example in row)
        for example in [*row, Example([0] * padding, [False] * padding)] if padding else row:
            ids += example.ids
            positions += range(len(example.ids))
            predicts += [*example.supervised[1:], False]
            targets += [token for token, wanted in zip(example.ids[1:], example.supervised[1:], strict=True) if wanted]
    ids_, positions_, predicts_ = (torch.tensor(values).view(len(rows), width) for values in (ids, positions, predicts))
    return PackedRows(ids_, positions_, predicts_, torch.tensor(targets, dtype=torch.long))


def token_nats(model: nn.Module, rows: PackedRows) -> Tensor:
    """The loss of each supervised token: [supervised tokens]."""
    # With a cache or an attention mask, transformers would let packed examples see each other.
    output = model(input_ids=rows.ids, position_ids=rows.positions, use_cache=False, logits_to_keep=rows.predicts)
    logits = output.logits if output.logits.ndim == 2 else output.logits[rows.predicts]
    return functional.cross_entropy(logits.float(), rows.targets, reduction="none")
