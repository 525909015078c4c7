"""All that a run settles before it loads a weight: its data, its tokenizer, its folder and whether it fits."""

from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

from pangu_dialogue.folders import exclusive
from pangu_dialogue.model.folder import locate_model, read_lineage
from pangu_dialogue.train.checkpoints import set_aside_damaged
from pangu_dialogue.train.data_plan import DataPlan
from pangu_dialogue.train.engine import compute_dtype
from pangu_dialogue.train.job import Job
from pangu_dialogue.train.lora import add_adapters
from pangu_dialogue.train.memory import ModelSize, Workload, available_memory, check_fits
from pangu_dialogue.train.run_config import DataConfig, RunConfig
from pangu_dialogue.train.run_data import TokenizedData
from pangu_dialogue.train.run_folder import RunFolder, identity_of
from pangu_dialogue.train.starting_point import StartingPoint, given_tokenizer, own_tokenizer


class Preparation:
    def __init__(
        self, config: RunConfig, job: Job, resources: ExitStack, name: str | None, all_data: Sequence[DataConfig]
    ) -> None:
        self.config, self.folder = config, RunFolder(config.output_dir)
        with job.leader_first():
            self._lineage = read_lineage(locate_model(config.init_from)) if config.init_from else []
            self.plan, tokenizer = DataPlan.of(config.data, self._lineage, name), given_tokenizer(config)
            if job.rank.is_leader:
                resources.enter_context(exclusive(self.folder.path))
                self.folder.claim(identity_of(config, self.plan, tokenizer))
                set_aside_damaged(self.folder.checkpoints)
            self.folder.check_is_shared()
            job.say(*self.plan.describe())
            if tokenizer is None:
                tokenizer = own_tokenizer(config.tokenizer.vocab_size, all_data, self.folder.tokenizer)
            self.start = StartingPoint(config, tokenizer)
            self.workload = self._workload(job)
            if not self.folder.model.exists():  # A finished stage need not fit. The trainer checks one that goes on.
                check_fits(self.workload, available_memory(job.device, job.rank))
            self.data = TokenizedData(self.plan, self.start.chat_format, config.data)

    def _workload(self, job: Job) -> Workload:
        add_adapters(self.start.outline, self.config.lora)
        return Workload(
            ModelSize.of(self.start.outline),
            self.config.train,
            self.start.chat_format.context_tokens,
            job.rank.count,
            compute_dtype(self.config.train, job.device),
            job.device.type,
        )

    def lineage(self, steps: int) -> list[dict[str, Any]]:
        """The stages behind the finished model. A later stage finds the earlier data through it."""
        stage = self.plan.new.to_json() | {
            "init_from": self.config.init_from,
            "replay_share": self.plan.replay_share,
            "lora_rank": self.config.lora.rank,
            "steps": steps,
            "seed": self.config.seed,
            "pangu_dialogue": version("pangu-dialogue"),
        }
        return [*self._lineage, stage]
