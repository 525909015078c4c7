"""The corruption watchdog. It checks each step before the optimizer's update, while the step can still be replayed."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn

from pangu_dialogue.train.backend import internals
from pangu_dialogue.train.backend.engine import StepResult, TrainingEngine, diverged
from pangu_dialogue.train.backend.probes import canary
from pangu_dialogue.train.config import WatchdogConfig
from pangu_dialogue.train.data.batches import StepBatch
from pangu_dialogue.train.launcher.coordination import FAULT_STATUS
from pangu_dialogue.train.run.log import RunLog
from pangu_dialogue.train.watchdogs.corruption.verdict import Reading, SpikeDetector, find_outliers, judge_replay
from pangu_dialogue.train.watchdogs.hang.deadlines import CHECK
from pangu_dialogue.train.watchdogs.hang.heartbeat import Halt, Heartbeat

_SAMPLED_MATRICES, _SAMPLED_WEIGHTS = 8, 4096
_MAX_OVERFLOWS_IN_A_ROW, _RECENT_UPDATES, _UPDATE_SPIKE = 8, 10, 10
_REPLAY_FINDINGS = {
    "passing": "It gave other numbers when it computed the same again, so this was a passing fault of its hardware",
    "device": "It gave the same again, but other ranks did not, so its hardware is at fault",
}


@torch.no_grad()
def checksum(parameters: Iterable[nn.Parameter]) -> int:
    """A checksum of the weights that this rank holds. Any single flipped bit changes it."""
    weights = map(internals.local_weights, parameters)
    as_integers = (tensor.view(torch.int32 if tensor.element_size() == 4 else torch.int16) for tensor in weights)
    sums = [tensor.sum(dtype=tensor.dtype).long() for tensor in as_integers]
    return int(torch.stack(sums).sum()) if sums else 0


class CorruptionWatchdog:
    """Every rank must call each method. `kinds` has each rank's kind of device; only equal kinds are compared."""

    def __init__(
        self, engine: TrainingEngine, config: WatchdogConfig, kinds: Sequence[str], log: RunLog, heartbeat: Heartbeat
    ) -> None:
        self._engine, self._job, self._config, self._log, self._heartbeat = engine, engine.job, config, log, heartbeat
        self._kinds, self._spike_detector, network = kinds, SpikeDetector(), engine.objective.network
        self._trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._frozen = [parameter for parameter in network.parameters() if not parameter.requires_grad]
        matrices = [parameter for parameter in self._trained if internals.local_weights(parameter).numel()]
        self._sampled = matrices[:: max(1, len(matrices) // _SAMPLED_MATRICES)]
        self._dtype, self._tolerance = network.dtype, 1e-3 if network.dtype == torch.float32 else 5e-2
        self._norms: list[Tensor] = []
        self._overflows: list[list[int]] = []
        self._update_ratios: deque[float] = deque(maxlen=_RECENT_UPDATES)
        for parameter in self._trained:
            parameter.register_hook(self._record_gradient_norm)
        self._checksum, self._first_results = checksum(self._trained), self._fixed_results()
        self._weight_sample, self.gradient_norm = self._sample_weights(), 0.0
        self.check_devices(0)

    def _record_gradient_norm(self, gradient: Tensor) -> None:
        # Only an fp16 norm can overflow. Asking for fp32 with bf16 too would make a CPU copy the gradient.
        dtype = torch.float32 if gradient.dtype == torch.float16 else None
        self._norms.append(torch.linalg.vector_norm(gradient, dtype=dtype))

    def _take_norm(self) -> float:
        norms, self._norms = torch.stack(self._norms), []
        return float(torch.linalg.vector_norm(norms.float()).item()) / self._engine.loss_scale

    def _sample_weights(self) -> Tensor:
        weights = (internals.local_weights(matrix).detach().flatten()[:_SAMPLED_WEIGHTS] for matrix in self._sampled)
        return torch.cat(list(weights)).float()

    def _fixed_results(self) -> tuple[int, int]:
        """Two values that must never change during a run."""
        return canary(self._job.device, self._dtype), checksum(self._frozen)

    def report(self, batch: StepBatch) -> tuple[float, ...]:
        """This rank's values for `before_update`. They are gathered together with the loss."""
        tokens = sum(micro_batch.supervised_tokens for micro_batch in batch.micro_batches)
        return max(tokens, 1), self._take_norm(), self._checksum, checksum(self._trained)

    def before_update(self, step: int, batch: StepBatch, result: StepResult) -> None:
        nats, tokens, norms, after_update, now = result.by_rank.T
        self._check_weights(step, after_update.tolist(), now.tolist())
        readings = list(map(Reading, (nats / tokens).tolist(), norms.tolist()))
        local = readings[self._job.rank.index]
        self.gradient_norm = local.gradient_norm
        # In fp16, gradient overflow is normal: DeepSpeed skips the step and lowers the loss scale. It is suspect only
        # if it keeps happening on the same ranks and not on the others.
        non_finite = [rank for rank, reading in enumerate(readings) if not reading.is_finite]
        if non_finite and self._dtype == torch.float16 and all(math.isfinite(reading.loss) for reading in readings):
            self._overflows = [*self._overflows, non_finite] if self._overflows[-1:] == [non_finite] else [non_finite]
            if len(self._overflows) == _MAX_OVERFLOWS_IN_A_ROW and len(non_finite) < len(readings):
                self._investigate(step, batch, readings, non_finite[0], "one overflow after another")
            return
        self._overflows = []
        if spike := self._spike_detector.check(readings):
            self._investigate(step, batch, readings, *spike)
            if not readings[spike[0]].is_finite:
                raise diverged(step, spike[1])
        elif self._config.recompute_every_steps and step % self._config.recompute_every_steps == 0:
            self._heartbeat.enter(CHECK, step)
            replayed = self._replay(batch, self._job.rank.index)
            for rank in self._job.gather(not local.agrees_with(replayed, self._tolerance)).nonzero()[0].tolist():
                self._abort(step, rank, "passing", f"Rank {rank} computed step {step:,} twice, with two results.")

    def after_update(self, step: int) -> dict[str, float]:
        self._checksum = checksum(self._trained)
        before, self._weight_sample = self._weight_sample, self._sample_weights()
        if step % self._config.check_every_steps == 0:
            self.check_devices(step)
        ratio = ((self._weight_sample - before).norm() / before.norm().clamp(min=1e-12)).item()
        if len(self._update_ratios) == _RECENT_UPDATES and ratio > _UPDATE_SPIKE * max(self._update_ratios) > 0:
            factor = ratio / max(self._update_ratios)
            message = f"Step {step:,} changed the weights {factor:.0f} times as much as recent ones."
            self._log.event("spike", step, rank=None, cause="update", message=message)
            self._job.say(f"Warning: {message}")
        self._update_ratios.append(ratio)
        return {"update_ratio": ratio}

    def check_devices(self, step: int) -> None:
        """Runs every few steps and before each save, so that no checkpoint holds an update from a faulty device."""
        if step:
            self._heartbeat.enter(CHECK, step)
        results = self._fixed_results()
        changed = [now != first for now, first in zip(results, self._first_results, strict=True)]
        reports = self._job.gather(self._checksum, checksum(self._trained), results[0], *changed)
        self._check_weights(step, reports[:, 0].tolist(), reports[:, 1].tolist())
        for rank in reports[:, 3].nonzero()[0].tolist():
            self._abort(step, rank, "canary", f"Rank {rank} no longer gets its own result for a fixed computation.")
        for rank in reports[:, 4].nonzero()[0].tolist():
            self._abort(step, rank, "weights", f"Frozen weights of rank {rank} have changed in its memory.")
        # A tie is no fault: two CPU models may share a name. Each was still compared with its own first result above.
        for outlier in find_outliers(reports[:, 2].tolist(), self._kinds):
            if outlier is not None:
                self._abort(
                    step, outlier, "canary", f"Rank {outlier} disagrees with like devices on a fixed computation."
                )

    def _check_weights(self, step: int, after_update: Sequence[float], now: Sequence[float]) -> None:
        for rank, (earlier, later) in enumerate(zip(after_update, now, strict=True)):
            if earlier != later:
                self._abort(step, rank, "weights", f"Weights of rank {rank} have changed between two updates.")
        if not self._engine.splits_weights:
            for outlier in find_outliers(now, self._kinds):
                who = (
                    "The ranks' weights differ"
                    if outlier is None
                    else f"The weights of rank {outlier} differ from the others'"
                )
                self._abort(step, outlier, "replicas", f"{who}, although they are copies.")

    def _replay(self, batch: StepBatch, rank: int) -> Reading:
        micro_batches = batch.of_rank(rank)
        torch.manual_seed(batch.seed_of(rank))
        nats = self._engine.replay(micro_batches)
        tokens = sum(micro_batch.supervised_tokens for micro_batch in micro_batches)
        return Reading(nats / max(1, tokens), self._take_norm())

    def _investigate(self, step: int, batch: StepBatch, readings: Sequence[Reading], rank: int, symptom: str) -> None:
        self._heartbeat.enter(CHECK, step)
        replays = [Reading(*row) for row in self._job.gather(*self._replay(batch, rank)).tolist()]
        cause = judge_replay(readings[rank], replays, rank, self._tolerance)
        seen = f"At step {step:,}, rank {rank} had {symptom}"
        if cause != "data":
            self._abort(step, rank, cause, f"{seen}. {_REPLAY_FINDINGS[cause]}.")
        message = f"{seen}. A replay gave the same, so the data or the learning rate did that."
        self._log.event("spike", step, rank=rank, cause=cause, message=message)
        self._job.say(f"Warning: {message}")

    def _abort(self, step: int, rank: int | None, cause: str, message: str) -> NoReturn:
        """All ranks get here together, and exit without saving."""
        self._log.event("corruption", step, rank=rank, cause=cause, message=message)
        self._job.say(f"{message} Nothing since the last checkpoint is kept.")
        self._job.sum(0)
        raise Halt(FAULT_STATUS)
