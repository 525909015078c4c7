"""Choose among candidate replies. Plain functions of their texts and scores."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.model.engine.hypotheses import Hypothesis

Source = Literal["generated", "retrieved", "calculated", "fallback"]
# Each is multiplied by the option of its name and "_weight".
SIGNALS = ("likelihood", "consensus", "rating", "similarity", "grounding")


@dataclass
class Candidate:
    """`likelihood` and `rating` are in nats a token. `similarity` is that of a retrieved one's context."""

    text: str
    source: Source
    tokens: Sequence[int] = ()
    steps: Sequence[Hypothesis] = ()
    is_cut: bool = False
    likelihood: float = 0.0
    rating: float = 0.0
    similarity: float = 0.0
    grounding: float = 0.0
    facts: Sequence[str] = ()


def overlaps(texts: Sequence[str]) -> NDArray[np.float32]:
    """[texts, texts]: the F1 of each pair, over characters and their bigrams."""
    columns: dict[tuple[object, int], int] = {}
    # With a column for each occurrence, a product of two rows is their clipped overlap.
    rows = [
        [
            columns.setdefault((gram, occurrence), len(columns))
            for gram, count in Counter([*text, *pairwise(text)]).items()
            for occurrence in range(count)
        ]
        for text in texts
    ]
    table = np.zeros((len(texts), len(columns)), np.float32)
    for row, own in zip(table, rows, strict=True):
        row[own] = 1
    sizes = table.sum(1)
    return np.asarray(2 * (table @ table.T) / (sizes[:, None] + sizes).clip(min=1))


def signals(candidates: Sequence[Candidate]) -> NDArray[np.float64]:
    """[candidates, signals]. Consensus is the mean overlap with the others."""
    agreement = overlaps([each.text for each in candidates])
    consensus = (agreement.sum(1) - agreement.diagonal()) / max(1, len(candidates) - 1)
    return np.array(
        [
            (each.likelihood, own, each.rating, each.similarity, each.grounding)
            for each, own in zip(candidates, consensus, strict=True)
        ]
    )


def best_of(candidates: Sequence[Candidate], options: DecodingOptions) -> Candidate:
    if len(candidates) == 1:
        return candidates[0]
    weights = [getattr(options, f"{name}_weight") for name in SIGNALS]
    return candidates[int((signals(candidates) @ weights).argmax())]
