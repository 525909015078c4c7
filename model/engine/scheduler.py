"""Who takes part in the next step. Jobs are seated in the order of their arrival, and none is passed over."""

from collections import deque

from pangu_dialogue.model.engine.attention import Span
from pangu_dialogue.model.engine.jobs import Job
from pangu_dialogue.model.engine.prefix_cache import PrefixCache

# A long prompt is read in pieces, so that replies under way keep flowing.
PROMPT_TOKENS_A_STEP = 512


class Scheduler:
    def __init__(self, slots: int, most_rows: int) -> None:
        self.cache, self._most_rows = PrefixCache(slots), most_rows
        self.waiting, self.seated = deque[Job](), list[Job]()

    def plan(self) -> list[tuple[Job, list[Span]]]:
        """A job is seated only once all earlier prompts are planned, so the slots it finds are computed in time."""
        plan = [(job, job.go_on(self.cache)) for job in self.seated if not job.unread]
        reader, budget = next((job for job in self.seated if job.unread), None), PROMPT_TOKENS_A_STEP
        while budget and (reader := reader or self._seat_next()):
            plan.append((reader, [span := reader.read(self.cache, budget)]))
            reader, budget = None, budget - len(span.tokens)
        return plan

    def _seat_next(self) -> Job | None:
        if not self.waiting:
            return None
        job = self.waiting[0]
        if self.seated and job.rows + sum(each.rows for each in self.seated) > self._most_rows:
            return None
        if not job.seat(self.cache, sum(each.slots_owed for each in self.seated)):
            return None
        self.seated.append(self.waiting.popleft())
        return job

    def remove(self, job: Job) -> None:
        if job in self.seated:
            self.seated.remove(job)
            job.leave(self.cache)
        else:
            self.waiting.remove(job)

    def forget(self) -> list[Job]:
        """Empty the cache, and return the jobs that have lost their seats with it."""
        seated, self.seated, self.cache = self.seated, [], PrefixCache(self.cache.capacity)
        return seated
