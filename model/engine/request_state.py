"""What the engine can be asked to do, and the slots that each such job holds."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pangu_dialogue.model.engine.attention import Span
from pangu_dialogue.model.engine.hypotheses import Hypothesis
from pangu_dialogue.model.engine.prefix_cache import PrefixCache
from pangu_dialogue.model.engine.scores import Floats
from pangu_dialogue.model.engine.search import Prompted, Search


class Outputs(NamedTuple):
    """[rows, vocab] twice, then [rows]. Tokens that no reply may hold have been struck from the second."""

    logits: Floats
    log_probabilities: Floats
    log_totals: Floats


class Job(ABC):
    """It reads `prompt`, with logits for the last `scored` tokens, and may then take `later_slots` more.

    `on_progress` is called on the engine's thread after each of its steps, and when it has failed.
    It shares cached tokens only with jobs of the same `cache_scope`.
    """

    def __init__(self, prompt: Sequence[int], scored: int, rows: int, later_slots: int, cache_scope: str) -> None:
        self.prompt, self.rows, self._first_scored = prompt, rows, len(prompt) - scored
        self.on_progress: Callable[[], None] = lambda: None
        self.error: BaseException | None = None
        self.is_done = self.is_cancelled = False
        self.share_of_reply = 1.0
        self.cached_tokens = self._read = 0
        self._slots, self._later_slots, self._cache_scope = list[int](), later_slots, cache_scope

    @property
    def unread(self) -> int:
        return len(self.prompt) - self._read

    @property
    def slots_owed(self) -> int:
        """What it may still take. That much is kept for it, so that no job ever has to give way."""
        return len(self.prompt) - len(self._slots) + self._later_slots

    def seat(self, cache: PrefixCache, promised: int) -> bool:
        """False if there is no room beside what others were promised."""
        self._slots = cache.claim(self.prompt, self._cache_scope)
        if self.slots_owed + promised > cache.spare:
            cache.release(self._slots)
            return False
        self.cached_tokens = self._read = min(len(self._slots), self._first_scored)
        return True

    def read(self, cache: PrefixCache, most_tokens: int) -> Span:
        start, self._read = self._read, min(len(self.prompt), self._read + most_tokens)
        self._slots += cache.extend(self._slots, self.prompt[len(self._slots) : self._read], scope=self._cache_scope)
        wanted = max(0, self._read - max(start, self._first_scored))
        return Span(self.prompt[start : self._read], array("i", self._slots[: self._read]), wanted)

    def go_on(self, cache: PrefixCache) -> list[Span]:
        """The spans of a step after the prompt."""
        return []

    @abstractmethod
    def take(self, outputs: Outputs) -> bool:
        """True once it needs no more."""

    def leave(self, cache: PrefixCache) -> None:
        cache.release(self._slots)


class Scoring(Job):
    """The log-probability of each token of `continuation`."""

    def __init__(self, context: Sequence[int], continuation: Sequence[int], cache_scope: str = "") -> None:
        super().__init__(
            [*context, *continuation[:-1]], len(continuation), rows=1, later_slots=0, cache_scope=cache_scope
        )
        self._continuation, self.log_probabilities = continuation, list[float]()

    def take(self, outputs: Outputs) -> bool:
        tokens = self._continuation[len(self.log_probabilities) :][: len(outputs.logits)]
        self.log_probabilities += (outputs.logits[np.arange(len(tokens)), tokens] - outputs.log_totals).tolist()
        return not self.unread


class Generation(Job):
    def __init__(self, request: Prompted, search: Search, max_tokens: int) -> None:
        beams = request.options.num_beams
        super().__init__(
            request.ids, scored=1, rows=beams, later_slots=beams * (max_tokens - 1), cache_scope=request.cache_scope
        )
        self.search, self._own = search, list[int]()
        self.settled_text = ""  # Unlike the search, this may be read while another thread takes a step.
        self._tables: dict[Hypothesis | None, array[int]] = {}

    def go_on(self, cache: PrefixCache) -> list[Span]:
        """A beam has its parent's slots and one more, so no keys or values are ever copied."""
        tables, self._tables = self._tables, {}
        for beam in self.search.running:
            beam.slot = cache.take()
            self._own.append(beam.slot)
            self._later_slots -= 1
            self._tables[beam] = (tables[beam.parent] if tables else array("i", self._slots)) + array("i", [beam.slot])
        return [Span([beam.token], self._tables[beam], 1) for beam in self.search.running]

    def take(self, outputs: Outputs) -> bool:
        self.search.advance(outputs.log_probabilities, outputs.log_totals)
        self.settled_text = self.search.settled_text()
        return not self.search.running

    def leave(self, cache: PrefixCache) -> None:
        if not self.search.running and (computed := self.search.best.path()[:-1]):  # The next turn will start with it.
            tokens, slots = [step.token for step in computed], [step.slot for step in computed]
            self._slots += cache.extend(self._slots, tokens, slots)
        cache.release(self._own)
        super().leave(cache)
