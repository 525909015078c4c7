"""The run folder: what it holds, and whether a command may continue what is in it."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from pangu_dialogue.errors import ConfigError, OutputError
from pangu_dialogue.folders import FolderKind, write_text
from pangu_dialogue.train.checkpoints import saved_checkpoints
from pangu_dialogue.train.run_config import RunConfig
from pangu_dialogue.train.run_data import DataPlan
from pangu_dialogue.train.tokenized import tokenizer_fingerprint

RUN = FolderKind("run", "run.json", version=1)
_BY_CONTENT = {"data.train": "other data", "tokenizer": "another tokenizer"}


def identity_of(config: RunConfig, plan: DataPlan, tokenizer: PreTrainedTokenizerBase | None) -> dict[str, Any]:
    """What must stay the same for a resumed run to be the same run. Files count by content, so they may move."""
    return {
        "init_from": config.init_from,
        "seed": config.seed,
        "tokenizer": None if tokenizer is None else tokenizer_fingerprint(tokenizer),
        "tokenizer.vocab_size": config.tokenizer.vocab_size,
        **{f"model.{key}": value for key, value in config.model},
        "data.train": [[part.selection.fingerprint, part.weight, part.holds_out] for part in plan.train],
        "data.holdout": config.data.holdout,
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

    def claim(self, identity: dict[str, Any]) -> None:
        """Start a run here, or check that the one here is the same."""
        earlier = RUN.read_manifest(self.path)
        if earlier is None:
            RUN.check_writable(self.path)
        elif changed := [key for key, value in earlier["identity"].items() if identity.get(key) != value]:
            if saved_checkpoints(self.checkpoints) or self.model.exists():
                key = changed[0]
                how = _BY_CONTENT.get(key) or f"{key}={earlier['identity'][key]}"
                raise ConfigError(
                    f"{self.path}: this folder holds a run with {how}, which cannot resume under the new {key}. "
                    f"Choose another output_dir, with init_from={self.path} to build on its model."
                )
            shutil.rmtree(self.tokenizer, ignore_errors=True)
        if self.model.exists() and not saved_checkpoints(self.checkpoints):
            raise OutputError(
                f"{self.path}: it has a finished model but no checkpoint to resume from. "
                f"Choose another output_dir, with init_from={self.path} to build on its model."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        RUN.write_manifest(self.path, {"identity": identity})

    def record_config(self, config: RunConfig) -> None:
        write_text(self.path / "config.yaml", config.to_yaml())
