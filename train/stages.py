"""Run a config's stages in turn. Each stage is a run of its own, and one that has finished is skipped."""

import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack

import torch

from pangu_dialogue.folders import explaining_full_disk, lock_folder
from pangu_dialogue.train.backend.process_group import DistributedJob
from pangu_dialogue.train.config import DataConfig, RunConfig
from pangu_dialogue.train.data.plan import DataPlan
from pangu_dialogue.train.preparation import ClaimedRun, PreparedRun
from pangu_dialogue.train.recipes import stage_configs
from pangu_dialogue.train.run.folder import RunFolder
from pangu_dialogue.train.run.loss_plot import plot_losses
from pangu_dialogue.train.trainer import Trainer
from pangu_dialogue.train.watchdogs.hang.heartbeat import hang_watchdog

_LIMITS = ("max_steps", "max_epochs", "patience")


def train_stages(config: RunConfig, job: DistributedJob, *, overwrite: bool = False) -> None:
    stages, folder = stage_configs(config), RunFolder(config.output_dir)
    all_data = [stage.data for stage in stages.values()]

    def record_stages() -> None:
        if config.stages and job.rank.is_leader:
            folder.record_config(config)

    with (
        explaining_full_disk(folder.path, "run the same command again. It resumes from the last checkpoint"),
        ExitStack() as lock,
    ):
        if config.stages:
            with job.failing_together():
                if job.rank.is_leader:
                    for data in all_data:  # Report a wrong path in a later stage now, and not after days.
                        DataPlan.of(data.model_copy(update={"replay_share": 0}))
                    lock.enter_context(lock_folder(folder.path))
                    folder.claim_for_stages(config)
        for number, (name, stage) in enumerate(stages.items(), start=1):
            if name:
                job.say(f"\nStage {number} of {len(stages)}: {name}")
            _train_stage(stage, job, name, all_data, overwrite, on_start=record_stages)
            _free_memory()
            if name and (signal_number := job.agreed_signal()):
                sys.exit(128 + signal_number)
        record_stages()
        if job.rank.is_leader:
            if config.stages:
                folder.link_model(RunFolder(stage.output_dir), overwrite=overwrite)
            plot_losses([stage.output_dir for stage in stages.values()], folder.plot)


def _train_stage(
    config: RunConfig,
    job: DistributedJob,
    name: str | None,
    all_data: Sequence[DataConfig],
    overwrite: bool,
    on_start: Callable[[], None],
) -> None:
    with ExitStack() as resources:
        run = ClaimedRun(config, name, job, resources, overwrite)
        if run.plan.new.began_in_version:
            job.say(
                f"An earlier release began this run, so it stays as it began: data.loss_turns is "
                f"{run.config.data.loss_turns}, and the speakers alternate. A new output_dir gets today's defaults."
            )
        has_trained = False
        if run.has_finished:
            run.check_settings_match_model(run.finished_step)
        else:
            with hang_watchdog(run.folder.path, config.watchdog, job) as heartbeat:
                has_trained = Trainer(PreparedRun(run, all_data, job), job, heartbeat, resources).fit(on_start)
        if not has_trained:
            limits = " and ".join(f"train.{key}" for key in _LIMITS if getattr(config.train, key))
            job.say(f"This run has already finished, in {run.folder.model}. Raise {limits} to go on.")


def _free_memory() -> None:
    gc.collect()  # An engine and its hooks form a reference cycle.
    torch.cuda.empty_cache()
