"""BM25 keyword search, which suits a short question against longer passages."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.model.retrieval.retriever import Retriever

# A keyword is a Latin word, a number, or any two other adjacent letters. Chinese then needs no word segmentation.
_KEYWORD = re.compile(r"(?=([^\W_a-z0-9]{2}|(?<![a-z0-9])[a-z0-9]+))")


def _keywords(text: str) -> list[str]:
    return _KEYWORD.findall(text.lower())


class Bm25Retriever(Retriever):
    """Scores have no upper bound, so they cannot be compared between queries."""

    def __init__(self, texts: Sequence[str]) -> None:
        import bm25s  # Slow to import, and only needed with a knowledge file.

        self._index = bm25s.BM25()
        # BM25 divides by the mean text length. An extra, empty keyword in every text keeps that above zero.
        self._index.index([["", *_keywords(text)] for text in texts or [""]], show_progress=False)

    def scores(self, query: str) -> NDArray[np.float32]:
        return np.asarray(self._index.get_scores_from_ids(self._index.get_tokens_ids(_keywords(query))))
