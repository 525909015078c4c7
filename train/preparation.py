"""The work before any weight is loaded: lock the run folder, tokenize the data, and check that the run fits."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from typing import Any

from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.folders import lock_folder
from pangu_dialogue.model.io.folder import locate_model
from pangu_dialogue.model.io.lineage import read_lineage
from pangu_dialogue.model.tokenization.tokenizer import PanguDialogueTokenizer
from pangu_dialogue.train.backend.checkpoints import saved_checkpoints, set_aside_damaged
from pangu_dialogue.train.backend.lora import add_adapters
from pangu_dialogue.train.backend.memory import MemoryEstimator, ModelSize, available_memory, check_fits
from pangu_dialogue.train.backend.precision import DTYPES, choose_precision
from pangu_dialogue.train.backend.process_group import DistributedJob
from pangu_dialogue.train.config import DataConfig, RunConfig
from pangu_dialogue.train.data.mixing import TokenizedData
from pangu_dialogue.train.data.plan import DataPlan
from pangu_dialogue.train.migrations import SPEAKER_TOKENS
from pangu_dialogue.train.recipes import with_old_defaults
from pangu_dialogue.train.run.folder import RunFolder
from pangu_dialogue.train.run.identity import affects_weights, changeable_settings, identity_of
from pangu_dialogue.train.starting_point import StartingPoint, given_tokenizer, trained_tokenizer


class ClaimedRun:
    """Locks the run folder, checks that it is new or holds this same run, and knows what that run has done so far."""

    def __init__(
        self, config: RunConfig, name: str | None, job: DistributedJob, resources: ExitStack, overwrite: bool
    ) -> None:
        self.folder, self.overwrite, self._is_stage = RunFolder(config.output_dir), overwrite, bool(name)
        with job.leader_first():
            if job.rank.is_leader:
                resources.enter_context(lock_folder(self.folder.path))
            self._history = self.folder.history()
            self.config = with_old_defaults(config, self._history.get("old_defaults", {}))
            self._earlier_stages = read_lineage(locate_model(config.init_from)) if config.init_from else []
            self.plan = DataPlan.of(self.config.data, self._earlier_stages, name, self._history.get("began_in_version"))
            self.tokenizer = given_tokenizer(config)
            self.speaker_tokens: bool | None = self._history.get("identity", {}).get(SPEAKER_TOKENS)
            if job.rank.is_leader:
                identity = partial(
                    identity_of, self.config, self.plan, self.tokenizer, speaker_tokens=self.speaker_tokens
                )
                self.folder.claim(identity(), partial(identity, version_1_hashes=True))
            self.folder.check_is_shared()
        decoding = None if config.decoding is None else DecodingOptions.parse(config.decoding, "decoding").model_dump()
        # These decide when a run ends and what it exports. The model's lineage records them.
        self._stop_and_export = config.train.model_dump(include={"max_steps", "max_epochs", "patience", "export"})
        self._stop_and_export["decoding"] = decoding
        self._exported = (read_lineage(str(self.folder.model)) or [{}])[-1]

    @property
    def finished_step(self) -> int:
        """The last step that had been taken when the model was exported. 0 if there is no model yet."""
        return int(self._exported.get("steps", 0))

    def was_exported_with(self, *keys: str) -> bool:
        """Whether the exported model has these settings. Those that version 1 did not record count as unchanged."""
        recorded = self._stop_and_export | {"decoding": None} | self._exported
        return all(recorded[key] == self._stop_and_export[key] for key in keys)

    def precision_so_far(self, device_type: str) -> str | None:
        """The precision of the steps taken so far. Version 1 did not record it, and always used fp32 on a CPU."""
        version_1 = "fp32" if self._history.get("began_in_version") == 1 and device_type == "cpu" else None
        return self._history.get("precision") or version_1

    @property
    def has_finished(self) -> bool:
        """Needs neither data nor checkpoints, so a finished stage is skipped even if its checkpoints are gone."""
        newest = max(saved_checkpoints(self.folder.checkpoints), default=0)
        return bool(self._exported) and self.was_exported_with(*self._stop_and_export) and newest <= self.finished_step

    @property
    def changed_settings(self) -> dict[str, tuple[Any, Any]]:
        """The old and the new value of each setting that differs from the last start's."""
        return self._differences_from(self._history.get("settings", {}))

    def _differences_from(self, before: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        now = changeable_settings(self.config.model_dump(mode="json"))
        return {key: (before[key], value) for key, value in now.items() if key in before and before[key] != value}

    def check_settings_match_model(self, last_step: int) -> None:
        """For a run with no steps left: refuse changed settings that would have given other weights."""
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
            "rates": self.config.rating.is_enabled and exported_step > 0,
            "lora_rank": self.config.lora.rank,
            "steps": steps,
            "exported_step": exported_step,
            **self._stop_and_export,
            "seed": self.config.seed,
            "changes": changes,
            "pangu_dialogue": version("pangu-dialogue"),
        }
        return [*self._earlier_stages, stage]


class PreparedRun:
    """A claimed run with its precision chosen, its memory checked and its data tokenized."""

    def __init__(self, claimed: ClaimedRun, all_data: Sequence[DataConfig], job: DistributedJob) -> None:
        self.claimed, config, folder = claimed, claimed.config, claimed.folder
        so_far = claimed.precision_so_far(job.device.type)
        self.precision, self.precision_reason = choose_precision(config.train.precision, so_far, job)
        self.dtype = DTYPES[self.precision]
        with job.leader_first():
            if job.rank.is_leader:
                folder.check_can_resume()
                set_aside_damaged(folder.checkpoints)
            job.say(*claimed.plan.describe())
            tokenizer = claimed.tokenizer or trained_tokenizer(config.tokenizer.vocab_size, all_data, folder.tokenizer)
            if claimed.speaker_tokens is not None and isinstance(tokenizer, PanguDialogueTokenizer):
                tokenizer.mark_speakers(claimed.speaker_tokens)
            self.start = StartingPoint(config, tokenizer)
            add_adapters(self.start.meta_network, config.lora)
            self.memory = MemoryEstimator(
                ModelSize.of(self.start.meta_network),
                config.train,
                self.start.chat_format.context_tokens,
                job.rank.count,
                self.dtype,
                job.device.type,
            )
            check_fits(self.memory, available_memory(job.device, job.rank))
            self.data = TokenizedData(claimed.plan, self.start.chat_format, config)
