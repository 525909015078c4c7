"""The run folder: what it holds, and whether a command may continue what is in it."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from pangu_dialogue.errors import ConfigError, OutputError
from pangu_dialogue.folders import FolderKind, beside, write_text
from pangu_dialogue.model.folder import MODEL_FOLDER, weights_fingerprint
from pangu_dialogue.train.checkpoints import saved_checkpoints
from pangu_dialogue.train.data_plan import DataPlan, Part
from pangu_dialogue.train.lesson_data import ratings_fingerprint
from pangu_dialogue.train.run_config import RunConfig
from pangu_dialogue.train.tokenized import tokenizer_fingerprint

RUN = FolderKind("run", "run.json")
_BY_CONTENT = {
    "init_from": "another starting model",
    "tokenizer": "another tokenizer",
    "data.train": "other data",
    "data.earlier": "other replayed data",
    "rating.ratings": "other ratings",
}


def _contents(parts: Sequence[Part]) -> list[Any]:
    return [[part.selection.fingerprint, part.weight, part.holdout] for part in parts]


def identity_of(config: RunConfig, plan: DataPlan, tokenizer: PreTrainedTokenizerBase | None) -> dict[str, Any]:
    """What must stay the same for a resumed run to be the same run. Files count by content, so they may move."""
    return {
        "init_from": config.init_from and weights_fingerprint(config.init_from),
        "seed": config.seed,
        "tokenizer": None if tokenizer is None else tokenizer_fingerprint(tokenizer),
        "tokenizer.vocab_size": config.tokenizer.vocab_size,
        "tokenizer.speaker_tokens": config.tokenizer.speaker_tokens,
        **{f"model.{key}": value for key, value in config.model},
        **{f"lora.{key}": value for key, value in config.lora.model_dump(mode="json").items()},
        "data.holdout": config.data.holdout,
        "data.train": _contents(plan.new.train),
        "data.loss_turns": config.data.loss_turns,
        "data.replay_share": config.data.replay_share,
        "data.earlier": [_contents(stage.train) for stage in plan.replayed],
        "data.knowledge_share": config.data.knowledge_share,
        "data.knowledge_swaps": config.data.knowledge_swaps,
        **{f"rating.{key}": value for key, value in config.rating if key != "ratings"},
        "rating.ratings": ratings_fingerprint(config.rating),
        "train.batch_tokens": config.train.batch_tokens,
        "train.weight_decay": config.train.weight_decay,
    }


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def plot(self) -> Path:
        return self.path / "losses.png"

    def claim(self, identity: dict[str, Any]) -> None:
        """Start a run here, or check that the one here is the same."""
        earlier = RUN.read_manifest(self.path)
        if earlier is None:
            RUN.check_writable(self.path)
        elif "identity" not in earlier:
            raise ConfigError(
                f"{self.path}: it holds a run in stages, and this config has none. Choose another output_dir."
            )
        elif changed := [key for key, value in earlier["identity"].items() if identity.get(key) != value]:
            if saved_checkpoints(self.checkpoints) or self.model.exists():
                key = changed[0]
                how = _BY_CONTENT.get(key) or f"{key}={earlier['identity'][key]}"
                raise ConfigError(
                    f"{self.path}: this folder holds a run with {how}, which cannot resume under the new {key}. "
                    f"Choose another output_dir, with init_from={self.path} to build on its model."
                )
            shutil.rmtree(self.tokenizer, ignore_errors=True)
        self.path.mkdir(parents=True, exist_ok=True)
        RUN.write_manifest(self.path, {"identity": identity})

    def check_can_go_on(self) -> None:
        if self.model.exists() and not saved_checkpoints(self.checkpoints):
            raise OutputError(
                f"{self.path}: it has a finished model but no checkpoint to go on from. "
                f"Choose another output_dir, with init_from={self.path} to build on its model."
            )

    def claim_for_stages(self, config: RunConfig) -> None:
        """The stages are runs inside this one, and each checks for itself that it may resume."""
        earlier = RUN.read_manifest(self.path)
        if earlier is None:
            RUN.check_writable(self.path)
        elif "identity" in earlier:
            raise ConfigError(
                f"{self.path}: it holds a run without stages. "
                f"Choose another output_dir, with init_from={self.path} to build on its model."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        RUN.write_manifest(self.path, {"stages": list(config.stages)})
        self.record_config(config)

    def link_model(self, last_stage: "RunFolder") -> None:
        if self.model.exists() and not self.model.is_symlink():  # A copy of the run has made a folder of the link.
            MODEL_FOLDER.check_writable(self.model)
            shutil.rmtree(self.model)
        link = beside(self.model, "partial")
        link.unlink(missing_ok=True)
        link.symlink_to(last_stage.model.relative_to(self.path), target_is_directory=True)
        link.replace(self.model)

    def check_is_shared(self) -> None:
        if RUN.read_manifest(self.path) is None:
            raise OutputError(
                f"{self.path}: this host does not see what rank 0 has written there. "
                "Put output_dir on a file system that all hosts share."
            )

    def record_config(self, config: RunConfig) -> None:
        write_text(self.path / "config.yaml", config.to_yaml())
