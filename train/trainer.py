"""The training loop: take a prepared run's steps, validate, save checkpoints and export the model."""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

import torch
from deepspeed import zero

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.model.io.folder import save_model
from pangu_dialogue.train.backend.best_step import step_to_export
from pangu_dialogue.train.backend.checkpoints import best_step_so_far, is_intact, saved_checkpoints
from pangu_dialogue.train.backend.engine import TrainingEngine, diverged, zero_stage
from pangu_dialogue.train.backend.engine_state import load_state, save_state
from pangu_dialogue.train.backend.lora import add_adapters
from pangu_dialogue.train.backend.memory import GIB, peak_memory_bytes
from pangu_dialogue.train.backend.optimizers import learning_rate_at
from pangu_dialogue.train.backend.probes import describe_device
from pangu_dialogue.train.backend.process_group import SLOW_PHASE_TIMEOUT, DistributedJob
from pangu_dialogue.train.collectives.controller import CollectivesController
from pangu_dialogue.train.data.batches import BatchLoader, StepBatch
from pangu_dialogue.train.data.packing import Position
from pangu_dialogue.train.objectives import build_objective
from pangu_dialogue.train.objectives.language_modelling import obstacle_to_packing
from pangu_dialogue.train.preparation import PreparedRun
from pangu_dialogue.train.run.journal import VALID_LOSS
from pangu_dialogue.train.run.log import RunLog
from pangu_dialogue.train.validation import Validation, describe
from pangu_dialogue.train.watchdogs.hang.deadlines import DEFAULT_DEADLINE_S, SAVE, STEP, VALIDATION
from pangu_dialogue.train.watchdogs.hang.heartbeat import Halt, Heartbeat
from pangu_dialogue.train.watchdogs.step_checks import NoStepChecks, StepChecks

# Collectives time out this much later than the hang watchdog, so that it can first find the rank that hangs.
_DIAGNOSIS_MARGIN_S = 15


