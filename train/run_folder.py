"""The run folder: what it holds, and whether a command may continue what is in it."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pangu_dialogue.errors import ConfigError, OutputError
from pangu_dialogue.folders import FolderKind, write_text
from pangu_dialogue.train.checkpoints import saved_checkpoints
from pangu_dialogue.train.run_config import RunConfig
from pangu_dialogue.train.run_data import DataPlan

RUN = FolderKind("run", "run.json", version=1)


def identity_of(config: RunConfig, plan: DataPlan) -> dict[str, Any]:
    """What must stay the same for a resumed run to be the same run. Data counts by content, so it may move."""
    return {
        "init_from": config.init_from,
        "seed": config.seed,
        **{f"tokenizer.{key}": value for key, value in config.tokenizer},
        **{f"model.{key}": value for key, value in config.model},
        "data.train": [[part.selection.fingerprint, part.weight, part.holds_out] for part in plan.train],
        "data.holdout": config.data.holdout,
        **{
            f"train.{key}": getattr(config.train, key)
            for key in ("batch_tokens", "weight_decay", "zero_stage", "precision")
        },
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
                how = "other data" if key == "data.train" else f"{key}={earlier['identity'][key]}"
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
