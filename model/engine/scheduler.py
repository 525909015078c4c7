"""Decides which requests take part in the next step. They are admitted first come, first served."""

from collections import deque

from pangu_dialogue.model.engine.attention import Span
from pangu_dialogue.model.engine.prefix_cache import PrefixCache
from pangu_dialogue.model.engine.request_state import RequestState

# A long prompt is prefilled in chunks, so that it does not stall the requests that are decoding.
MAX_PREFILL_TOKENS = 512


class Scheduler:
    def __init__(self, num_slots: int, max_sequences: int) -> None:
        self.cache, self._max_sequences = PrefixCache(num_slots), max_sequences
        self.waiting, self.running = deque[RequestState](), list[RequestState]()

    def schedule(self) -> list[tuple[RequestState, list[Span]]]:
        """One decode step for each running request, and then as much prefill as the budget allows.

        A request is admitted only after all earlier prompts have been scheduled. Any slots that it finds in the prefix
        cache are therefore computed by the time it reads them.
        """
        batch = [(state, state.decode(self.cache)) for state in self.running if not state.is_prefilling]
        prefilling, budget = next((state for state in self.running if state.is_prefilling), None), MAX_PREFILL_TOKENS
        while budget and (prefilling := prefilling or self._admit_next()):
            batch.append((prefilling, [span := prefilling.prefill(self.cache, budget)]))
            prefilling, budget = None, budget - len(span.tokens)
        return batch

    def _admit_next(self) -> RequestState | None:
        if not self.waiting:
            return None
        head = self.waiting[0]
        if self.running and sum(state.num_sequences for state in (head, *self.running)) > self._max_sequences:
            return None
        if not head.try_allocate(self.cache, sum(state.reserved_slots for state in self.running)):
            return None
        self.running.append(self.waiting.popleft())
        return head

    def remove(self, state: RequestState) -> None:
        if state in self.running:
            self.running.remove(state)
            state.free(self.cache)
        else:
            self.waiting.remove(state)

    def reset_cache(self) -> list[RequestState]:
        """Empty the cache. The running requests lose their slots, so they are removed and returned."""
        removed, self.running, self.cache = self.running, [], PrefixCache(self.cache.capacity)
        return removed