class Trainer:
    def __init__(self, run: PreparedRun, job: DistributedJob, heartbeat: Heartbeat, resources: ExitStack) -> None:
        self._run, self._job, self._heartbeat, self._resources = run, job, heartbeat, resources
        self._config, self._folder = run.claimed.config, run.claimed.folder
        with job.leader_first():
            self._network = run.start.network(run.dtype).to(job.device)
        self._timeout_s = (self._config.watchdog.timeout_s or DEFAULT_DEADLINE_S) + _DIAGNOSIS_MARGIN_S
        self._packed = self._can_pack()
        row_tokens = run.start.chat_format.context_tokens
        self._loader = BatchLoader(self._config, row_tokens, job.rank.index, job.rank.count, packed=self._packed)
        self._epoch_steps = self._loader.steps_per_epoch(run.data.train)
        self._last_step = self._config.train.max_steps
        if self._config.train.max_epochs is not None:
            self._last_step = min(self._last_step, math.ceil(self._config.train.max_epochs * self._epoch_steps))
        self._validation = Validation(run.data, self._loader, run.start.chat_format, self._config.train.sample_replies)
        self._best = best_step_so_far(self._folder.checkpoints, int(job.sum(self._validation.local_checksum())[0]))

    def fit(self, on_start: Callable[[], None]) -> bool:
        """Train and export. Returns False if nothing was left to do.

        `on_start` is called once the settings have been accepted.
        """
        steps_done, claimed = self._steps_done(), self._run.claimed
        if self._best.should_stop(self._config.train.patience):
            self._last_step = steps_done
        if steps_done == self._last_step:
            claimed.check_settings_match_model(steps_done)
            if steps_done == claimed.finished_step and claimed.was_exported_with("export", "decoding"):
                return False
        with self._job.failing_together():
            if self._job.rank.is_leader:  # Checked now, so that the export cannot be refused after days of training.
                self._folder.check_model_is_replaceable(overwrite=claimed.overwrite)
        self._changes = claimed.changes(steps_done)
        start = self._set_up(steps_done)
        on_start()
        with self._job.deferring_signals():
            self._take_steps(steps_done, start)
            self._export()
        return True

    def _take_steps(self, steps_done: int, start: Position) -> None:
        steps = range(steps_done + 1, self._last_step + 1)
        batches = self._loader.training(self._run.data.train, start, steps_done)
        with ProgressBar(
            "Training", self._last_step, "steps", done=steps_done, visible=self._job.rank.is_leader
        ) as bar:
            for step in steps:
                with self._collectives.routing():
                    batch, metrics = self._take_step(step, batches)
                self._log.metrics(step, metrics | self._collectives.after_step(step) | self._validate_if_due(step))
                stop_signal = self._job.agreed_signal()
                is_due = step % self._config.checkpoint.every_steps == 0 or step in (self._last_step, self._best.step)
                if stop_signal or is_due:
                    self._save(step, batch)
                if stop_signal:
                    self._stop(step, stop_signal)
                bar.advance(status="loss {loss:.3f}, {tokens_per_s:,.0f} tokens/s, MFU {mfu:.0%}".format_map(metrics))
                if step == self._last_step:
                    break

    def _can_pack(self) -> bool:
        obstacle = obstacle_to_packing(self._network)
        if not self._job.sum(bool(obstacle))[0]:
            return True
        self._job.say(f"Warning: this model takes one example a row, which is slower, because {obstacle}.")
        return False

    def _steps_done(self) -> int:
        step = max(saved_checkpoints(self._folder.checkpoints), default=0)
        if step > self._last_step:
            raise ConfigError(
                f"{self._folder.path}: this run is at step {step}, past the last step of {self._last_step}. "
                "Raise train.max_steps or train.max_epochs, or choose another output_dir."
            )
        return step

    def _set_up(self, steps_done: int) -> Position:
        """Restore the engine and start the logs and watchdogs. Returns the position in the data to continue from."""
        run, job, train = self._run, self._job, self._config.train
        self._announce(steps_done)
        devices = job.share(describe_device(job.device, run.dtype) | {"node": job.rank.node})
        self._peak_flops_per_s = sum(device["flops_per_s"] for device in devices)
        torch.manual_seed(self._config.seed)
        self._merge_adapters = add_adapters(self._network, self._config.lora)
        objective = build_objective(self._network, packed=self._packed)
        self._engine = self._resources.enter_context(
            closing(TrainingEngine(objective, train, self._loader.shape.micro_batches, job))
        )
        position, losses = Position(), {}
        if steps_done:
            position = load_state(self._engine, saved_checkpoints(self._folder.checkpoints)[steps_done])
        elif self._config.init_from:
            losses = self._validation.losses(self._engine)
            self._best = self._best.after(0, losses.get(VALID_LOSS))
            job.say(*describe(0, losses, []))
        self._log = self._resources.enter_context(closing(RunLog(self._folder.path, job.rank, steps_done)))
        if job.rank.is_leader:
            self._folder.record_settings(self._config, self._changes, run.precision)
        details = {"ranks": job.rank.count, "estimated_memory_bytes": round(run.memory.estimate().device), **losses}
        place = {"first_host": os.environ["MASTER_ADDR"], "devices": devices}
        for key, (old, new) in run.claimed.changed_settings.items():
            job.say(f"{key} was {old}, and is {new} from step {steps_done + 1:,}.")
            self._log.event("change", steps_done + 1, key=key, old=old, new=new)
        self._log.event("resume" if steps_done else "start", steps_done, 0, **details, **place)
        self._step_checks = NoStepChecks()
        if self._config.watchdog.enabled:
            self._step_checks = StepChecks(
                self._engine, self._config.watchdog, devices, self._log, self._heartbeat, self._slow_phase, steps_done
            )
        stage = zero_stage(train, run.dtype)
        self._collectives = CollectivesController(
            self._config.collectives, job, stage, self._log, self._slow_phase, self._resources
        )
        job.sum(0)
        self._engine.set_timeout(self._timeout_s)
        return position

    def _announce(self, steps_done: int) -> None:
        memory, shape = self._run.memory, self._loader.shape
        epochs = min(self._last_step / self._epoch_steps, self._config.train.max_epochs or math.inf)
        adapters = f" ({memory.model.trained:,} of them LoRA's)" if self._config.lora.rank else ""
        if self._config.init_from:
            self._job.say(f"Starting from {self._config.init_from}, whose own shape replaces the recipe's.")
        self._job.say(
            f"{memory.model.parameters:,} parameters{adapters}, {round(self._run.data.new.tokens):,} tokens, "
            f"{self._last_step:,} steps of {shape.rows_per_step * shape.row_tokens:,} tokens "
            f"({epochs:.1f} epochs).",
            f"Computing in {self._run.precision}, {self._run.precision_reason}.",
            f"{memory.ranks} × {memory.device_type}, each with "
            f"{shape.micro_batches} × {shape.rows_at_once * shape.row_tokens:,} tokens a step "
            f"and about {memory.estimate().device / GIB:.1f} GiB of memory.",
        )
        if cut := sum(corpus.cut_dialogues for corpus in self._run.data.new.corpora):
            self._job.say(
                f"{cut:,} dialogues are longer than the context of {shape.row_tokens:,} tokens, and are cut into "
                "windows. A reply loses the history that does not fit, and a very long reply loses its end."
            )
        if shape.row_tokens < self._config.model.context_tokens:
            self._job.say(f"The model has {shape.row_tokens:,} positions, so its rows are no longer than that.")
        if self._last_step < self._config.train.warmup_steps:
            self._job.say("Warning: the run ends within its warm-up. Lower train.warmup_steps or train.batch_tokens.")
        if steps_done:
            self._job.say(f"Resuming after step {steps_done:,}.")

    def _take_step(self, step: int, batches: Iterator[StepBatch]) -> tuple[StepBatch, dict[str, float]]:
        self._heartbeat.enter(STEP, step)
        started, learning_rate = time.perf_counter(), learning_rate_at(step, self._last_step, self._config.train)
        with self._step_checks.loading():
            batch = next(batches)
        torch.manual_seed(batch.seed_of(self._job.rank.index))
        result = self._engine.forward_backward(batch.micro_batches, lambda: self._step_checks.report(batch))
        self._step_checks.before_update(step, batch, result)
        _stop_unless_finite(result.loss, step)
        self._engine.optimizer_step(learning_rate)
        readings = self._step_checks.after_update(step, result)
        seconds = time.perf_counter() - started
        return batch, {
            "loss": result.loss,
            "learning_rate": learning_rate,
            "tokens": result.tokens,
            "tokens_per_s": round(result.tokens / seconds, 1),
            "flops_per_s": round(result.flops / seconds),
            "mfu": round(result.flops / seconds / self._peak_flops_per_s, 4),
            **readings,
        }

    def _validate_if_due(self, step: int) -> dict[str, float]:
        if step % self._config.train.valid_every_steps and step != self._last_step:
            return {}
        with self._slow_phase(VALIDATION, step):
            losses, samples = self._validation.losses(self._engine), self._validation.samples(self._engine)
        self._job.say(*describe(step, losses, samples))
        self._log.samples(step, samples)
        self._best, patience = self._best.after(step, losses.get(VALID_LOSS)), self._config.train.patience
        if self._best.should_stop(patience) and step < self._last_step:
            self._last_step = step
            self._job.say(f"Stopping early: {patience} validations in a row have not lowered the loss.")
        return losses

    def _save(self, step: int, batch: StepBatch) -> None:
        self._step_checks.before_save(step)
        with self._slow_phase(SAVE, step):
            # The step's loss was computed before the update, so check the updated weights with a new forward pass.
            _stop_unless_finite(self._engine.mean_loss(batch.micro_batches[:1]), step)
            keep = self._config.checkpoint.keep
            save_state(self._engine, batch.next_position, self._folder.checkpoints, step, keep, self._best)

    @contextmanager
    def _slow_phase(self, phase: str, step: int) -> Iterator[None]:
        """Ranks may wait long for each other here, as when rank 0 writes. The hang watchdog stays on."""
        self._heartbeat.enter(phase, step)
        self._engine.set_timeout(SLOW_PHASE_TIMEOUT.total_seconds())
        yield
        self._engine.set_timeout(self._timeout_s)

    def _stop(self, step: int, signal_number: int) -> None:
        self._log.event("stop", step, signal=signal_number)
        self._job.say(f"Stopped and saved after step {step:,}. Run the same command again to resume.")
        self._job.sum(0)
        raise Halt(128 + signal_number)

    def _export(self) -> None:
        run, job, best = self._run, self._job, self._best
        with self._slow_phase("export", self._last_step):
            is_earlier = job.rank.is_leader and best.step not in (None, 0, self._last_step)
            has_best = not job.sum(is_earlier and not is_intact(self._folder.checkpoints, best.step or 0))[0]
            step, reason = step_to_export(best, self._last_step, self._config.train.export, is_intact=has_best)
            if 0 < step < self._last_step:
                load_state(self._engine, saved_checkpoints(self._folder.checkpoints)[step])
            with (
                zero.GatheredParameters(list(self._network.parameters())),
                job.failing_together(),
                self._engine.objective.plain_network() as trained,
            ):
                if job.rank.is_leader:
                    self._merge_adapters()
                    network = trained if step else run.start.network(run.dtype)
                    self._folder.set_aside_unchecked_model()
                    lineage = run.claimed.lineage(self._last_step, step, self._changes)
                    overwrite = run.claimed.overwrite
                    save_model(network, run.start.chat_format, lineage, self._folder.model, overwrite=overwrite)
                    peak = peak_memory_bytes(job.device)
                    self._log.event("finish", self._last_step, exported_step=step, peak_memory_bytes=peak)
        job.say(f"Exported step {step:,}, {reason}.", f"The model is in {self._folder.model}")


def _stop_unless_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise diverged(step, f"a loss of {loss}")
