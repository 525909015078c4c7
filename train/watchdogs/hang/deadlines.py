"""How long each phase of a run may go without progress."""

from collections import defaultdict, deque

START, STEP, CHECK, VALIDATION, SAVE = "start-up", "step", "check", "validation", "save"
DEFAULT_DEADLINE_S = 1800.0
_SAFETY_FACTOR, _REMEMBERED = 5, 50
# The least that a deadline can be, and how often a phase must have been seen first.
_LEARNING = {STEP: (30.0, 3), VALIDATION: (60.0, 1), SAVE: (120.0, 1)}


class Deadlines:
    def __init__(self, fixed_step_s: float | None) -> None:
        self._fixed_step_s = fixed_step_s
        self._durations: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))

    def record(self, phase: str, seconds: float) -> None:
        self._durations[phase].append(seconds)

    def of(self, phase: str) -> float:
        phase = STEP if phase == CHECK else phase  # A check replays a step at most.
        if phase == STEP and self._fixed_step_s:
            return self._fixed_step_s
        # A slow model is slow in every phase.
        longest = max([*self._durations[phase], *self._durations[STEP]], default=0.0)
        learned = phase in _LEARNING and len(self._durations[phase]) >= _LEARNING[phase][1]
        return max(_LEARNING[phase][0] if learned else DEFAULT_DEADLINE_S, _SAFETY_FACTOR * longest)
