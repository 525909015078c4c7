"""Checkpoint folders: written atomically, checksummed, and independent of the number of ranks."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ModelError, OutputError, first_line
from pangu_dialogue.folders import FolderKind, beside, file_checksum
from pangu_dialogue.train.backend.best_step import BestStep

CHECKPOINT = FolderKind("checkpoint", "checkpoint.json")
_NAME = re.compile(r"step-(\d+)")
_FILE_BYTES = 2**30

NamedTensors = Iterable[tuple[str, Tensor]]


def saved_checkpoints(folder: Path) -> dict[int, Path]:
    """By step, oldest first."""
    found = ((_NAME.fullmatch(path.name), path) for path in folder.glob("step-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def _damage(path: Path, step: int) -> str | None:
    manifest = CHECKPOINT.read_manifest(path) or {}
    if manifest.get("step") != step or not isinstance(manifest.get("files"), dict):
        return f"{CHECKPOINT.manifest} is missing or damaged"
    checksums = {file.name: file_checksum(file) for file in path.glob("*.safetensors")}
    differing = {name for name, _ in checksums.items() ^ manifest["files"].items()}
    return f"{min(differing)} is missing or has changed" if differing else None


def is_intact(folder: Path, step: int) -> bool:
    return (path := saved_checkpoints(folder).get(step)) is not None and not _damage(path, step)


def best_step_so_far(folder: Path, validation_id: int) -> BestStep:
    """The best step that the newest checkpoint records. It is forgotten if the validation examples have changed."""
    newest = [*saved_checkpoints(folder).values()][-1:]
    stored = (CHECKPOINT.read_manifest(newest[0]) or {}).get("best", {}) if newest else {}
    return BestStep(**stored) if stored.get("validation_id") == validation_id else BestStep(validation_id)


def set_aside_damaged(folder: Path) -> None:
    """Rename damaged checkpoints that are newer than the newest intact one. If all are damaged, raise an error."""
    damaged: dict[Path, str] = {}
    for step, path in reversed(saved_checkpoints(folder).items()):
        if cause := _damage(path, step):
            damaged[path] = cause
            continue
        for other, cause in damaged.items():
            aside = other.with_name(f"damaged-{other.name}")
            shutil.rmtree(aside, ignore_errors=True)
            other.rename(aside)
            warn(f"{other}: {cause}. It is now {aside.name}, and the run falls back to step {step:,}.")
        return
    for path, cause in damaged.items():
        raise ModelError(
            f"{path}: the checkpoint does not load ({cause}), and no earlier one does. "
            "Restore one, or choose another output_dir to start again."
        )


def read_checkpoint(path: Path) -> Iterator[tuple[str, Tensor]]:
    """One file at a time, in the same order on every rank."""
    for file in sorted(path.glob("*.safetensors")):
        yield from sorted(load_file(file).items())


def _shards(tensors: NamedTensors) -> Iterator[dict[str, Tensor]]:
    group: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        group[name] = tensor.detach().to("cpu", copy=True).contiguous()
        size += tensor.nbytes
        if size >= _FILE_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _fsync(*paths: Path) -> None:
    """So that a power cut cannot leave a renamed folder whose files never reached the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_checkpoint(folder: Path, step: int, tensors: NamedTensors, keep: int, best: BestStep) -> None:
    """Write a checkpoint, and only then delete older ones. The newest `keep` and the best step's are kept."""
    staging = beside(folder / "step", "partial")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        checksums = {}
        for index, group in enumerate(_shards(tensors)):
            save_file(group, file := staging / f"state-{index:05d}.safetensors")
            checksums[file.name] = file_checksum(file)
        CHECKPOINT.write_manifest(staging, {"step": step, "files": checksums, "best": asdict(best)})
        _fsync(*staging.iterdir(), staging)
        staging.rename(folder / f"step-{step:07d}")
        _fsync(folder)
    except (OSError, SafetensorError) as error:
        raise OutputError(
            f"{folder}: step {step:,} could not be saved ({first_line(error)}). "
            "Earlier checkpoints are whole. Make room and run the same command again."
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    for other_step, path in list(saved_checkpoints(folder).items())[:-keep]:
        if other_step != best.step:
            shutil.rmtree(path)
