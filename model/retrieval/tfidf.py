"""TF-IDF search over characters and character bigrams, which suits many short texts.

scikit-learn's TfidfVectorizer finds the same texts, but takes twice as long to index them and is a large dependency.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from pangu_dialogue.model.retrieval.retriever import Retriever

_CODE_POINT_BITS = 21
_MAX_SCORES_PER_BATCH = 2**23


def _terms(texts: Sequence[str]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Every character and bigram, encoded as an integer, and the index of the text that each one is in."""
    characters = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.int64) + 1
    rows = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    is_bigram = rows[:-1] == rows[1:]
    bigrams = (characters[:-1] << _CODE_POINT_BITS | characters[1:])[is_bigram]
    return np.concatenate([characters, bigrams]), np.concatenate([rows, rows[1:][is_bigram]])


class TfidfRetriever(Retriever):
    """Scores are cosine similarities, from 0 to 1. At least one of the texts must not be empty."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._vocabulary = np.unique(_terms(texts)[0])
        counts = self._counts(texts)
        self._idf = np.log((1 + len(texts)) / (1 + np.bincount(counts.indices, minlength=counts.shape[1]))) + 1
        self._inverted_index = self._unit_vectors(counts).T.tocsr()

    def scores(self, query: str) -> NDArray[np.float32]:
        return np.asarray(self._cosines([query])[0])

    def nearest(self, queries: Sequence[str]) -> list[int]:
        """Scores many queries in one matrix product."""
        batch_size = max(1, _MAX_SCORES_PER_BATCH // self._inverted_index.shape[1])
        batches = (queries[start : start + batch_size] for start in range(0, len(queries), batch_size))
        return [index for batch in batches for index in self._cosines(batch).argmax(1).tolist()]

    def _cosines(self, queries: Sequence[str]) -> NDArray[np.float32]:
        """Returns [queries, texts]."""
        return np.asarray((self._unit_vectors(self._counts(queries)) @ self._inverted_index).toarray())

    def _counts(self, texts: Sequence[str]) -> sparse.csr_array:
        terms, rows = _terms(texts)
        columns = np.searchsorted(self._vocabulary, terms).clip(max=len(self._vocabulary) - 1)
        known = self._vocabulary[columns] == terms
        ones = np.ones(known.sum(), np.float32)
        return sparse.csr_array((ones, (rows[known], columns[known])), shape=(len(texts), len(self._vocabulary)))

    def _unit_vectors(self, counts: sparse.csr_array) -> sparse.csr_array:
        weighted = counts * self._idf.astype(np.float32)
        return (weighted / np.sqrt((weighted * weighted).sum(1)).clip(min=1e-9)[:, None]).tocsr()
