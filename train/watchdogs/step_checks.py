"""The straggler and corruption watchdogs, behind the calls that the training loop makes at each step."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from pangu_dialogue.train.backend.engine import StepResult, TrainingEngine
from pangu_dialogue.train.config import WatchdogConfig
from pangu_dialogue.train.data.batches import StepBatch
from pangu_dialogue.train.run.log import RunLog
from pangu_dialogue.train.watchdogs.corruption.watch import CorruptionWatchdog
from pangu_dialogue.train.watchdogs.hang.heartbeat import Heartbeat
from pangu_dialogue.train.watchdogs.straggler.watch import SlowPhase, StragglerWatchdog


class NoStepChecks:
    """Used when `watchdog.enabled` is false. The methods are in the order in which a step calls them."""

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
        self._stragglers = StragglerWatchdog(engine.job, log, [str(device["node"]) for device in devices], slow_phase)
        self._stragglers.check_links(steps_done)
        self._corruption = CorruptionWatchdog(engine, config, [device["kind"] for device in devices], log, heartbeat)

    def loading(self) -> AbstractContextManager[None]:
        return self._stopwatch.loading()

    def report(self, batch: StepBatch) -> Sequence[float]:
        return self._corruption.report(batch)

    def before_update(self, step: int, batch: StepBatch, result: StepResult) -> None:
        self._corruption.before_update(step, batch, result)

    def after_update(self, step: int, result: StepResult) -> dict[str, float]:
        self._stragglers.after_step(step, self._stopwatch.stop(), result.local_flops, self._corruption.gradient_norm)
        return self._corruption.after_update(step)

    def before_save(self, step: int) -> None:
        self._stragglers.share_timings()
        self._corruption.check_devices(step)
