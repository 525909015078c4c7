"""The engine's record of a request in progress: how far it has come, and which cache slots it holds."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pangu_dialogue.model.engine.attention import Span
from pangu_dialogue.model.engine.beam_search import BeamSearch
from pangu_dialogue.model.engine.hypotheses import Hypothesis
from pangu_dialogue.model.engine.inputs import Request, ScoringRequest
from pangu_dialogue.model.engine.outputs import RequestOutput
from pangu_dialogue.model.engine.prefix_cache import PrefixCache
from pangu_dialogue.model.engine.sampler import Floats


class RequestGroup:
    """Requests that are submitted, awaited and aborted together, such as the candidates for one reply.

    `on_output` gets a request's index and its output after each of its steps. `on_finished` is called once, when all
    requests have finished or one has failed. Both run inside the engine's step, so they should only pass the news on.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        on_output: Callable[[int, RequestOutput], object] = lambda *_: None,
        on_finished: Callable[[], object] = lambda: None,
    ) -> None:
        self.requests, self._on_output, self._on_finished = requests, on_output, on_finished
        self.finished, self.aborted = not requests, False
        self._final_outputs: dict[int, RequestOutput] = {}
        self._error: BaseException | None = None

    def result(self) -> list[RequestOutput]:
        """The outputs of a finished group, in the order of its requests. If one has failed, its error is raised."""
        if self._error:
            raise self._error
        return [self._final_outputs[index] for index in range(len(self.requests))]

    def abort(self) -> None:
        """The engine drops the unfinished requests at its next step. Any thread may call this."""
        self.aborted = True

    def add_output(self, index: int, output: RequestOutput) -> None:
        self._on_output(index, output)
        if output.finished:
            self._final_outputs[index] = output
            if len(self._final_outputs) == len(self.requests):
                self.finished = True
                self._on_finished()

    def fail(self, error: BaseException) -> None:
        if not self.finished:
            self._error = error
            self.finished = self.aborted = True
            self._on_finished()


class StepLogits(NamedTuple):
    """The model's output for one step."""

    logits: Floats  # [rows, vocab]
    logprobs: Floats  # [rows, vocab], with minus infinity for the tokens that must never be generated
    logsumexp: Floats  # [rows]


class RequestState(ABC):
    """A request prefills `prompt_ids`, with logits for the last `num_logits` tokens.

    It may then decode `num_sequences` sequences, which together take at most `decode_slots` further cache slots.
    """

    def __init__(
        self,
        group: RequestGroup,
        index: int,
        prompt_ids: Sequence[int],
        *,
        num_logits: int,
        num_sequences: int = 1,
        decode_slots: int = 0,
    ) -> None:
        self.group, self.index, self.num_sequences = group, index, num_sequences
        self._prompt_ids, self._first_logit = prompt_ids, len(prompt_ids) - num_logits
        self._cache_scope = group.requests[index].cache_scope
        self._num_cached = self._num_prefilled = 0
        self._prompt_slots, self._decode_slots_left = list[int](), decode_slots

    @property
    def is_prefilling(self) -> bool:
        return self._num_prefilled < len(self._prompt_ids)

    @property
    def reserved_slots(self) -> int:
        """The most slots that it may still need. The scheduler keeps them free, so it never has to preempt."""
        return len(self._prompt_ids) - len(self._prompt_slots) + self._decode_slots_left

    def try_allocate(self, cache: PrefixCache, reserved_by_others: int) -> bool:
        """Acquire the cached part of the prompt, if the cache has room for the rest of the request."""
        self._prompt_slots = cache.acquire_prefix(self._prompt_ids, self._cache_scope)
        if self.reserved_slots + reserved_by_others > cache.num_available:
            cache.release(self._prompt_slots)
            return False
        self._num_cached = self._num_prefilled = min(len(self._prompt_slots), self._first_logit)
        return True

    def prefill(self, cache: PrefixCache, max_tokens: int) -> Span:
        """The next chunk of the prompt."""
        start, slots = self._num_prefilled, self._prompt_slots
        end = self._num_prefilled = min(len(self._prompt_ids), start + max_tokens)
        slots += cache.extend(slots, self._prompt_ids[len(slots) : end], scope=self._cache_scope)
        return Span(self._prompt_ids[start:end], array("i", slots[:end]), max(0, end - max(start, self._first_logit)))

    def decode(self, cache: PrefixCache) -> list[Span]:
        """The newest token of each sequence."""
        return []

    @abstractmethod
    def update(self, step: StepLogits) -> RequestOutput:
        """Process this request's rows of a step."""

    def free(self, cache: PrefixCache) -> None:
        cache.release(self._prompt_slots)


class ScoringState(RequestState):
    def __init__(self, group: RequestGroup, index: int, request: ScoringRequest) -> None:
        self._continuation, self._logprobs = request.continuation_ids, list[float]()
        ids = [*request.prompt_ids, *self._continuation[:-1]]
        super().__init__(group, index, ids, num_logits=len(self._continuation))

    def update(self, step: StepLogits) -> RequestOutput:
        tokens = self._continuation[len(self._logprobs) :][: len(step.logits)]
        self._logprobs += (step.logits[np.arange(len(tokens)), tokens] - step.logsumexp).tolist()
        return RequestOutput(not self.is_prefilling, self._num_cached, continuation_logprobs=tuple(self._logprobs))


class GenerationState(RequestState):
    def __init__(self, group: RequestGroup, index: int, search: BeamSearch) -> None:
        prompt_ids, beams = search.request.prompt_ids, search.request.params.num_beams
        decode_slots = beams * (search.max_tokens - 1)
        super().__init__(group, index, prompt_ids, num_logits=1, num_sequences=beams, decode_slots=decode_slots)
        self._search, self._decode_slots = search, list[int]()
        self._slot_tables: dict[Hypothesis | None, array[int]] = {}

    def decode(self, cache: PrefixCache) -> list[Span]:
        """A beam uses its parent's slots and one new slot, so keys and values are never copied."""
        parent_tables, self._slot_tables = self._slot_tables, {}
        for beam in self._search.running:
            beam.slot = cache.allocate()
            self._decode_slots.append(beam.slot)
            self._decode_slots_left -= 1
            earlier = parent_tables[beam.parent] if parent_tables else array("i", self._prompt_slots)
            self._slot_tables[beam] = earlier + array("i", [beam.slot])
        return [Span([beam.token], self._slot_tables[beam], 1) for beam in self._search.running]

    def update(self, step: StepLogits) -> RequestOutput:
        self._search.advance(step.logprobs, step.logsumexp)
        return RequestOutput(not self._search.running, self._num_cached, self._search.outputs())

    def free(self, cache: PrefixCache) -> None:
        # The best sequence stays in the prefix cache, because the conversation's next prompt will contain it.
        if not self._search.running and (computed := self._search.finished[0].path()[:-1]):
            tokens, slots = [step.token for step in computed], [step.slot for step in computed]
            self._prompt_slots += cache.extend(self._prompt_slots, tokens, slots)
        cache.release(self._decode_slots)
        super().free(cache)
