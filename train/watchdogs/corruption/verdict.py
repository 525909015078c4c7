"""Which step looks wrong, and what replaying it proves. Plain functions of the numbers that the ranks report."""

import math
from collections import Counter, deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

_REMEMBERED, _LEAST_HISTORY = 100, 10
_GRADIENT_SPIKE, _LOSS_SPIKE_NATS, _LOSS_SPIKE_DEVIATIONS = 10, 1.0, 8
# Unlike devices draw other dropout masks. A fault worth a replay is far larger than that.
_ACROSS_DEVICES = 0.5


class Reading(NamedTuple):
    """Of one rank's own micro-batches, before any reduction."""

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


class Habits:
    """What recent steps looked like."""

    def __init__(self) -> None:
        self._highest: deque[Reading] = deque(maxlen=_REMEMBERED)

    def suspect(self, readings: Sequence[Reading]) -> tuple[int, str] | None:
        """The rank and its symptom. A finite step is remembered, so that a lasting change stops being suspect."""
        for rank, reading in enumerate(readings):
            if not reading.is_finite:
                return rank, f"a {'gradient' if math.isfinite(reading.loss) else 'loss'} that is not finite"
        losses, norms = np.array(readings).T
        history = np.array(self._highest)
        self._highest.append(Reading(losses.max(), norms.max()))
        if len(history) < _LEAST_HISTORY:
            return None
        loss, norm = np.median(history, axis=0)
        if norms.max() > _GRADIENT_SPIKE * norm > 0:
            return int(norms.argmax()), f"a gradient norm of {norms.max():.3g}, where {norm:.3g} is usual"
        deviation = 1.4826 * np.median(np.abs(history[:, 0] - loss))
        if losses.max() > loss + max(_LOSS_SPIKE_NATS, _LOSS_SPIKE_DEVIATIONS * deviation):
            return int(losses.argmax()), f"a loss of {losses.max():.2f}, where {loss:.2f} is usual"
        return None


def judge_replay(first: Reading, replays: Sequence[Reading], suspect: int, tolerance: float) -> str:
    """Every rank has computed the suspect's micro-batches again. The cause is `passing`, `device` or `data`."""
    if not first.agrees_with(replays[suspect], tolerance):
        return "passing"
    others = [replay for rank, replay in enumerate(replays) if rank != suspect]
    return "device" if others and not any(first.agrees_with(other, _ACROSS_DEVICES) for other in others) else "data"


def odd_ones_out(values: Sequence[Hashable], kinds: Sequence[str]) -> list[int | None]:
    """The ranks that differ from most of their kind, and None for each kind that is split evenly."""
    found: list[int | None] = []
    for kind in dict.fromkeys(kinds):
        own = {rank: value for rank, value in enumerate(values) if kinds[rank] == kind}
        (common, count), *rest = Counter(own.values()).most_common()
        found += [None] if rest and rest[0][1] == count else [rank for rank, value in own.items() if value != common]
    return found
