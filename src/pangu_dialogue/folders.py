"""Output folders that appear complete or not at all, record their format's version, and are not replaced by mistake."""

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
# What macOS and Windows leave in a folder that has only been looked at.
_LITTER = (".DS_Store", "Thumbs.db")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_folder() -> Path:
    """The user's cache folder for this package. On Linux it is ~/.cache/pangu-dialogue, or under XDG_CACHE_HOME."""
    return platformdirs.user_cache_path("pangu-dialogue", appauthor=False)


def unchanged(manifest: Manifest) -> Manifest:
    """The migration to a version that only adds optional things."""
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
        """In the present version. None if the folder is not of this kind; an error if a later release wrote it."""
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
        # Its parent's permissions would let it be renamed away, and root's would allow anything.
        if not (folder.stat().st_mode & stat.S_IWUSR and os.access(folder, os.W_OK)):
            raise OutputError(f"{folder}: it is read-only. Choose another folder, or make it writable.")
        if not self.read_manifest(folder):
            half_written = beside(folder / self.manifest, "partial")  # A kill during its first write leaves this.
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

        `inputs` is JSON, with a Path for each file. Files count by their place, so that a mended one can be run again.
        """
        for path in _paths_in(inputs):
            check_outside(folder, path)
        self.check_writable(folder)
        if not overwrite and self.read_manifest(folder) and (loss := _loss_in_replacing(folder, inputs)):
            raise OutputError(f"{folder}: this {self.name} {loss}. {instead}, or pass --overwrite.")

    @contextmanager
    def create(self, folder: Path, inputs: Any = (), *, overwrite: bool = False) -> Iterator[Path]:
        """Yield a staging folder, which takes the place of `folder` if the block succeeds."""
        self.check_replaceable(folder, inputs, overwrite=overwrite)
        folder = folder.resolve()
        if Path.cwd().is_relative_to(folder):
            raise OutputError(f"{folder}: the working directory cannot be replaced. Name a folder inside it.")
        staging = beside(folder, "partial")
        with explaining_full_disk(folder), exclusive(folder):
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
    return sorted(path for path in found if path.name not in _LITTER)


def _checksums(folder: Path) -> dict[str, str | None]:
    return {
        path.relative_to(folder).as_posix(): file_checksum(path) if path.is_file() else None
        for path in _files_in(folder)
        if path != folder / CHECKSUMS.manifest
    }


def _inputs_digest(folder: Path, inputs: Any) -> str:
    """A hash, since a folder may be shared. Paths are relative to it, so that a project can move as a whole."""
    return json_digest(inputs, default=lambda path: os.path.relpath(path.resolve(), folder.resolve()))


def _loss_in_replacing(folder: Path, inputs: Any) -> str | None:
    written = CHECKSUMS.read_manifest(folder)
    if written is None:
        return "does not record what it came from, so it may be another's result"
    if written.get("inputs") != _inputs_digest(folder, inputs):
        return "came from other inputs"
    return change_since_written(folder)


def change_since_written(folder: Path) -> str | None:
    """None if there is none, or if the folder has no checksums."""
    if (written := CHECKSUMS.read_manifest(folder)) is None:
        return None
    then, now = written.get("files", {}), _checksums(folder)
    for name, _ in sorted(then.items() ^ now.items(), key=lambda entry: entry[0]):
        change = "added" if name not in then else "removed" if name not in now else "edited"
        return f"has been changed since it was written: {name} was {change}"
    return None


def lacks_checksums(folder: Path) -> bool:
    """True of what an earlier release wrote, where nothing shows whether the user has changed it."""
    return folder.is_dir() and CHECKSUMS.read_manifest(folder) is None


def set_aside(folder: Path, suffix: str) -> None:
    aside = folder.rename(unused_path(folder.with_name(f"{folder.name}-{suffix}")))
    notice(f"The earlier {folder.name} is kept in {aside}")


@contextmanager
def explaining_full_disk(folder: Path, then: str = "run the same command again") -> Iterator[None]:
    """A failed write reports no path of its own."""
    try:
        with naming_path(folder):
            yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OutputError(
            f"{folder}: there is no room to write here ({os.strerror(error.errno)}). Make room, and {then}."
        ) from None


def beside(folder: Path, purpose: str) -> Path:
    """A hidden sibling. Being on the same file system, it can be renamed into place."""
    return folder.with_name(f".{folder.name}.{purpose}")


def unused_path(path: Path) -> Path:
    """The path itself, or else the first free one with a number before its suffix."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(each for each in chain([path], numbered) if not os.path.lexists(each))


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


def json_digest(value: Any, default: Callable[[Any], Any] | None = None) -> str:
    """A hash of explicit values. One of a `repr` would change whenever a class or a field is renamed."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=default).encode())
