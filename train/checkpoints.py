"""DeepSpeed checkpoints that appear whole or not at all. Every rank must call save and resume."""

import re
import shutil
from pathlib import Path

from deepspeed import DeepSpeedEngine
from torch import distributed

from pangu_dialogue.errors import ModelError, first_line
from pangu_dialogue.folders import FolderKind, beside, replace_folder
from pangu_dialogue.train.ranks import Rank
from pangu_dialogue.train.run_config import CheckpointConfig

CHECKPOINT = FolderKind("checkpoint", "checkpoint.json", version=1)
_NAME = re.compile(r"step-(\d+)")


def saved_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = ((_NAME.fullmatch(path.name), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


class Checkpoints:
    def __init__(self, folder: Path, engine: DeepSpeedEngine, config: CheckpointConfig, rank: Rank) -> None:
        self._folder, self._engine, self._config, self._rank = folder, engine, config, rank

    def resume(self) -> int:
        """Load the newest checkpoint and return its step, or 0 if there is none."""
        saved = saved_checkpoints(self._folder)
        if not saved:
            return 0
        step, path = saved.popitem()
        manifest = CHECKPOINT.read_manifest(path)
        if manifest is None:
            raise _unloadable(path, f"{CHECKPOINT.manifest} is missing or damaged")
        if self._engine.zero_optimization() and manifest["ranks"] != self._rank.count:
            raise ModelError(
                f"{path}: its optimizer state is split over {manifest['ranks']} ranks, and this job has "
                f"{self._rank.count}. Resume with {manifest['ranks']}."
            )
        # DeepSpeed carries on with fresh weights or a fresh optimizer when a file is absent.
        for name, size in manifest["files"].items():
            if not (path / name).is_file() or (path / name).stat().st_size != size:
                raise _unloadable(path, f"{name} is missing or has changed size")
        try:
            loaded, _ = self._engine.load_checkpoint(str(self._folder), tag=path.name)
        except Exception as error:  # torch and DeepSpeed raise many kinds of error for a damaged file.
            raise _unloadable(path, first_line(error)) from None
        if loaded is None:
            raise _unloadable(path, "DeepSpeed found no weights in it")
        return step

    def is_due(self, step: int) -> bool:
        return step % self._config.every_steps == 0

    def save(self, step: int) -> None:
        final = self._folder / f"step-{step:07d}"
        staging = beside(self._folder / "step", "partial")
        if self._rank.is_leader:
            shutil.rmtree(staging, ignore_errors=True)
        distributed.barrier()
        self._engine.save_checkpoint(str(self._folder), tag=staging.name, save_latest=False)
        distributed.barrier()
        if self._rank.is_leader:
            files = {path.name: path.stat().st_size for path in sorted(staging.iterdir())}
            CHECKPOINT.write_manifest(staging, {"step": step, "ranks": self._rank.count, "files": files})
            replace_folder(staging, final)
            for outdated in list(saved_checkpoints(self._folder).values())[: -self._config.keep]:
                shutil.rmtree(outdated)


def _unloadable(path: Path, cause: str) -> ModelError:
    return ModelError(
        f"{path}: the checkpoint does not load ({cause}). Restore it, or move it away to resume from the one before."
    )
