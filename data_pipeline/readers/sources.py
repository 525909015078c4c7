"""Find the files of an input (a file, an archive or a folder), name their splits and open their bytes."""

import gzip
import io
import lzma
import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

from pangu_dialogue.console import naming_path
from pangu_dialogue.data_pipeline.readers.limits import (
    EXPANSION_FLOOR_BYTES,
    MAX_ARCHIVE_MEMBERS,
    expansion_error,
    expansion_limit,
)
from pangu_dialogue.data_pipeline.readers.split_names import SPLIT_NAMES, decoded_name, split_in_name, splits_in_names
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, EXPORT_MANIFEST, FETCH_MANIFEST
from pangu_dialogue.errors import CorpusError, first_line
from pangu_dialogue.folders import explaining_full_disk

GZIP_MAGIC, ZIP_MAGIC = b"\x1f\x8b", b"PK\x03\x04"
# Files that come with a corpus but hold no dialogues. KdConv's kb_*.json and NaturalConv's documents are knowledge.
_NOT_CORPUS = re.compile(
    r"(readme|licen[cs]e|notice|changelog)(\..*)?|kb_(film|music|travel)\.json|document_(url_)?release\.json|dataset_infos?\.json"
    r"|thumbs\.db|desktop\.ini|~\$.*|.*\.(py|pyc|sh|ipynb|png|jpe?g|gif|pdf|html?|ya?ml|lock)",
    re.IGNORECASE,
)
_MANIFESTS = (FETCH_MANIFEST, EXPORT_MANIFEST)
_CLEAN_REPORT_FILES = frozenset((CLEAN_CORPUS.manifest, "report.html", "README.md", "dropped.jsonl", "cut.jsonl"))
_UTF8_FLAG = 0x800
_DAMAGE = (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


@dataclass(frozen=True)
class SourceFile:
    """One file, on disk or inside a zip archive."""

    path: Path
    member: str | None = None
    split: str | None = None

    def __str__(self) -> str:
        return str(self.path) if self.member is None else f"{self.path}/{self.member}"

    @cached_property
    def label(self) -> str:
        """Its path as text that can be written to JSON, even if the file's name is not valid UTF-8."""
        return str(self).encode(errors="replace").decode()

    @property
    def name(self) -> str:
        return PurePosixPath(str(self)).name

    @property
    def folder_name(self) -> str:
        return (self.path.absolute() / (self.member or "")).parent.name

    def sibling(self, name: str) -> "SourceFile | None":
        if self.member is None:
            path = self.path.with_name(name)
            return SourceFile(path) if path.is_file() else None
        member = str(PurePosixPath(self.member).with_name(name))
        with zipfile.ZipFile(self.path) as archive:
            return SourceFile(self.path, member) if member in _members(archive) else None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes, unpacked."""
        with naming_path(self), _reporting_damaged_archive(self), ExitStack() as stack:
            stream: Any
            if self.member is None:
                stream, packed_bytes = stack.enter_context(self.path.open("rb")), self.path.stat().st_size
            else:
                archive = stack.enter_context(zipfile.ZipFile(self.path))
                member = archive.NameToInfo.get(self.member) or _members(archive)[self.member]
                stream, packed_bytes = stack.enter_context(self._open_member(archive, member)), member.compress_size
            if stream.peek(2)[:2] == GZIP_MAGIC:
                unpacked = stack.enter_context(gzip.GzipFile(fileobj=stream))
                stream = io.BufferedReader(_BoundedGzip(unpacked, packed_bytes, str(self)))
            yield stream

    def first_bytes(self, count: int) -> bytes:
        """A gzip file is unpacked far beyond `count`, so that a decompression bomb is refused early."""
        with self.open() as stream:
            start = stream.read(count)
            if isinstance(getattr(stream, "raw", None), _BoundedGzip):
                for _ in range(EXPANSION_FLOOR_BYTES // 2**20 + 1):
                    stream.read(2**20)
        return start

    @contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """For formats that need random access. A compressed file is unpacked to a temporary file."""
        with self.open() as stream:
            if self.member is None and stream.seekable():
                yield stream
                return
            with tempfile.TemporaryFile() as copy:
                with explaining_full_disk(Path(tempfile.gettempdir()), "run it again, or set TMPDIR"):
                    shutil.copyfileobj(stream, copy)
                copy.seek(0)
                yield copy

    def _open_member(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return archive.open(member)
        except RuntimeError as error:  # A password, or a compression method that Python lacks.
            raise CorpusError(f"{self}: {first_line(error)}. Unpack the archive first.") from None
        except (OSError, ValueError) as error:  # An offset or a name in its directory is nonsense.
            raise zipfile.BadZipFile(error) from None


@contextmanager
def _reporting_damaged_archive(place: object, *other_errors: type[Exception]) -> Iterator[None]:
    errors: tuple[type[Exception], ...] = (*_DAMAGE, *other_errors)
    try:
        yield
    except errors as error:
        raise CorpusError(
            f"{place}: the archive is cut short or damaged ({first_line(error)}). Download it again."
        ) from None


class _BoundedGzip(io.RawIOBase):
    """A gzip file does not state its true size, so the limit is checked as it is unpacked."""

    def __init__(self, stream: gzip.GzipFile, packed_bytes: int, place: str) -> None:
        self._stream, self._packed_bytes, self._place = stream, packed_bytes, place

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        consumed = min(self._packed_bytes, cast(IO[bytes], self._stream.fileobj).tell())
        if self._stream.tell() > expansion_limit(consumed):
            raise expansion_error(self._place)
        return count


def check_expansion(archive: zipfile.ZipFile, place: object) -> None:
    members = archive.infolist()
    if len(members) > MAX_ARCHIVE_MEMBERS:
        raise CorpusError(f"{place}: it holds over {MAX_ARCHIVE_MEMBERS:,} files. Unpack it yourself.")
    # The archive's real size, since members can overstate theirs or overlap.
    packed_bytes = archive.fp.seek(0, os.SEEK_END) if archive.fp else 0
    if sum(member.file_size for member in members) > expansion_limit(packed_bytes):
        raise expansion_error(place)


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The files by name. Unless a flag says UTF-8, a name is in the encoding of the system that packed it."""
    members = {}
    for member in sorted(archive.infolist(), key=lambda member: member.filename):
        name = member.filename
        if not (name.isascii() or member.flag_bits & _UTF8_FLAG):
            with suppress(UnicodeError):
                name = decoded_name(name.encode("cp437"))
        # Some Windows programs write their own separator.
        members[name.replace("\\", "/")] = member
    return {name: member for name, member in members.items() if not name.endswith("/")}


def find_sources(path: Path) -> tuple[list[SourceFile], list[str]]:
    """The corpus files of an input in a fixed order, and the names of the other files that were passed over."""
    if not path.exists():
        raise CorpusError(f"{path}: no such file or folder. Check the path.")
    if path.is_file():
        # Only a part of a clean corpus takes its split from its folder. Another file may just happen to be in ~/dev.
        in_folder = SPLIT_NAMES.get(path.absolute().parent.name) if path.name.startswith("part-") else None
        return _sources_in_file(path, split_in_name(path.name, path, nearby=_names_in(path.parent)) or in_folder)
    if not path.is_dir():
        raise CorpusError(f"{path}: a corpus is read more than once, so it cannot be a pipe. Save it to a file.")
    sources: list[SourceFile] = []
    passed_over: list[str] = []
    folder_split = SPLIT_NAMES.get(path.resolve().name.lower())
    files = list(_walk(path))
    splits = _splits(path, [file.relative_to(path).parts for file in files if not _NOT_CORPUS.fullmatch(file.name)])
    for file in files:
        if _NOT_CORPUS.fullmatch(file.name):
            passed_over.append(str(file))
            continue
        found, others = _sources_in_file(file, splits[file.relative_to(path).parts] or folder_split)
        sources += found
        passed_over += others
    return sources, passed_over


def _names_in(folder: Path) -> Iterator[str]:
    with suppress(OSError):
        yield from (entry.name for entry in folder.iterdir())


def _splits(root: Path, files: Sequence[tuple[str, ...]]) -> dict[tuple[str, ...], str | None]:
    """The split of each path under `root`: that of its own name, or else of the nearest folder that names one."""
    folders: defaultdict[tuple[str, ...], set[str]] = defaultdict(set)
    for parts in files:
        for depth, name in enumerate(parts):
            folders[parts[:depth]].add(name)
    splits: dict[tuple[str, ...], str | None] = {(): None}
    for folder, names in folders.items():
        for name, split in splits_in_names(names, f"{root.joinpath(*folder)}/").items():
            splits[*folder, name] = split or splits[folder]
    return splits


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__")


def _walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:
        return
    report_files = _CLEAN_REPORT_FILES if CLEAN_CORPUS.read_manifest(folder) else frozenset()
    for entry in sorted(folder.iterdir()):
        if _is_hidden(entry.name) or entry.name in report_files or entry.name in _MANIFESTS:
            continue
        if entry.is_dir():
            yield from _walk(entry, ancestors | {real})
        elif entry.is_file():
            yield entry
        else:
            raise CorpusError(f"{entry}: this is a broken link or a special file. Mend it or move it away.")


def _sources_in_file(path: Path, split: str | None) -> tuple[list[SourceFile], list[str]]:
    """The file itself, or the members of a zip archive. Also returns the members that were passed over."""
    with naming_path(path), path.open("rb") as file:
        if file.read(4) != ZIP_MAGIC:
            return [SourceFile(path, split=split)], []
    with _reporting_damaged_archive(path, ValueError, NotImplementedError, OSError):
        archive = zipfile.ZipFile(path)
    with archive:
        check_expansion(archive, path)
        names = list(_members(archive))
    if "[Content_Types].xml" in names:  # An Office file is a zip archive too.
        return [SourceFile(path, split=split)], []
    wanted, passed_over = {}, []
    for name in names:
        parts = PurePosixPath(name).parts
        if not parts or any(map(_is_hidden, parts)):
            continue
        if parts[-1] in _CLEAN_REPORT_FILES and name.removesuffix(parts[-1]) + CLEAN_CORPUS.manifest in names:
            continue
        if _NOT_CORPUS.fullmatch(parts[-1]) or parts[-1] in (CLEAN_CORPUS.manifest, *_MANIFESTS):
            passed_over.append(f"{path}/{name}")
        else:
            wanted[name] = parts
    splits = _splits(path, list(wanted.values()))
    return [SourceFile(path, name, splits[parts] or split) for name, parts in wanted.items()], passed_over
