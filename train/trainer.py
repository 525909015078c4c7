"""Set a run up, take its steps, and leave a model folder."""

import math
import time
from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import distributed

from pangu_dialogue.console import ProgressBar, notice
from pangu_dialogue.errors import ConfigError, first_line
from pangu_dialogue.folders import exclusive
from pangu_dialogue.model.folder import locate_model, read_lineage, save_model
from pangu_dialogue.model.loss import PackedRows
from pangu_dialogue.train.checkpoints import Checkpoints
from pangu_dialogue.train.engine import build_engine, join_job, leader_first, learning_rate_at, mean_loss, optimize
from pangu_dialogue.train.ranks import Rank
from pangu_dialogue.train.run_config import RunConfig
from pangu_dialogue.train.run_data import DataPlan, RunData
from pangu_dialogue.train.run_folder import RunFolder, identity_of
from pangu_dialogue.train.run_log import RunLog
from pangu_dialogue.train.starting_point import given_tokenizer, own_tokenizer, starting_point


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
            self._say(*self._plan.describe())
            if tokenizer is None:
                tokenizer = own_tokenizer(config, self._plan, self._folder.tokenizer)
            self._network, self._chat_format = starting_point(config, tokenizer)
            self._data = RunData(self._plan, self._chat_format, config, self._rank)
        self._last_step = config.train.max_steps
        if config.train.max_epochs is not None:
            self._last_step = min(self._last_step, math.ceil(config.train.max_epochs * self._data.steps_per_epoch))
        self._engine = build_engine(self._network, config, self._data.micro_batches_per_step)
        self._checkpoints = Checkpoints(self._folder.checkpoints, self._engine, config.checkpoint, self._rank)
        self._valid_batches = self._data.validation_batches()

    def fit(self) -> None:
        step = self._resume()
        if step == self._last_step and self._exported_step() == step:
            self._say(f"This run has already finished, in {self._folder.model}. Raise train.max_steps to go on.")
            return
        log = self._resources.enter_context(closing(RunLog(self._folder.path, self._rank, step)))
        self._announce(step, log)
        batches = self._data.training_batches(step)
        progress = ProgressBar("Training", self._last_step, "steps", done=step, visible=self._rank.is_leader)
        with progress:
            while step < self._last_step:
                step += 1
                try:
                    micro_batches = next(batches)
                    metrics = self._take_step(step, micro_batches) | self._validate_if_due(step)
                    log.metrics(step, metrics)
                    if self._checkpoints.is_due(step) or step == self._last_step:
                        # The step's own loss was taken before its update, so it cannot vouch for these weights.
                        _stop_unless_finite(mean_loss(self._engine, micro_batches), step)
                        self._checkpoints.save(step)
                except Exception as error:
                    log.event("crash", step, error=first_line(error))
                    raise
                progress.advance(status=f"loss {metrics['loss']:.3f}")
        self._finish(log)

    def close(self) -> None:
        self._resources.close()
        distributed.destroy_process_group()

    def _say(self, *lines: str) -> None:
        if self._rank.is_leader:
            notice("\n".join(lines))

    def _resume(self) -> int:
        step = self._checkpoints.resume()
        if step > self._last_step:
            raise ConfigError(
                f"{self._folder.path}: this run is at step {step}, past the last step of {self._last_step}. "
                "Raise train.max_steps, or choose another output_dir."
            )
        return step

    def _exported_step(self) -> int | None:
        lineage = read_lineage(str(self._folder.model))
        return lineage[-1].get("steps") if lineage else None

    def _announce(self, step: int, log: RunLog) -> None:
        if self._config.init_from:
            self._say(f"Starting from {self._config.init_from}, whose own shape and dropout replace the recipe's.")
        self._say(
            f"{self._network.num_parameters():,} parameters, {self._data.train_tokens:,} tokens, "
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

    def _finish(self, log: RunLog) -> None:
        if self._rank.is_leader:
            save_model(self._network, self._chat_format, self._lineage(), self._folder.model)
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
