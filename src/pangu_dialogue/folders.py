"""Write output folders safely.

A folder is written under a hidden name and renamed when it is complete. Its manifest records the format's version. Its
checksums show whether the user has changed it, so that it is not overwritten by mistake.
"""

import errno
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

import platformdirs
import xxhash
from filelock import FileLock, Timeout

from pangu_dialogue.console import naming_path, notice
from pangu_dialogue.errors import OutputError, PanguDialogueError

Manifest = dict[str, Any]
# macOS and Windows create these when a folder is viewed, so they do not count as changes.
_OS_METADATA_FILES = (".DS_Store", "Thumbs.db")
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_folder() -> Path:
    """The user's cache folder for this package. On Linux it is ~/.cache/pangu-dialogue, or under XDG_CACHE_HOME."""
    return platformdirs.user_cache_path("pangu-dialogue", appauthor=False)


def unchanged(manifest: Manifest) -> Manifest:
    """A migration that changes nothing, for a version that only adds optional fields."""
    return manifest


@dataclass(frozen=True)
class FolderKind:
    """A stored format: what it is called, the JSON file that records its version, and how to read older versions.

    The first of `migrations` turns a manifest of version 1 into one of version 2, and so on.
    """

    name: str
    manifest: str
    migrations: Sequence[Callable[[Manifest], Manifest]] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def write_manifest(self, folder: Path, contents: Mapping[str, Any]) -> None:
        write_json(folder / self.manifest, {"format": self.name, "format_version": self.version, **contents})

    def read_manifest(self, folder: Path) -> Manifest | None:
        """The manifest, migrated to the current version, or None if the folder is not of this kind."""
        try:
            manifest = json.loads((folder / self.manifest).read_bytes())
        except (OSError, ValueError, RecursionError):
            return None
        if not isinstance(manifest, dict) or manifest.get("format") != self.name:
            return None
        version = manifest.get("format_version")
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise PanguDialogueError(
                f"{folder / self.manifest}: this {self.name} has format version {version}, and this release reads "
                f"up to {self.version}. Upgrade pangu-dialogue."
            )
        for migrate in self.migrations[version - 1 :]:
            manifest = migrate(manifest)
        return {**manifest, "format_version": self.version}

    def check_writable(self, folder: Path) -> None:
        """The folder must be new, empty or of this kind, and not read-only."""
        if not folder.exists():
            return
        if not folder.is_dir():
            raise OutputError(f"{folder}: this is a file, and a {self.name} needs a folder. Choose another path.")
        # Replacing a folder only needs permission on its parent, and root needs none, so check the mode explicitly.
        if not (folder.stat().st_mode & stat.S_IWUSR and os.access(folder, os.W_OK)):
            raise OutputError(f"{folder}: it is read-only. Choose another folder, or make it writable.")
        if not self.read_manifest(folder):
            half_written = beside(folder / self.manifest, "partial")  # Left by a kill during the first write.
            for path in sorted(_files_in(folder), key=lambda path: path.name.startswith(".")):
                if path != half_written:
                    raise OutputError(
                        f"{folder}: it already holds {path.relative_to(folder)}, and is not a {self.name}. "
                        "Choose a new or empty folder."
                    )

    def check_replaceable(
        self, folder: Path, inputs: Any = (), *, overwrite: bool = False, instead: str = "Choose another folder"
    ) -> None:
        """Without `overwrite`, an earlier output is replaced only if it came from the same inputs and is unchanged.

        `inputs` is a JSON-like value with a Path for each input file. Files are compared by path and not by content, so
        the same command works again after the user has corrected one.
        """
        for path in _paths_in(inputs):
            check_outside(folder, path)
        self.check_writable(folder)
        if not overwrite and self.read_manifest(folder) and (reason := _reason_not_to_replace(folder, inputs)):
            raise OutputError(f"{folder}: this {self.name} {reason}. {instead}, or pass --overwrite.")

    @contextmanager
    def create(self, folder: Path, inputs: Any = (), *, overwrite: bool = False) -> Iterator[Path]:
        """Yield a staging folder, which takes the place of `folder` if the block succeeds."""
        self.check_replaceable(folder, inputs, overwrite=overwrite)
        folder = folder.resolve()
        if Path.cwd().is_relative_to(folder):
            raise OutputError(f"{folder}: the working directory cannot be replaced. Name a folder inside it.")
        staging = beside(folder, "partial")
        with explaining_full_disk(folder), lock_folder(folder):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                yield staging
                written = {"inputs": _inputs_digest(folder, inputs), "files": _checksums(staging)}
                CHECKSUMS.write_manifest(staging, written)
                self.check_replaceable(folder, inputs, overwrite=overwrite)
                replace_folder(staging, folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)


