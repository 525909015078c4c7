"""The watchdog of silent corruption. It looks at each step before the update, while the step can still be replayed."""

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
from pangu_dialogue.train.watchdogs.corruption.verdict import Habits, Reading, judge_replay, odd_ones_out
from pangu_dialogue.train.watchdogs.hang.deadlines import CHECK
from pangu_dialogue.train.watchdogs.hang.heartbeat import Halt, Heartbeat

_SAMPLED_MATRICES, _SAMPLED_WEIGHTS = 8, 4096
_SUSPECT_OVERFLOWS, _RECENT_UPDATES, _UPDATE_SPIKE = 8, 10, 10
_REPLAY_FINDINGS = {
    "passing": "It gave other numbers when it computed the same again, so this was a passing fault of its hardware",
    "device": "It gave the same again, but other ranks did not, so its hardware is at fault",
}


@torch.no_grad()
def checksum(parameters: Iterable[nn.Parameter]) -> int:
    """Of the bits that this rank holds. Any one flipped bit changes it."""
    weights = map(internals.local_weights, parameters)
    words = (each.view(torch.int32 if each.element_size() == 4 else torch.int16) for each in weights)
    sums = [each.sum(dtype=each.dtype).long() for each in words]
    return int(torch.stack(sums).sum()) if sums else 0


