"""All that a run settles before it loads a weight: its folder, its data, its tokenizer and whether it fits."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from typing import Any

from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.folders import exclusive
from pangu_dialogue.model.io.folder import locate_model
from pangu_dialogue.model.io.lineage import read_lineage
from pangu_dialogue.train.backend.checkpoints import saved_checkpoints, set_aside_damaged
from pangu_dialogue.train.backend.lora import add_adapters
from pangu_dialogue.train.backend.memory import MemoryEstimator, ModelSize, available_memory, check_fits
from pangu_dialogue.train.backend.precision import DTYPES, choose_precision
from pangu_dialogue.train.backend.process_group import DistributedJob
from pangu_dialogue.train.config import DataConfig, RunConfig
from pangu_dialogue.train.data.batches import TokenizedData
from pangu_dialogue.train.data.plan import DataPlan
from pangu_dialogue.train.recipes import with_old_defaults
from pangu_dialogue.train.run.folder import RunFolder
from pangu_dialogue.train.run.identity import affects_weights, changeable_settings, identity_of
from pangu_dialogue.train.starting_point import StartingPoint, given_tokenizer, own_tokenizer


class ClaimedRun:
    """A run whose folder is locked, and holds nothing or this same run."""

    def __init__(
        self, config: RunConfig, name: str | None, job: DistributedJob, resources: ExitStack, overwrite: bool
    ) -> None:
        self.folder, self.overwrite, self._is_stage = RunFolder(config.output_dir), overwrite, bool(name)
        with job.leader_first():
            if job.rank.is_leader:
                resources.enter_context(exclusive(self.folder.path))
            self._history = self.folder.history()
            self.config = with_old_defaults(config, self._history.get("old_defaults", {}))
            self._earlier_stages = read_lineage(locate_model(config.init_from)) if config.init_from else []
            self.plan = DataPlan.of(self.config.data, self._earlier_stages, name, self._history.get("began_in_version"))
            self.tokenizer = given_tokenizer(config)
            if job.rank.is_leader:
                identity = partial(identity_of, self.config, self.plan, self.tokenizer)
                self.folder.claim(identity(), partial(identity, version_1_hashes=True))
            self.folder.check_is_shared()
        decoding = None if config.decoding is None else DecodingOptions.parse(config.decoding, "decoding").model_dump()
        # These decide when a run ends and what it exports. The model's lineage records them.
        self._ending = config.train.model_dump(include={"max_steps", "max_epochs", "patience", "export"})
        self._ending["decoding"] = decoding
        self._exported = (read_lineage(str(self.folder.model)) or [{}])[-1]

    @property
    def finished_step(self) -> int:
        """The last step that had been taken when the model was exported. 0 if there is no model yet."""
        return int(self._exported.get("steps", 0))

    def was_exported_with(self, *keys: str) -> bool:
        """Version 1 recorded no patience and no choice of step. Its models stay as they are."""
        recorded = self._ending | {"decoding": None} | self._exported
        return all(recorded[key] == self._ending[key] for key in keys)

    def precision_so_far(self, device_type: str) -> str | None:
        """None for a new run. Version 1 recorded none, and its choice on a CPU was always fp32."""
        version_1 = "fp32" if self._history.get("began_in_version") == 1 and device_type == "cpu" else None
        return self._history.get("precision") or version_1

    @property
    def has_finished(self) -> bool:
        """Known without tokens or checkpoints, so that an earlier stage costs little and may lose its checkpoints."""
        newest = max(saved_checkpoints(self.folder.checkpoints), default=0)
        return bool(self._exported) and self.was_exported_with(*self._ending) and newest <= self.finished_step

    @property
    def changed_settings(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each setting that differs from the last start's."""
        return self._differences_from(self._history.get("settings", {}))

    def _differences_from(self, before: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        now = changeable_settings(self.config.model_dump(mode="json"))
        return {key: (before[key], value) for key, value in now.items() if key in before and before[key] != value}

    def check_was_trained_so(self, last_step: int) -> None:
        """For a run with no step left. Its model must not pass for the result of other settings."""
        # An attempt to go further may have changed settings, and then saved nothing.
        later = [change for change in self._history.get("changes", ()) if change["from_step"] > last_step]
        trained = self._history.get("settings", {}) | {change["key"]: change["old"] for change in reversed(later)}
        for key, (old, new) in self._differences_from(trained).items():
            if affects_weights(key):
                other = (
                    f"set stages.NAME.{key} for a later stage alone"
                    if self._is_stage
                    else "raise train.max_steps to go on under the new value"
                )
                raise ConfigError(
                    f"{self.folder.path}: this run has finished with {key}={old}, so {key}={new} would change nothing. "
                    f"Choose another output_dir, or {other}."
                )

    def changes(self, steps_done: int) -> list[dict[str, Any]]:
        """Every change of a setting so far, with the first step that it holds for."""
        new = [{"key": key, "old": old, "new": value} for key, (old, value) in self.changed_settings.items()]
        # After a damaged checkpoint, steps from before an earlier change are taken again under it.
        return [
            change | {"from_step": min(change.get("from_step", steps_done + 1), steps_done + 1)}
            for change in (*self._history.get("changes", ()), *new)
        ]

    def lineage(self, steps: int, exported_step: int, changes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The stages behind the finished model. A later stage finds the earlier data through it."""
        stage = self.plan.new.to_json() | {
            "init_from": self.config.init_from,
            "replay_share": self.plan.replay_share,
            "knowledge_share": self.config.data.knowledge_share,
            "rates": self.config.rating.is_taught and exported_step > 0,
            "lora_rank": self.config.lora.rank,
            "steps": steps,
            "exported_step": exported_step,
            **self._ending,
            "seed": self.config.seed,
            "changes": changes,
            "pangu_dialogue": version("pangu-dialogue"),
        }
        return [*self._earlier_stages, stage]


class PreparedRun:
    def __init__(self, claimed: ClaimedRun, all_data: Sequence[DataConfig], job: DistributedJob) -> None:
        self.claimed, config, folder = claimed, claimed.config, claimed.folder
        so_far = claimed.precision_so_far(job.device.type)
        self.precision, self.precision_reason = choose_precision(config.train.precision, so_far, job)
        with job.leader_first():
            if job.rank.is_leader:
                folder.check_can_go_on()
                set_aside_damaged(folder.checkpoints)
            job.say(*claimed.plan.describe())
            tokenizer = claimed.tokenizer or own_tokenizer(config.tokenizer.vocab_size, all_data, folder.tokenizer)
            self.start = StartingPoint(config, tokenizer)
            add_adapters(self.start.outline, config.lora)
            self.workload = MemoryEstimator(
                ModelSize.of(self.start.outline),
                config.train,
                self.start.chat_format.context_tokens,
                job.rank.count,
                DTYPES[self.precision],
                job.device.type,
            )
            check_fits(self.workload, available_memory(job.device, job.rank))
            self.data = TokenizedData(claimed.plan, self.start.chat_format, config)
