"""The readers' entry point: an INPUT of the command line (a file, an archive or a folder), and its splits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pangu_dialogue.console import warn_once
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, BadRecords, SkippedRecord
from pangu_dialogue.data_pipeline.readers.corpus_file import CorpusFile
from pangu_dialogue.data_pipeline.readers.detection.detect import detect
from pangu_dialogue.data_pipeline.readers.fingerprints import PREFIX, fingerprint_of, version_1_fingerprint
from pangu_dialogue.data_pipeline.readers.frames import RawRecord
from pangu_dialogue.data_pipeline.readers.options import DETECT, ReadOptions
from pangu_dialogue.data_pipeline.readers.sources import SourceFile, find_sources
from pangu_dialogue.data_pipeline.readers.split_names import SPLIT_NAMES
from pangu_dialogue.data_pipeline.records import TEST, TRAIN, VALID, Record
from pangu_dialogue.errors import CorpusError, OutputError
from pangu_dialogue.folders import check_outside


def _detect_all(sources: Sequence[SourceFile], input_name: str, options: ReadOptions) -> list[CorpusFile]:
    detected: dict[str, CorpusFile] = {}
    refused: dict[str, CorpusError] = {}
    for source in sources:
        try:
            if file := detect(source, input_name, options):
                detected[str(file.source)] = file
        except CorpusError as error:
            refused[str(source)] = error
    # A file that is read as part of another need not make sense alone.
    companions = {str(other) for file in detected.values() for other in file.container.companions}
    for place, refusal in refused.items():
        if place not in companions:
            raise refusal
    return [file for place, file in detected.items() if place not in companions]


def check_output_apart(out: Path, inputs: Iterable[Path]) -> None:
    for path in inputs:
        check_outside(out, path)
        if out.resolve().is_relative_to(path.resolve()):
            raise OutputError(f"{out}: it lies inside the input {path}, which would grow. Choose another --out.")


class Input:
    """A corpus. Its files' formats are detected here, and their records are read by iterating a Selection.

    `passed_over` lists the files that are not corpus files, such as READMEs.
    """

    def __init__(self, path: Path, options: ReadOptions = DETECT) -> None:
        self.path, self.options = path, options
        sources, self.passed_over = find_sources(path)
        self.files = _detect_all(sources, self.name, options)
        if not self.files:
            raise CorpusError(f"{path}: the corpus is empty. Give a file or a folder that holds dialogues.")

    @property
    def name(self) -> str:
        name = self.path.resolve().name
        name = name if self.path.is_dir() else name.partition(".")[0]
        return name.encode(errors="replace").decode() or "corpus"

    @cached_property
    def splits(self) -> set[str | None]:
        return {split for file in self.files for split in file.splits()}

    @property
    def is_split(self) -> bool:
        """False for a plain file, a split's own folder, and a folder whose files name no split."""
        if self.splits == {None}:
            return False
        is_one_file = len(self.files) == 1 and self.path.is_file() and not self.files[0].container.names_splits
        return not (is_one_file or (len(self.splits) == 1 and self.path.resolve().name.lower() in SPLIT_NAMES))

    def has(self, split: str) -> bool:
        return self.is_split and split in {name or TRAIN for name in self.splits}

    def for_training(self) -> "Selection":
        """The train split, or the valid split if there is none. Never the test split."""
        if not self.is_split:
            return Selection(self, None)
        for split in (TRAIN, VALID):
            if self.has(split):
                return Selection(self, split)
        raise CorpusError(f"{self.path}: it has only a test split, which is never trained on. Give training data.")

    def for_validation(self) -> "Selection":
        return self._held_out(VALID)

    def for_evaluation(self) -> "Selection":
        return self._held_out(TEST)

    def _held_out(self, split: str) -> "Selection":
        if not self.is_split:
            return Selection(self, None)
        if not self.has(split):
            raise CorpusError(
                f"{self.path}: it has no {split} split. Make one with `data clean --holdout 0.05`, "
                "or name the file or the split's own folder to use it as it is."
            )
        return Selection(self, split)


@dataclass(frozen=True)
class Selection:
    """One split of an input, or all of it if `split` is None. Iterate over it to read the records."""

    input: Input
    split: str | None

    def __str__(self) -> str:
        return str(self.input.path) if self.split is None else f"{self.input.path} ({self.split} split)"

    def _includes(self, split: str | None) -> bool:
        return self.split is None or self.split == (split or TRAIN)

    def _files(self) -> list[CorpusFile]:
        return [file for file in self.input.files if file.container.names_splits or self._includes(file.source.split)]

    def _raw_records(self, file: CorpusFile) -> Iterator[tuple[int, RawRecord]]:
        return ((line, raw) for line, split, raw in file.frames() if self._includes(split or file.source.split))

    def __iter__(self) -> Iterator[Record]:
        for file in self._files():
            bad = BadRecords(str(file.source), self.input.options.max_bad_share)
            read, skipped = 0, Counter[str]()
            for line, raw in self._raw_records(file):
                read += 1
                try:
                    yield from file.parse(raw)
                except SkippedRecord as reason:
                    skipped[str(reason)] += 1
                except BadRecord as error:
                    bad.add(line, str(error))
                    bad.check_so_far(read)
            bad.finish(read, warn_once)
            if skipped:
                part = f" ({self.split} split)" if self.split and file.container.names_splits else ""
                reasons = ", ".join(f"{reason} {count:,}" for reason, count in skipped.most_common())
                warn_once(f"{file.source}{part}: left out {skipped.total():,} of {read:,} records: {reasons}.")

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of(self)

    def matches(self, stored: str) -> bool:
        """Whether this is the data behind a fingerprint that any release has stored."""
        return stored == (self.fingerprint if stored.startswith(PREFIX) else self.version_1_fingerprint)

    @cached_property
    def version_1_fingerprint(self) -> str:
        return version_1_fingerprint((file, (raw for _, raw in self._raw_records(file))) for file in self._files())
