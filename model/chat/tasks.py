"""Work in stages, each of which is some jobs that depend on how the earlier ones came out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from pangu_dialogue.model.engine.jobs import Job

Submit = Callable[[Job], None]


class Chain(ABC):
    """To those who wait for it, it is like one job. `on_progress` follows the first job of its first stage."""

    def __init__(self) -> None:
        self.on_progress: Callable[[], None] = lambda: None
        self.error: BaseException | None = None
        self.is_done = self._is_cancelled = False
        self._jobs: Sequence[Job] = ()

    @abstractmethod
    def stages(self) -> Iterator[Sequence[Job]]:
        """It is resumed, on the engine's thread, once all of a stage's jobs are done."""

    @property
    def is_cancelled(self) -> bool:
        return self._is_cancelled

    @is_cancelled.setter
    def is_cancelled(self, _: bool) -> None:
        self._is_cancelled = True
        for job in self._jobs:
            job.is_cancelled = True

    def start(self, submit: Submit, follow_up: Submit) -> None:
        self._stages, self._follow_up = filter(None, self.stages()), follow_up
        self._advance(submit, reports=True)

    def _advance(self, submit: Submit, *, reports: bool) -> None:
        try:
            self._jobs = jobs = next(self._stages, ())
        except Exception as error:  # One reply's fault must not end the others.
            self._end(error)
            return
        if not jobs:
            self._end(None)
        for job in jobs:
            job.on_progress = partial(self._note, job, reports and job is jobs[0])
            job.share_of_reply, job.is_cancelled = 1 / len(jobs), job.is_cancelled or self._is_cancelled
        for job in jobs:
            submit(job)

    def _note(self, job: Job, reports: bool) -> None:
        if self.is_done:
            return
        if job.error:
            self.is_cancelled = True
            self._end(job.error)
        elif all(each.is_done for each in self._jobs) and not self._is_cancelled:
            self._advance(self._follow_up, reports=False)
        elif reports:
            self.on_progress()

    def _end(self, error: BaseException | None) -> None:
        self.error, self.is_done = error, True
        self.on_progress()
