"""The watchdogs that work from inside the training loop, behind the few calls that the loop makes."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pangu_dialogue.train.backend.engine import StepResult, TrainingEngine
from pangu_dialogue.train.config import WatchdogConfig
from pangu_dialogue.train.data.batches import StepBatch
from pangu_dialogue.train.run.log import RunLog
from pangu_dialogue.train.watchdogs.corruption.watch import IntegrityWatch
from pangu_dialogue.train.watchdogs.hang.heartbeat import Heartbeat
from pangu_dialogue.train.watchdogs.straggler.watch import PaceWatch, SlowPhase


class NoStepChecks:
    def loading(self) -> AbstractContextManager[None]:
        return nullcontext()

    def report(self, batch: StepBatch) -> Sequence[float]:
        return ()

    def before_update(self, step: int, batch: StepBatch, result: StepResult) -> None:
        pass

    def after_update(self, step: int, result: StepResult) -> dict[str, float]:
        return {}

    def before_save(self, step: int) -> None:
        pass


class StepChecks(NoStepChecks):
    def __init__(
        self,
        engine: TrainingEngine,
        config: WatchdogConfig,
        devices: Sequence[dict[str, Any]],
        log: RunLog,
        heartbeat: Heartbeat,
        slow_phase: SlowPhase,
        steps_done: int,
    ) -> None:
        self._stopwatch = engine.job.stopwatch
        self._pace = PaceWatch(engine.job, log, [str(device["node"]) for device in devices], slow_phase)
        self._pace.check_links(steps_done)
        self._integrity = IntegrityWatch(engine, config, [device["kind"] for device in devices], log, heartbeat)

    def loading(self) -> AbstractContextManager[None]:
        return self._stopwatch.loading()

    def report(self, batch: StepBatch) -> Sequence[float]:
        return self._integrity.report(batch)

    def before_update(self, step: int, batch: StepBatch, result: StepResult) -> None:
        self._integrity.before_update(step, batch, result)

    def after_update(self, step: int, result: StepResult) -> dict[str, float]:
        self._pace.after_step(step, self._stopwatch.stop(), result.local_flops, self._integrity.gradient_norm)
        return self._integrity.after_update(step)

    def before_save(self, step: int) -> None:
        self._pace.share_timings()
        self._integrity.check_devices(step)
