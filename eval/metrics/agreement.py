"""Majority votes and inter-rater agreement."""

from collections.abc import Sequence
from itertools import combinations
from statistics import fmean, variance

# For each rated item, the marks that its raters gave.
Marks = Sequence[Sequence[int]]


def majority(marks: Sequence[int]) -> float:
    """The majority of ones and zeros, or 0.5 for a tie."""
    lead = 2 * sum(marks) - len(marks)
    return 1.0 if lead > 0 else 0.0 if lead else 0.5


def pairwise_agreement(items: Marks) -> float | None:
    pairs = [a == b for marks in items for a, b in combinations(marks, 2)]
    return 100 * fmean(pairs) if pairs else None


def krippendorff_alpha(items: Marks, *, is_scale: bool) -> float | None:
    """Return None if no item has two raters, or if all marks are equal."""

    def disagreement(marks: Sequence[int]) -> float:
        if is_scale:
            return float(variance(marks))
        equal_pairs = sum(count * (count - 1) for count in map(marks.count, set(marks)))
        return 1 - equal_pairs / (len(marks) * (len(marks) - 1))

    shared = [marks for marks in items if len(marks) > 1]
    pooled = [mark for marks in shared for mark in marks]
    if len(set(pooled)) < 2:
        return None
    return 1 - sum(len(marks) * disagreement(marks) for marks in shared) / len(pooled) / disagreement(pooled)
