"""Sentence embeddings for the `relevance` filter. This needs torch, so it is imported only if an encoder is named."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging as transformers_logging

from pangu_dialogue.errors import ModelError, first_line

_BATCH_TEXTS = 64
_MAX_TOKENS = 128


class SentenceEncoder:
    """Embeds a text by mean pooling, which is how sentence-transformers models are trained."""

    def __init__(self, name: str) -> None:
        transformers_logging.disable_progress_bar()
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, truncation_side="left")
            self._model = AutoModel.from_pretrained(name, trust_remote_code=False, dtype=torch.float32).eval()
        except Exception as error:  # Several libraries take part, each with its own kinds of error.
            raise ModelError(
                f"relevance.encoder: {name} does not load ({first_line(error)}). Give a model folder or a hub id."
            ) from None
        if torch.cuda.is_available():
            self._model.cuda()

    @torch.inference_mode()
    def _embed(self, texts: Sequence[str]) -> torch.Tensor:
        """Unit vectors: [texts, width]."""
        order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        vectors = torch.empty(len(texts), self._model.config.hidden_size)
        for start in range(0, len(order), _BATCH_TEXTS):
            batch = order[start : start + _BATCH_TEXTS]
            inputs = self._tokenizer(
                [texts[index] for index in batch],
                padding=True,
                truncation=True,
                max_length=_MAX_TOKENS,
                return_tensors="pt",
            ).to(self._model.device)
            summed = (self._model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
            vectors[batch] = torch.nn.functional.normalize(summed, dim=-1).cpu()
        return vectors

    def similarities(self, contexts: Sequence[str], replies: Sequence[str]) -> NDArray[np.float32]:
        return (self._embed(contexts) * self._embed(replies)).sum(-1).numpy()


@lru_cache(maxsize=1)
def load_encoder(name: str) -> SentenceEncoder:
    return SentenceEncoder(name)
