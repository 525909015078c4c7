"""The reference loss: padded examples through any causal model. Training checks its fast paths against it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PreTrainedModel

from pangu_dialogue.model.tokenization.chat_format import Example


def token_nats(model: PreTrainedModel, examples: Sequence[Example]) -> Tensor:
    """The loss of each supervised token, in reading order: [supervised tokens]."""
    width = max(len(example.ids) for example in examples)
    # The padding is on the right, where a causal model cannot see it.
    ids = torch.tensor([example.ids + [0] * (width - len(example.ids)) for example in examples], device=model.device)
    supervised = [example.supervised + [False] * (width - len(example.ids)) for example in examples]
    is_target = torch.tensor(supervised, device=model.device)[:, 1:]
    logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=is_target).logits
    if logits.ndim == 3:  # The model has ignored logits_to_keep.
        logits = logits[is_target]
    return functional.cross_entropy(logits.float(), ids[:, 1:][is_target], reduction="none")
