"""Output folders that appear complete or not at all, and the version that each one records."""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from pangu_dialogue.errors import OutputError, PanguDialogueError


@dataclass(frozen=True)
class FolderKind:
    """A stored format: what it is called, the JSON file that records its version, and patterns of its other files."""

    name: str
    manifest: str
    version: int
    entries: Collection[str] = ()

    def write_manifest(self, folder: Path, contents: Mapping[str, Any]) -> None:
        write_json(folder / self.manifest, {"format": self.name, "format_version": self.version, **contents})

    def read_manifest(self, folder: Path) -> dict[str, Any] | None:
        """None if the folder is not of this kind; an error if a later release wrote it."""
        try:
            manifest = json.loads((folder / self.manifest).read_bytes())
        except (OSError, ValueError, RecursionError):
            return None
        if not isinstance(manifest, dict) or manifest.get("format") != self.name:
            return None
        version = manifest.get("format_version")
        if not isinstance(version, int) or version > self.version:
            raise PanguDialogueError(
                f"{folder / self.manifest}: this {self.name} has format version {version}, and this release reads "
                f"up to {self.version}. Upgrade pangu-dialogue."
            )
        return manifest

    def check_writable(self, folder: Path) -> None:
        """Only an empty folder, or an earlier output of this kind with nothing added to it, may be replaced."""
        if not folder.exists():
            return
        if not folder.is_dir():
            raise OutputError(f"{folder}: this is a file, and a {self.name} needs a folder. Choose another path.")
        ours = (self.manifest, *self.entries) if self.read_manifest(folder) else ()
        ours += (beside(folder / self.manifest, "partial").name,)  # A kill during its first write leaves this.
        for path in folder.rglob("*"):
            name = path.relative_to(folder).as_posix()
            if path.name != ".DS_Store" and not any(fnmatchcase(name, pattern) for pattern in ours):
                raise OutputError(
                    f"{folder}: it already holds {name}, which is no part of a {self.name}. "
                    "Choose a new or empty folder."
                )

    @contextmanager
    def create(self, folder: Path) -> Iterator[Path]:
        """Yield a staging folder, which takes the place of `folder` if the block succeeds."""
        self.check_writable(folder)
        folder = folder.resolve()
        if Path.cwd().is_relative_to(folder):
            raise OutputError(f"{folder}: the working directory cannot be replaced. Name a folder inside it.")
        staging = beside(folder, "partial")
        with exclusive(folder):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                yield staging
                self.check_writable(folder)
                replace_folder(staging, folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)


def beside(folder: Path, purpose: str) -> Path:
    """A hidden sibling. Being on the same file system, it can be renamed into place."""
    return folder.with_name(f".{folder.name}.{purpose}")


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Refuse a second writer of the same folder."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    path = beside(folder, "lock")
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise OutputError(f"{folder}: another process is writing here. Wait, or choose another folder.") from None
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()


def replace_folder(finished: Path, folder: Path) -> None:
    outdated = beside(folder, "old")
    if folder.exists():
        shutil.rmtree(outdated, ignore_errors=True)
        folder.rename(outdated)
    finished.rename(folder)
    shutil.rmtree(outdated, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    partial = beside(path, "partial")
    # A file name that is not valid UTF-8 must not lose the report that quotes it.
    partial.write_text(text, encoding="utf-8", errors="replace")
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            digest.update(chunk)
    return digest.hexdigest()
