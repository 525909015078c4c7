"""Find the most similar of many short texts, by their characters and bigrams."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

_CHARACTER_BITS, _SCORES_AT_ONCE = 21, 2**23
# A Latin word, a number, or two other letters. Chinese needs no dictionary this way.
_KEYWORD = re.compile(r"(?=([^\W_a-z0-9]{2}|(?<![a-z0-9])[a-z0-9]+))")


def _terms(texts: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each character and bigram as a number, and the text that it is in."""
    signs = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.int64) + 1
    rows = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    is_bigram = rows[:-1] == rows[1:]
    bigrams = (signs[:-1] << _CHARACTER_BITS | signs[1:])[is_bigram]
    return np.concatenate([signs, bigrams]), np.concatenate([rows, rows[1:][is_bigram]])


class TextIndex:
    """TF-IDF, whose cosines compare between queries. It needs at least one character in all."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._vocabulary = np.unique(_terms(texts)[0])
        counts = self._counts(texts)
        self._rarity = np.log((1 + len(texts)) / (1 + np.bincount(counts.indices, minlength=counts.shape[1]))) + 1
        self._by_term = self._unit_vectors(counts).T.tocsr()

    def _counts(self, texts: Sequence[str]) -> sparse.csr_array:
        terms, rows = _terms(texts)
        columns = np.searchsorted(self._vocabulary, terms).clip(max=len(self._vocabulary) - 1)
        known = self._vocabulary[columns] == terms
        ones = np.ones(known.sum(), np.float32)
        return sparse.csr_array((ones, (rows[known], columns[known])), shape=(len(texts), len(self._vocabulary)))

    def _unit_vectors(self, counts: sparse.csr_array) -> sparse.csr_array:
        weighted = counts * self._rarity.astype(np.float32)
        return (weighted / np.sqrt((weighted * weighted).sum(1)).clip(min=1e-9)[:, None]).tocsr()

    def cosines(self, query: str) -> NDArray[np.float32]:
        return np.asarray((self._unit_vectors(self._counts([query])) @ self._by_term).toarray()[0])

    def nearest(self, queries: Sequence[str]) -> list[int]:
        """Of equally near texts, the first."""
        vectors, rows = self._unit_vectors(self._counts(queries)), max(1, _SCORES_AT_ONCE // self._by_term.shape[1])
        pieces = ((vectors[at : at + rows] @ self._by_term).toarray() for at in range(0, len(queries), rows))
        return [index for cosines in pieces for index in cosines.argmax(1).tolist()]


class KeywordIndex:
    """BM25, which suits a short question to longer passages."""

    def __init__(self, texts: Sequence[str]) -> None:
        import bm25s  # Slow to import, and most work never needs it.

        self._search = bm25s.BM25()
        # The empty keyword keeps a text without any other from having no length.
        self._search.index([["", *_KEYWORD.findall(text.lower())] for text in texts or [""]], show_progress=False)

    def scores(self, query: str) -> NDArray[np.float32]:
        return np.asarray(
            self._search.get_scores_from_ids(self._search.get_tokens_ids(_KEYWORD.findall(query.lower())))
        )
