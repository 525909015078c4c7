"""Decide which step looks wrong, and what its replay shows. These work only on the numbers that the ranks report."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

_HISTORY_LENGTH, _MIN_HISTORY = 100, 10
_GRADIENT_SPIKE, _LOSS_SPIKE_NATS, _LOSS_SPIKE_DEVIATIONS = 10, 1.0, 8
# Different kinds of device draw different dropout masks. A fault that triggers a replay is far larger than that.
_CROSS_DEVICE_TOLERANCE = 0.5


class Reading(NamedTuple):
    """The loss and gradient norm of one rank's micro-batches, before the all-reduce."""

    loss: float
    gradient_norm: float

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)

    def agrees_with(self, other: "Reading", tolerance: float) -> bool:
        return all(
            math.isclose(a, b, rel_tol=tolerance) or not (math.isfinite(a) or math.isfinite(b))
            for a, b in zip(self, other, strict=True)
        )


class SpikeDetector:
    """Compares each step with the highest readings of recent steps."""

    def __init__(self) -> None:
        self._highest: deque[Reading] = deque(maxlen=_HISTORY_LENGTH)

    def check(self, readings: Sequence[Reading]) -> tuple[int, str] | None:
        """The suspect rank and its symptom, if any. Spikes are remembered too, so a lasting change becomes normal."""
        for rank, reading in enumerate(readings):
            if not reading.is_finite:
                return rank, f"a {'gradient' if math.isfinite(reading.loss) else 'loss'} that is not finite"
        losses, norms = np.array(readings).T
        history = np.array(self._highest)
        self._highest.append(Reading(losses.max(), norms.max()))
        if len(history) < _MIN_HISTORY:
            return None
        loss, norm = np.median(history, axis=0)
        if norms.max() > _GRADIENT_SPIKE * norm > 0:
            return int(norms.argmax()), f"a gradient norm of {norms.max():.3g}, where {norm:.3g} is usual"
        deviation = 1.4826 * np.median(np.abs(history[:, 0] - loss))
        if losses.max() > loss + max(_LOSS_SPIKE_NATS, _LOSS_SPIKE_DEVIATIONS * deviation):
            return int(losses.argmax()), f"a loss of {losses.max():.2f}, where {loss:.2f} is usual"
        return None


def judge_replay(first: Reading, replays: Sequence[Reading], suspect: int, tolerance: float) -> str:
    """Find the cause of a spike. `replays` has each rank's result from recomputing the suspect's micro-batches.

    passing  a transient hardware fault: the suspect's replay differs from its first result
    device   a faulty device: the suspect repeats its result, and no other rank gets it
    data     no fault: another rank gets the same result, or there is no other rank
    """
    if not first.agrees_with(replays[suspect], tolerance):
        return "passing"
    others = [replay for rank, replay in enumerate(replays) if rank != suspect]
    return (
        "device"
        if others and not any(first.agrees_with(other, _CROSS_DEVICE_TOLERANCE) for other in others)
        else "data"
    )


def find_outliers(values: Sequence[Hashable], kinds: Sequence[str]) -> list[int | None]:
    """The ranks whose value differs from that of most devices of the same kind. A kind with a tie gives one None."""
    found: list[int | None] = []
    for kind in dict.fromkeys(kinds):
        group = {rank: value for rank, value in enumerate(values) if kinds[rank] == kind}
        (common, count), *rest = Counter(group.values()).most_common()
        found += [None] if rest and rest[0][1] == count else [rank for rank, value in group.items() if value != common]
    return found
