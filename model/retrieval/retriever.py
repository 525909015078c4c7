"""The interface through which replies, facts and the evaluation's baseline are searched."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray


class Retriever(ABC):
    """An index over a fixed list of texts. A new kind of search only has to implement `scores`."""

    @abstractmethod
    def scores(self, query: str) -> NDArray[np.float32]:
        """One score for each indexed text, in their order. Higher is more relevant, and 0 is unrelated."""

    def nearest(self, queries: Sequence[str]) -> list[int]:
        """The index of the best text for each query. A tie goes to the earlier text."""
        return [int(self.scores(query).argmax()) for query in queries]


# Indexes a list of texts. A Retriever's class is one.
RetrieverFactory = Callable[[Sequence[str]], Retriever]