CHECKSUMS = FolderKind("list of checksums", ".checksums.json")


def check_outside(folder: Path, path: Path) -> None:
    if path.resolve().is_relative_to(folder.resolve()):
        raise OutputError(f"{folder}: writing here would replace the input {path}. Choose another --out.")


def _paths_in(inputs: Any) -> list[Path]:
    paths: list[Path] = []
    json.dumps(inputs, default=paths.append)
    return paths


def _files_in(folder: Path) -> list[Path]:
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path for path in found if path.name not in _OS_METADATA_FILES)


def _checksums(folder: Path) -> dict[str, str | None]:
    return {
        path.relative_to(folder).as_posix(): file_checksum(path) if path.is_file() else None
        for path in _files_in(folder)
        if path != folder / CHECKSUMS.manifest
    }


def _inputs_digest(folder: Path, inputs: Any) -> str:
    """Hashed, so that a shared folder reveals no paths. They are relative, so that a whole project can be moved."""
    return json_digest(inputs, default=lambda path: os.path.relpath(path.resolve(), folder.resolve()))


def _reason_not_to_replace(folder: Path, inputs: Any) -> str | None:
    written = CHECKSUMS.read_manifest(folder)
    if written is None:
        return "does not record what it came from, so it may be another's result"
    if written.get("inputs") != _inputs_digest(folder, inputs):
        return "came from other inputs"
    return change_since_written(folder)


def change_since_written(folder: Path) -> str | None:
    """Describe the first changed file. None if nothing has changed, or if the folder has no checksums."""
    if (written := CHECKSUMS.read_manifest(folder)) is None:
        return None
    recorded, current = written.get("files", {}), _checksums(folder)
    for name, _ in sorted(recorded.items() ^ current.items(), key=lambda entry: entry[0]):
        change = "added" if name not in recorded else "removed" if name not in current else "edited"
        return f"has been changed since it was written: {name} was {change}"
    return None


def lacks_checksums(folder: Path) -> bool:
    """True for a folder from an earlier release. There is no way to tell whether the user has changed it."""
    return folder.is_dir() and CHECKSUMS.read_manifest(folder) is None


def set_aside(folder: Path, suffix: str) -> None:
    """Rename the folder to a backup, and tell the user."""
    aside = folder.rename(unused_path(folder.with_name(f"{folder.name}-{suffix}")))
    notice(f"The earlier {folder.name} is kept in {aside}")


@contextmanager
def explaining_full_disk(folder: Path, then: str = "run the same command again") -> Iterator[None]:
    """Turn a full disk into an OutputError that names the folder. The OSError of a write has no path."""
    try:
        with naming_path(folder):
            yield
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        raise OutputError(
            f"{folder}: there is no room to write here ({os.strerror(error.errno)}). Make room, and {then}."
        ) from None


def beside(folder: Path, purpose: str) -> Path:
    """A hidden path next to `folder`. It is on the same file system, so it can be renamed into place."""
    return folder.with_name(f".{folder.name}.{purpose}")


def unused_path(path: Path) -> Path:
    """The path itself, or else the first free one with a number before its suffix."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(candidate for candidate in chain([path], numbered) if not os.path.lexists(candidate))


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Lock the folder. Raises OutputError if another process is writing it."""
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
    """Write the file atomically."""
    partial = beside(path, "partial")
    # A report may quote a file name that is not valid UTF-8, and must still be written.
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


def json_digest(value: Any, default: Callable[[Any], Any] | None = None) -> str:
    """A stable hash of a JSON value. Unlike a hash of a `repr`, it survives renaming a class or a field."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=default).encode())
