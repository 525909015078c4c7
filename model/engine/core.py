"""The engine. It has no thread of its own: whoever waits for a job takes the steps, for everyone."""

import math
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pangu_dialogue.errors import ModelError, first_line
from pangu_dialogue.model.engine.adoption import runner_for
from pangu_dialogue.model.engine.chain import Chain
from pangu_dialogue.model.engine.detokenizer import Spelling
from pangu_dialogue.model.engine.jobs import Generation, Job, Outputs
from pangu_dialogue.model.engine.scheduler import Scheduler
from pangu_dialogue.model.engine.search import Prompted, Search
from pangu_dialogue.model.io.folder import context_tokens_of

MOST_ROWS, MOST_REPLY_TOKENS = 128, 4096
Work = TypeVar("Work", bound=Job | Chain)


def replies_in(jobs: Iterable[Job]) -> int:
    """A ranked reply has many jobs, and counts as one."""
    return math.ceil(round(sum(job.share_of_reply for job in jobs), 6))


class Engine:
    """It takes the network over. Any thread may call any method."""

    def __init__(
        self,
        network: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        end_id: int,
        *,
        cache_gib: float | None = None,
        int8: bool = False,
    ) -> None:
        self.runner = runner_for(network.eval(), cache_gib, int8=int8)
        self.context_tokens = min(context_tokens_of(network), self.runner.longest)
        self.scheduler, self.spelling = Scheduler(self.runner.capacity, MOST_ROWS), Spelling(tokenizer)
        self._end_id, self._spelled_tokens = end_id, len(tokenizer)
        self._special = sorted(set(tokenizer.all_special_ids) - {end_id})
        self._arrivals, self._has_arrivals, self._stepping = deque[Job](), threading.Event(), threading.Lock()

    @property
    def waiting(self) -> int:
        return replies_in([*self._arrivals.copy(), *self.scheduler.waiting.copy()])

    def generation(self, request: Prompted) -> Generation:
        """Its length is bounded by the context, and by what its beams could hold if they had the cache alone."""
        beams, prompt_tokens = request.options.num_beams, len(request.ids)
        room = min(self.context_tokens - prompt_tokens, 1 + (self.runner.capacity - prompt_tokens) // beams)
        max_tokens = min(request.options.max_tokens, room, MOST_REPLY_TOKENS)
        if not prompt_tokens or max_tokens < 1:
            raise ModelError(f"A prompt of {prompt_tokens:,} tokens does not fit a context of {self.context_tokens:,}.")
        return Generation(request, Search(request, max_tokens, self.spelling, self._end_id), max_tokens)

    def submit(self, job: Job | Chain) -> None:
        if isinstance(job, Chain):
            # Its later stages go first, while their prompt is still in the cache.
            job.start(self.submit, self.scheduler.waiting.appendleft)
        else:
            self._arrivals.append(job)
            self._has_arrivals.set()

    def finish(self, jobs: Iterable[Job | Chain]) -> None:
        for _ in self.steps(jobs):
            pass

    def steps(self, jobs: Iterable[Work]) -> Iterator[list[Work]]:
        """Yields after each step the jobs that it has finished. Jobs are drawn only as there is room for them."""
        supply, own = iter(jobs), list[Work]()
        try:
            while True:
                while len(own) < 2 * MOST_ROWS and (job := next(supply, None)):
                    own.append(job)
                    self.submit(job)
                if not own:
                    return
                self.step()
                finished = [job for job in own if job.is_done]
                for job in finished:
                    own.remove(job)
                    if job.error:
                        raise job.error
                yield finished
        finally:
            for job in own:
                job.is_cancelled = True

    def wait_for_work(self, seconds: float) -> bool:
        self._has_arrivals.clear()
        return bool(self.waiting or self.scheduler.seated) or self._has_arrivals.wait(seconds)

    def step(self) -> None:
        with self._stepping, torch.inference_mode():
            try:
                self._step()
            except BaseException as error:
                # The cache now lists tokens that were never computed.
                failure = ModelError(f"The engine was stopped in mid-step ({first_line(error)}).")
                for job in self.scheduler.forget():
                    self._end(job, failure)
                raise

    def abandon(self, error: BaseException) -> None:
        """Fail every job that is waiting."""
        for queue in (self.scheduler.waiting, self._arrivals):
            while queue:
                self._end(queue.popleft(), error)

    def _step(self) -> None:
        scheduler = self.scheduler
        while self._arrivals:
            scheduler.waiting.append(self._arrivals.popleft())
        for job in [job for job in (*scheduler.seated, *scheduler.waiting) if job.is_cancelled]:
            scheduler.remove(job)
            job.is_done = True
        if not (plan := scheduler.plan()):
            return
        outputs, first = self._outputs(self.runner([span for _, spans in plan for span in spans])), 0
        for job, spans in plan:
            if rows := sum(span.wanted for span in spans):
                self._hand_over(job, Outputs(*(each[first : first + rows] for each in outputs)))
                first += rows

    def _outputs(self, logits: Tensor) -> Outputs:
        logits = logits.float()
        log_probabilities = logits.log_softmax(-1)
        raw, scores = logits.cpu().numpy(), log_probabilities.cpu().numpy()
        log_totals = raw[:, self._end_id] - scores[:, self._end_id]
        scores[:, self._special] = -torch.inf
        # A model's word table may have more rows than its tokenizer has tokens.
        return Outputs(raw, scores[:, : self._spelled_tokens], log_totals)

    def _hand_over(self, job: Job, outputs: Outputs) -> None:
        failure = None
        try:
            if not job.take(outputs):
                job.on_progress()
                return
        except Exception as error:  # One job's fault must not end the others.
            failure = error
        self.scheduler.remove(job)
        self._end(job, failure)

    @staticmethod
    def _end(job: Job, error: BaseException | None) -> None:
        job.error, job.is_done = error, True
        job.on_progress()
