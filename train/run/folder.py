"""The run folder: what it holds, and whether a command may continue what is in it."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pangu_dialogue.errors import ConfigError, OutputError
from pangu_dialogue.folders import FolderKind, Manifest, beside, lacks_checksums, set_aside, write_text
from pangu_dialogue.model.io.lineage import MODEL_FOLDER, read_lineage
from pangu_dialogue.settings import read_yaml
from pangu_dialogue.train.backend.checkpoints import saved_checkpoints
from pangu_dialogue.train.config import RunConfig
from pangu_dialogue.train.migrations import MIGRATIONS
from pangu_dialogue.train.run.identity import BY_CONTENT, changeable_settings

RUN = FolderKind("run", "run.json", MIGRATIONS)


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

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    def history(self) -> Manifest:
        """The contents of run.json. Empty if the run has no checkpoint or model to continue from."""
        earlier = RUN.read_manifest(self.path) or {}
        if earlier and "identity" not in earlier:
            raise ConfigError(
                f"{self.path}: it holds a run in stages, and this config has none. Choose another output_dir."
            )
        if not (earlier and (saved_checkpoints(self.checkpoints) or self.model.exists())):
            return {}
        if "settings" not in earlier and self.config.exists():  # Version 1 kept them only there.
            earlier["settings"] = changeable_settings(read_yaml(self.config))
        return earlier

    def claim(self, identity: dict[str, Any], with_version_1_hashes: Callable[[], dict[str, Any]]) -> None:
        """Record a new run's identity in this folder, or check that the run already here has the same one."""
        RUN.check_writable(self.path)
        history, earlier = self.history(), RUN.read_manifest(self.path) or {}
        comparable = with_version_1_hashes() if history.pop("has_version_1_hashes", False) else identity
        if earlier and (changed := [key for key, value in comparable.items() if earlier["identity"][key] != value]):
            if history:
                key = changed[0]
                how = BY_CONTENT.get(key) or f"{key}={earlier['identity'][key]}"
                raise ConfigError(
                    f"{self.path}: this folder holds a run with {how}, which cannot resume under the new {key}. "
                    f"Choose another output_dir, with init_from={self.path} to build on its model."
                )
            shutil.rmtree(self.tokenizer, ignore_errors=True)
        self.path.mkdir(parents=True, exist_ok=True)
        RUN.write_manifest(self.path, history | {"identity": identity})

    def record_settings(self, config: RunConfig, changes: list[dict[str, Any]], precision: str) -> None:
        """The settings go into run.json too, because the user may edit config.yaml and pass it as --config."""
        settings = changeable_settings(config.model_dump(mode="json"))
        recorded = {"settings": settings, "changes": changes, "precision": precision}
        RUN.write_manifest(self.path, (RUN.read_manifest(self.path) or {}) | recorded)
        self.record_config(config)

    def record_config(self, config: RunConfig) -> None:
        write_text(self.config, config.to_yaml())

    def check_model_is_replaceable(self, *, overwrite: bool) -> None:
        if not self._has_unchecked_model():
            MODEL_FOLDER.check_replaceable(self.model, overwrite=overwrite, instead="Move what you want to keep")

    def set_aside_unchecked_model(self) -> None:
        """A model of version 1 has no checksums to show whether the user has changed it, so it is kept."""
        if self._has_unchecked_model():
            set_aside(self.model, f"step-{read_lineage(str(self.model))[-1].get('steps')}")

    def _has_unchecked_model(self) -> bool:
        return bool(read_lineage(str(self.model))) and lacks_checksums(self.model)

    def check_can_resume(self) -> None:
        if self.model.exists() and not saved_checkpoints(self.checkpoints):
            raise OutputError(
                f"{self.path}: it has a finished model but no checkpoint to go on from. "
                f"Choose another output_dir, with init_from={self.path} to build on its model."
            )

    def claim_for_stages(self, config: RunConfig) -> None:
        """Mark this folder as a run in stages. Each stage is a run in a subfolder, with an identity of its own."""
        RUN.check_writable(self.path)
        if "identity" in (RUN.read_manifest(self.path) or {}):
            raise ConfigError(
                f"{self.path}: it holds a run without stages. "
                f"Choose another output_dir, with init_from={self.path} to build on its model."
            )
        self.path.mkdir(parents=True, exist_ok=True)
        RUN.write_manifest(self.path, {"stages": list(config.stages)})
        if not self.config.exists():  # An earlier one stays until a stage has accepted the new settings.
            self.record_config(config)

    def link_model(self, last_stage: "RunFolder", *, overwrite: bool) -> None:
        if self.model.exists() and not self.model.is_symlink():  # Copying the run has turned the link into a folder.
            self.check_model_is_replaceable(overwrite=overwrite)
            self.set_aside_unchecked_model()
            shutil.rmtree(self.model, ignore_errors=True)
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
