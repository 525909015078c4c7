"""95% intervals and paired tests by the jackknife. Whole dialogues are left out, since their turns are alike."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

Floats = NDArray[np.float64]
Interval = tuple[float, float] | None
_MOST_GROUPS, _NORMAL_QUANTILE, _ROUNDING = 1000, 1.959964, 1e-9
# The product of two such exponentials still fits a float.
LARGEST_EXPONENT = 300


def groups_of(dialogues: Sequence[Hashable]) -> NDArray[np.int64]:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(each, len(numbers)) % _MOST_GROUPS for each in dialogues], np.int64)


class Estimate(NamedTuple):
    """`without_each` has the value again for each group left out.

    With `is_ratio`, the error, the interval and the test are those of the logarithm. A perplexity needs that, since
    it is the exponential of a mean.
    """

    value: float
    without_each: Floats
    is_ratio: bool = False

    @classmethod
    def of(cls, values: Floats, *, is_ratio: bool = False) -> "Estimate":
        return cls(float(values[0]), values[1:], is_ratio)

    def against(self, other: "Estimate") -> "Estimate":
        """The difference, or the ratio. Both must be of the same items."""
        if self.is_ratio:
            return Estimate(self.value / other.value, self.without_each / other.without_each, is_ratio=True)
        return Estimate(self.value - other.value, self.without_each - other.without_each)

    @property
    def error(self) -> float:
        values = np.log(self.without_each) if self.is_ratio else self.without_each
        return math.sqrt((len(values) - 1) * values.var())

    def interval(self, lowest: float = -math.inf, highest: float = math.inf, *, among: int = 1) -> Interval:
        """None for a single dialogue. `among` that many intervals, all hold together at 95% (Bonferroni)."""
        if len(self.without_each) < 2:
            return None
        margin = float(stdtrit(len(self.without_each) - 1, 1 - 0.025 / among)) * self.error
        if self.is_ratio:
            factor = math.exp(min(margin, LARGEST_EXPONENT))
            return max(lowest, self.value / factor), min(highest, self.value * factor)
        return max(lowest, self.value - margin), min(highest, self.value + margin)

    def p_value(self) -> float | None:
        """Two-sided, against a true difference of 0, or a true ratio of 1."""
        if (groups := len(self.without_each)) < 2:
            return None
        effect = abs(math.log(self.value) if self.is_ratio else self.value)
        if self.error < _ROUNDING:
            # Where all dialogues differ alike, t is infinite however few they are. This is the sign test.
            return 1.0 if effect < _ROUNDING else 0.5 ** (groups - 1)
        return float(2 * stdtr(groups - 1, -effect / self.error))

    def share_interval(self, count: int) -> tuple[float, float]:
        """Wilson's, for a percentage of `count` things. Things that go with their dialogue count as fewer."""
        share, error = min(1.0, max(0.0, self.value / 100)), self.error / 100
        worth = min(count, share * (1 - share) / error**2) if error > _ROUNDING else len(self.without_each)
        pull = _NORMAL_QUANTILE**2 / worth
        centre, margin = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
        return max(0.0, 100 * (centre - margin) / (1 + pull)), min(100.0, 100 * (centre + margin) / (1 + pull))


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected for their number: if nothing differs, there is at most a 5% chance that any is below 0.05."""
    corrected, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values)):
        corrected[index] = highest = min(1.0, max(highest, (len(p_values) - rank) * p_values[index]))
    return corrected
