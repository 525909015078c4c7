"""Set a run up, take its steps, and leave a model folder."""

import math
import sys
import time
from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from deepspeed import zero
from torch import distributed

from pangu_dialogue.console import ProgressBar, notice
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.folders import exclusive
from pangu_dialogue.model.folder import locate_model, read_lineage, save_model
from pangu_dialogue.model.loss import PackedRows
from pangu_dialogue.train.checkpoints import saved_checkpoints, set_aside_damaged
from pangu_dialogue.train.engine import build_engine, join_job, leader_first, learning_rate_at, mean_loss, optimize
from pangu_dialogue.train.engine_state import load_state, save_state
from pangu_dialogue.train.ranks import Rank
from pangu_dialogue.train.run_config import RunConfig
from pangu_dialogue.train.run_data import DataPlan, RunData
from pangu_dialogue.train.run_folder import RunFolder, identity_of
from pangu_dialogue.train.run_log import RunLog
from pangu_dialogue.train.starting_point import given_tokenizer, own_tokenizer, starting_point
from pangu_dialogue.train.stopping import StopRequest


class Trainer:
    def __init__(self, config: RunConfig) -> None:
        self._config, self._rank, self._folder = config, Rank.from_environment(), RunFolder(config.output_dir)
        self._resources = ExitStack()
        join_job(self._rank)
        with leader_first(self._rank):
            self._plan, tokenizer = DataPlan.of(config.data), given_tokenizer(config)
            if self._rank.is_leader:
                self._resources.enter_context(exclusive(self._folder.path))
                self._folder.claim(identity_of(config, self._plan, tokenizer))
                set_aside_damaged(self._folder.checkpoints)
            self._say(*self._plan.describe())
            if tokenizer is None:
                tokenizer = own_tokenizer(config, self._plan, self._folder.tokenizer)
            self._network, self._chat_format = starting_point(config, tokenizer)
            self._data = RunData(self._plan, self._chat_format, config, self._rank)
        self._last_step = config.train.max_steps
        if config.train.max_epochs is not None:
            self._last_step = min(self._last_step, math.ceil(config.train.max_epochs * self._data.steps_per_epoch))
        self._parameters = self._network.num_parameters()  # ZeRO-3 is about to split them.
        self._engine = build_engine(self._network, config, self._data.micro_batches_per_step)
        self._valid_batches = self._data.validation_batches()

    def fit(self) -> None:
        steps_done = self._resume()
        if steps_done == self._last_step == self._exported_step():
            self._say(f"This run has already finished, in {self._folder.model}. Raise train.max_steps to go on.")
            return
        log = self._resources.enter_context(closing(RunLog(self._folder.path, self._rank, steps_done)))
        self._announce(steps_done, log)
        steps, stop = range(steps_done + 1, self._last_step + 1), StopRequest()
        with ProgressBar(
            "Training", self._last_step, "steps", done=steps_done, visible=self._rank.is_leader
        ) as progress:
            for step, micro_batches in zip(steps, self._data.training_batches(steps_done), strict=False):
                with log.recording_crashes(step):
                    metrics = self._take_step(step, micro_batches) | self._validate_if_due(step)
                    log.metrics(step, metrics)
                    stop_signal = stop.agreed_signal(self._engine.device)
                    if stop_signal or step % self._config.checkpoint.every_steps == 0 or step == self._last_step:
                        self._save(step, micro_batches)
                if stop_signal:
                    self._stop(step, stop_signal, log)
                progress.advance(status=f"loss {metrics['loss']:.3f}")
        self._finish(log)

    def close(self) -> None:
        self._resources.close()
        distributed.destroy_process_group()

    def _say(self, *lines: str) -> None:
        if self._rank.is_leader:
            notice("\n".join(lines))

    def _resume(self) -> int:
        saved = saved_checkpoints(self._folder.checkpoints)
        step = max(saved, default=0)
        if step > self._last_step:
            raise ConfigError(
                f"{self._folder.path}: this run is at step {step}, past the last step of {self._last_step}. "
                "Raise train.max_steps, or choose another output_dir."
            )
        if step:
            load_state(self._engine, saved[step], step, any_batch=next(self._data.training_batches(0)))
        return step

    def _exported_step(self) -> int | None:
        lineage = read_lineage(str(self._folder.model))
        return lineage[-1].get("steps") if lineage else None

    def _announce(self, step: int, log: RunLog) -> None:
        if self._config.init_from:
            self._say(f"Starting from {self._config.init_from}, whose own shape and dropout replace the recipe's.")
        self._say(
            f"{self._parameters:,} parameters, {self._data.train_tokens:,} tokens, "
            f"{self._last_step:,} steps ({self._last_step / self._data.steps_per_epoch:.1f} epochs), "
            f"{self._rank.count} × {self._engine.device.type}."
        )
        if step:
            self._say(f"Resuming after step {step:,}.")
        if self._rank.is_leader:
            self._folder.record_config(self._config)
            log.event("resume" if step else "start", step, ranks=self._rank.count)

    def _take_step(self, step: int, micro_batches: list[PackedRows]) -> dict[str, float]:
        started = time.perf_counter()
        # Dropout depends on the step alone, so a resumed run needs no saved random state.
        torch.manual_seed(int(np.random.SeedSequence([self._config.seed, step, self._rank.index]).generate_state(1)[0]))
        learning_rate = learning_rate_at(step, self._last_step, self._config.train)
        loss, tokens = optimize(self._engine, micro_batches, learning_rate)
        _stop_unless_finite(loss, step)
        speed = tokens / (time.perf_counter() - started)
        return {"loss": loss, "learning_rate": learning_rate, "tokens": tokens, "tokens_per_s": round(speed, 1)}

    def _validate_if_due(self, step: int) -> dict[str, float]:
        if not self._valid_batches or (step % self._config.train.valid_every_steps and step != self._last_step):
            return {}
        loss = mean_loss(self._engine, self._valid_batches)
        self._say(f"Step {step:,}: validation loss {loss:.3f}")
        return {"valid_loss": loss}

    def _save(self, step: int, micro_batches: list[PackedRows]) -> None:
        # The step's own loss was taken before its update, so it cannot vouch for these weights.
        _stop_unless_finite(mean_loss(self._engine, micro_batches), step)
        save_state(self._engine, self._rank, self._folder.checkpoints, step, self._config.checkpoint.keep)

    def _stop(self, step: int, signal_number: int, log: RunLog) -> None:
        if self._rank.is_leader:
            log.event("stop", step, signal=signal_number)
        self._say(f"Stopped and saved after step {step:,}. Run the same command again to resume.")
        distributed.barrier()
        sys.exit(128 + signal_number)

    def _finish(self, log: RunLog) -> None:
        with zero.GatheredParameters(list(self._network.parameters())), leader_first(self._rank):
            if self._rank.is_leader:
                save_model(self._network, self._chat_format, self._lineage(), self._folder.model)
        if self._rank.is_leader:
            log.event("finish", self._last_step)
            self._say(f"The model is in {self._folder.model}")

    def _lineage(self) -> list[dict[str, Any]]:
        init_from = self._config.init_from
        stage = {
            "init_from": init_from,
            "data": [
                {"path": str(selection.input.path), "split": selection.split, "fingerprint": selection.fingerprint}
                for selection, *_ in self._plan.train
            ],
            "steps": self._last_step,
            "seed": self._config.seed,
            "pangu_dialogue": version("pangu-dialogue"),
        }
        return [*(read_lineage(locate_model(init_from)) if init_from else []), stage]


def _stop_unless_finite(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise ConfigError(
            f"Step {step}: the loss is {loss}, so training has diverged and this step is not saved. Lower "
            "train.learning_rate and run again. If it fails at once, move the newest checkpoint away first."
        )
