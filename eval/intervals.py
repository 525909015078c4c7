"""95% intervals and paired tests by the jackknife. Whole dialogues are left out, since their turns are alike."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

Floats = NDArray[np.float64]
Interval = tuple[float, float] | None
_MOST_GROUPS, _NORMAL_QUANTILE = 1000, 1.959964


def groups_of(dialogues: Sequence[Hashable]) -> NDArray[np.int64]:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) % _MOST_GROUPS for each in dialogues], np.int64)


class Estimate(NamedTuple):
    """`without_each` has the value again for each group left out."""

    value: float
    without_each: Floats

    @classmethod
    def of(cls, values: Floats) -> "Estimate":
        return cls(float(values[0]), values[1:])

    def minus(self, other: "Estimate") -> "Estimate":
        """Both must be of the same items."""
        return Estimate(self.value - other.value, self.without_each - other.without_each)

    @property
    def error(self) -> float:
        return math.sqrt((len(self.without_each) - 1) * self.without_each.var())

    def interval(self, lowest: float = -math.inf, highest: float = math.inf) -> Interval:
        """None for a single dialogue."""
        if len(self.without_each) < 2:
            return None
        margin = float(stdtrit(len(self.without_each) - 1, 0.975)) * self.error
        return max(lowest, self.value - margin), min(highest, self.value + margin)

    def p_value(self) -> float | None:
        """Two-sided, against a true value of 0."""
        if len(self.without_each) < 2:
            return None
        return float(2 * stdtr(len(self.without_each) - 1, -abs(self.value) / max(self.error, 1e-12)))

    def share_interval(self, count: int) -> tuple[float, float]:
        """Wilson's, for a percentage of `count` things. Things that go with their dialogue count as fewer."""
        share, error = min(1.0, max(0.0, self.value / 100)), self.error / 100
        worth = min(count, share * (1 - share) / error**2) if error > 1e-9 else len(self.without_each)
        pull = _NORMAL_QUANTILE**2 / worth
        centre, margin = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
        return max(0.0, 100 * (centre - margin) / (1 + pull)), min(100.0, 100 * (centre + margin) / (1 + pull))
