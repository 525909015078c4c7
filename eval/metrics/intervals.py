"""95% confidence intervals and paired tests, by the jackknife.

A metric is computed on all replies, and then again with each group of replies left out. The spread of those values
gives its standard error. A group is a whole dialogue, because the turns of one dialogue are not independent.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Interval = tuple[float, float] | None
_MAX_GROUPS = 1000
_NORMAL_QUANTILE = 1.959964
_ROUNDING = 1e-9
# Exponents are clipped to this, so that the product of two exponentials still fits in a float.
LARGEST_EXPONENT = 300


def groups_of(dialogues: Sequence[Hashable]) -> Ints:
    """Given the dialogue that each value belongs to, return its group number, counting from 0."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) % _MAX_GROUPS for key in dialogues], np.int64)


class Estimate(NamedTuple):
    """A metric's value, and in `leave_one_out` its value with each group left out.

    With `is_ratio`, the error, the interval and the test are computed on the logarithm. Perplexity needs that,
    because it is the exponential of a mean.
    """

    value: float
    leave_one_out: Floats
    is_ratio: bool = False

    @classmethod
    def of(cls, values: Floats, *, is_ratio: bool = False) -> "Estimate":
        """`values` holds the value on all groups, followed by the leave-one-out values."""
        return cls(float(values[0]), values[1:], is_ratio)

    def against(self, other: "Estimate") -> "Estimate":
        """The paired difference, or the ratio. Both estimates must come from the same items."""
        if self.is_ratio:
            return Estimate(self.value / other.value, self.leave_one_out / other.leave_one_out, is_ratio=True)
        return Estimate(self.value - other.value, self.leave_one_out - other.leave_one_out)

    @property
    def error(self) -> float:
        values = np.log(self.leave_one_out) if self.is_ratio else self.leave_one_out
        return math.sqrt((len(values) - 1) * values.var())

    def interval(self, lowest: float = -math.inf, highest: float = math.inf, *, among: int = 1) -> Interval:
        """Return None if there is only one group. `among` is the number of intervals for a Bonferroni correction."""
        if len(self.leave_one_out) < 2:
            return None
        margin = float(stdtrit(len(self.leave_one_out) - 1, 1 - 0.025 / among)) * self.error
        if self.is_ratio:
            factor = math.exp(min(margin, LARGEST_EXPONENT))
            return max(lowest, self.value / factor), min(highest, self.value * factor)
        return max(lowest, self.value - margin), min(highest, self.value + margin)

    def p_value(self) -> float | None:
        """Two-sided, against a true difference of 0, or a true ratio of 1."""
        if (groups := len(self.leave_one_out)) < 2:
            return None
        effect = abs(math.log(self.value) if self.is_ratio else self.value)
        if self.error < _ROUNDING:
            # If every dialogue differs by the same amount, t is infinite even for two of them. Use the sign test.
            return 1.0 if effect < _ROUNDING else 0.5 ** (groups - 1)
        return float(2 * stdtr(groups - 1, -effect / self.error))

    def wilson_interval(self, count: int) -> tuple[float, float]:
        """Wilson's interval for a percentage of `count` values, widened if those of a dialogue are correlated."""
        share, error = min(1.0, max(0.0, self.value / 100)), self.error / 100
        groups = len(self.leave_one_out)
        effective_count = min(count, share * (1 - share) / error**2) if error > _ROUNDING else groups
        z2_over_n = _NORMAL_QUANTILE**2 / effective_count
        centre, margin = share + z2_over_n / 2, math.sqrt(z2_over_n * share * (1 - share) + z2_over_n**2 / 4)
        scale = 1 + z2_over_n
        return max(0.0, 100 * (centre - margin) / scale), min(100.0, 100 * (centre + margin) / scale)


def leave_one_out_sums(values: Sequence[float] | Floats, groups: Ints) -> Floats:
    """The sum of all values, followed by the sum without each group."""
    by_group = np.bincount(groups, values)
    return np.asarray(by_group.sum() - np.concatenate([[0], by_group]), np.float64)


def mean(values: Sequence[float] | Floats, groups: Ints) -> Estimate:
    counts = leave_one_out_sums(np.ones(len(groups)), groups)
    return Estimate.of(leave_one_out_sums(values, groups) / counts.clip(min=1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's correction for multiple tests. If nothing differs, the chance of any result below 0.05 is at most 5%."""
    corrected, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values)):
        corrected[index] = highest = min(1.0, max(highest, (len(p_values) - rank) * p_values[index]))
    return corrected
