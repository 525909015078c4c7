"""The loss of examples under any causal model, computed plainly. Training checks its fast paths against it."""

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
    ids = torch.tensor([each.ids + [0] * (width - len(each.ids)) for each in examples], device=model.device)
    supervised = [each.supervised + [False] * (width - len(each.ids)) for each in examples]
    predicts = torch.tensor(supervised, device=model.device)[:, 1:]
    logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=predicts).logits
    if logits.ndim == 3:  # The model has ignored logits_to_keep.
        logits = logits[predicts]
    return functional.cross_entropy(logits.float(), ids[:, 1:][predicts], reduction="none")