class IntegrityWatch:
    """Every rank must call each method."""

    def __init__(
        self, engine: TrainingEngine, config: WatchdogConfig, kinds: Sequence[str], log: RunLog, heartbeat: Heartbeat
    ) -> None:
        self._engine, self._job, self._config, self._log, self._heartbeat = engine, engine.job, config, log, heartbeat
        self._kinds, self._habits, network = kinds, Habits(), engine.objective.network
        self._trained = [each for each in network.parameters() if each.requires_grad]
        self._frozen = [each for each in network.parameters() if not each.requires_grad]
        matrices = [each for each in self._trained if internals.local_weights(each).numel()]
        self._sampled = matrices[:: max(1, len(matrices) // _SAMPLED_MATRICES)]
        self._dtype, self._tolerance = network.dtype, 1e-3 if network.dtype == torch.float32 else 5e-2
        self._norms: list[Tensor] = []
        self._overflows: list[list[int]] = []
        self._ratios: deque[float] = deque(maxlen=_RECENT_UPDATES)
        for parameter in self._trained:
            parameter.register_hook(self._note_gradient)
        self._checksum, self._first_results = checksum(self._trained), self._fixed_results()
        self._before, self.gradient_norm = self._sample(), 0.0
        self.check_devices(0)

    def _note_gradient(self, gradient: Tensor) -> None:
        # Only fp16 can overflow here. For bf16, asking for fp32 would cost a CPU a copy of the gradient.
        dtype = torch.float32 if gradient.dtype == torch.float16 else None
        self._norms.append(torch.linalg.vector_norm(gradient, dtype=dtype))

    def _take_norm(self) -> float:
        norms, self._norms = torch.stack(self._norms), []
        return float(torch.linalg.vector_norm(norms.float()).item()) / self._engine.loss_scale

    def _sample(self) -> Tensor:
        weights = (internals.local_weights(each).detach().flatten()[:_SAMPLED_WEIGHTS] for each in self._sampled)
        return torch.cat(list(weights)).float()

    def _fixed_results(self) -> tuple[int, int]:
        return canary(self._job.device, self._dtype), checksum(self._frozen)

    def report(self, batch: StepBatch) -> tuple[float, ...]:
        tokens = sum(each.supervised_tokens for each in batch.micro_batches)
        return max(tokens, 1), self._take_norm(), self._checksum, checksum(self._trained)

    def before_update(self, step: int, batch: StepBatch, result: StepResult) -> None:
        nats, tokens, norms, after_update, now = result.by_rank.T
        self._check_weights(step, after_update.tolist(), now.tolist())
        readings = list(map(Reading, (nats / tokens).tolist(), norms.tolist()))
        own = readings[self._job.rank.index]
        self.gradient_norm = own.gradient_norm
        # fp16 finds its loss scale by overflowing, and DeepSpeed skips such a step.
        overflowed = all(math.isfinite(each.loss) for each in readings) and not all(each.is_finite for each in readings)
        if overflowed and self._dtype == torch.float16:
            alone = [rank for rank, each in enumerate(readings) if not each.is_finite]
            self._overflows = [*self._overflows, alone] if self._overflows[-1:] == [alone] else [alone]
            if len(self._overflows) == _SUSPECT_OVERFLOWS and len(alone) < len(readings):
                self._investigate(step, batch, readings, alone[0], "one overflow after another")
            return
        self._overflows = []
        if suspicion := self._habits.suspect(readings):
            self._investigate(step, batch, readings, *suspicion)
            if not readings[suspicion[0]].is_finite:
                raise diverged(step, suspicion[1])
        elif self._config.recompute_every_steps and step % self._config.recompute_every_steps == 0:
            self._heartbeat.enter(CHECK, step)
            again = self._replay(batch, self._job.rank.index)
            for rank in self._job.gather(not own.agrees_with(again, self._tolerance)).nonzero()[0].tolist():
                self._convict(step, rank, "passing", f"Rank {rank} computed step {step:,} twice, with two results.")

    def after_update(self, step: int) -> dict[str, float]:
        self._checksum, before, self._before = checksum(self._trained), self._before, self._sample()
        if step % self._config.check_every_steps == 0:
            self.check_devices(step)
        ratio = ((self._before - before).norm() / before.norm().clamp(min=1e-12)).item()
        if len(self._ratios) == _RECENT_UPDATES and ratio > _UPDATE_SPIKE * max(self._ratios) > 0:
            message = f"Step {step:,} changed the weights {ratio / max(self._ratios):.0f} times as much as recent ones."
            self._log.event("spike", step, rank=None, cause="update", message=message)
            self._job.say(f"Warning: {message}")
        self._ratios.append(ratio)
        return {"update_ratio": ratio}

    def check_devices(self, step: int) -> None:
        """Also before each save, so that a checkpoint holds only updates that sound devices have made."""
        if step:
            self._heartbeat.enter(CHECK, step)
        results = self._fixed_results()
        changed = [now != first for now, first in zip(results, self._first_results, strict=True)]
        reports = self._job.gather(self._checksum, checksum(self._trained), results[0], *changed)
        self._check_weights(step, reports[:, 0].tolist(), reports[:, 1].tolist())
        for rank in reports[:, 3].nonzero()[0].tolist():
            self._convict(step, rank, "canary", f"Rank {rank} no longer gets its own result for a fixed computation.")
        for rank in reports[:, 4].nonzero()[0].tolist():
            self._convict(step, rank, "weights", f"Frozen weights of rank {rank} have changed in its memory.")
        # An even split may be two makes of CPU that share a name. Each is still held to its own first result.
        for odd in odd_ones_out(reports[:, 2].tolist(), self._kinds):
            if odd is not None:
                self._convict(step, odd, "canary", f"Rank {odd} disagrees with like devices on a fixed computation.")

    def _check_weights(self, step: int, after_update: Sequence[float], now: Sequence[float]) -> None:
        for rank, (earlier, later) in enumerate(zip(after_update, now, strict=True)):
            if earlier != later:
                self._convict(step, rank, "weights", f"Weights of rank {rank} have changed between two updates.")
        if not self._engine.splits_weights:
            for odd in odd_ones_out(now, self._kinds):
                who = (
                    "The ranks' weights differ" if odd is None else f"The weights of rank {odd} differ from the others'"
                )
                self._convict(step, odd, "replicas", f"{who}, although they are copies.")

    def _replay(self, batch: StepBatch, rank: int) -> Reading:
        micro_batches = batch.of_rank(rank)
        torch.manual_seed(batch.seed_of(rank))
        nats = self._engine.replay(micro_batches)
        return Reading(nats / max(1, sum(each.supervised_tokens for each in micro_batches)), self._take_norm())

    def _investigate(self, step: int, batch: StepBatch, readings: Sequence[Reading], rank: int, symptom: str) -> None:
        self._heartbeat.enter(CHECK, step)
        replays = [Reading(*each) for each in self._job.gather(*self._replay(batch, rank)).tolist()]
        cause, seen = (
            judge_replay(readings[rank], replays, rank, self._tolerance),
            f"At step {step:,}, rank {rank} had {symptom}",
        )
        if cause != "data":
            self._convict(step, rank, cause, f"{seen}. {_REPLAY_FINDINGS[cause]}.")
        message = f"{seen}. A replay gave the same, so the data or the learning rate did that."
        self._log.event("spike", step, rank=rank, cause=cause, message=message)
        self._job.say(f"Warning: {message}")

    def _convict(self, step: int, rank: int | None, cause: str, message: str) -> NoReturn:
        self._log.event("corruption", step, rank=rank, cause=cause, message=message)
        self._job.say(f"{message} Nothing since the last checkpoint is kept.")
        self._job.sum(0)
        raise Halt(FAULT_STATUS)
