"""All that a run settles before it loads a weight: its folder, its data, its tokenizer and whether it fits."""

from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

from pangu_dialogue.folders import exclusive
from pangu_dialogue.model.folder import locate_model, read_lineage
from pangu_dialogue.train.checkpoints import saved_checkpoints, set_aside_damaged
from pangu_dialogue.train.data_plan import DataPlan
from pangu_dialogue.train.engine import compute_dtype
from pangu_dialogue.train.job import Job
from pangu_dialogue.train.lora import add_adapters
from pangu_dialogue.train.memory import ModelSize, Workload, available_memory, check_fits
from pangu_dialogue.train.run_config import DataConfig, RunConfig
from pangu_dialogue.train.run_data import TokenizedData
from pangu_dialogue.train.run_folder import RunFolder, identity_of
from pangu_dialogue.train.starting_point import StartingPoint, given_tokenizer, own_tokenizer


class ClaimedRun:
    """A run whose folder is locked, and holds nothing or this same run."""

    def __init__(self, config: RunConfig, name: str | None, job: Job, resources: ExitStack) -> None:
        self.config, self.folder = config, RunFolder(config.output_dir)
        with job.leader_first():
            self._earlier_stages = read_lineage(locate_model(config.init_from)) if config.init_from else []
            self.plan, self.tokenizer = DataPlan.of(config.data, self._earlier_stages, name), given_tokenizer(config)
            if job.rank.is_leader:
                resources.enter_context(exclusive(self.folder.path))
                self.folder.claim(identity_of(config, self.plan, self.tokenizer))
            self.folder.check_is_shared()
        self._limits = {"max_steps": config.train.max_steps, "max_epochs": config.train.max_epochs}
        self._exported = (read_lineage(str(self.folder.model)) or [{}])[-1]

    @property
    def exported_step(self) -> int | None:
        return self._exported.get("steps")

    @property
    def has_finished(self) -> bool:
        """Known without tokens or checkpoints, so that an earlier stage costs little and may lose its checkpoints."""
        newest = max(saved_checkpoints(self.folder.checkpoints), default=0)
        return self._limits.items() <= self._exported.items() and newest <= self._exported["steps"]

    def lineage(self, steps: int) -> list[dict[str, Any]]:
        """The stages behind the finished model. A later stage finds the earlier data through it."""
        stage = self.plan.new.to_json() | {
            "init_from": self.config.init_from,
            "replay_share": self.plan.replay_share,
            "knowledge_share": self.config.data.knowledge_share,
            "rates": self.config.rating.is_taught,
            "lora_rank": self.config.lora.rank,
            "steps": steps,
            **self._limits,
            "seed": self.config.seed,
            "pangu_dialogue": version("pangu-dialogue"),
        }
        return [*self._earlier_stages, stage]


class PreparedRun:
    def __init__(self, claimed: ClaimedRun, all_data: Sequence[DataConfig], job: Job) -> None:
        self.claimed, config, folder = claimed, claimed.config, claimed.folder
        with job.leader_first():
            if job.rank.is_leader:
                folder.check_can_go_on()
                set_aside_damaged(folder.checkpoints)
            job.say(*claimed.plan.describe())
            tokenizer = claimed.tokenizer or own_tokenizer(config.tokenizer.vocab_size, all_data, folder.tokenizer)
            self.start = StartingPoint(config, tokenizer)
            add_adapters(self.start.outline, config.lora)
            self.workload = Workload(
                ModelSize.of(self.start.outline),
                config.train,
                self.start.chat_format.context_tokens,
                job.rank.count,
                compute_dtype(config.train, job.device),
                job.device.type,
            )
            check_fits(self.workload, available_memory(job.device, job.rank))
            self.data = TokenizedData(claimed.plan, self.start.chat_format, config)
