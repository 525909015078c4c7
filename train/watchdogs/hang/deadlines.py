"""How long each phase of a run may go without progress before it counts as a hang."""

from collections import defaultdict, deque

START, STEP, CHECK, VALIDATION, SAVE = "start-up", "step", "check", "validation", "save"
# For a phase that has not been timed often enough, and for phases whose deadline is never learned.
DEFAULT_DEADLINE_S = 1800.0
_SAFETY_FACTOR, _HISTORY_LENGTH = 5, 50
_MIN_DEADLINE_S = {STEP: 30.0, VALIDATION: 60.0, SAVE: 120.0}
_MIN_SAMPLES = {STEP: 3, VALIDATION: 1, SAVE: 1}


class Deadlines:
    """Learns each phase's deadline from its recent durations. `fixed_step_s` is `watchdog.timeout_s`."""

    def __init__(self, fixed_step_s: float | None) -> None:
        self._fixed_step_s = fixed_step_s
        self._durations: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_HISTORY_LENGTH))

    def record(self, phase: str, seconds: float) -> None:
        self._durations[phase].append(seconds)

    def of(self, phase: str) -> float:
        phase = STEP if phase == CHECK else phase  # A corruption check does at most one step's work.
        if phase == STEP and self._fixed_step_s:
            return self._fixed_step_s
        # Step times count for every phase, because a model with slow steps also validates and saves slowly.
        longest = max([*self._durations[phase], *self._durations[STEP]], default=0.0)
        is_learned = phase in _MIN_SAMPLES and len(self._durations[phase]) >= _MIN_SAMPLES[phase]
        return max(_MIN_DEADLINE_S[phase] if is_learned else DEFAULT_DEADLINE_S, _SAFETY_FACTOR * longest)
