"""The interface of a container, and what the binary formats share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

from pangu_dialogue.data_pipeline.readers.frames import Frame, RawRecord, size_in_chars
from pangu_dialogue.data_pipeline.readers.limits import (
    MAX_RECORD_CHARS,
    expansion_error,
    expansion_limit,
    record_size_error,
)
from pangu_dialogue.data_pipeline.readers.sources import SourceFile
from pangu_dialogue.errors import CorpusError, first_line


class Container(ABC):
    """Cuts files of one format into frames. It is pickled and sent to worker processes."""

    @abstractmethod
    def frames(self, source: SourceFile) -> Iterator[Frame]: ...

    @property
    def names_splits(self) -> bool:
        """Whether the file itself assigns its records to splits, as JSON keys and sheet titles can."""
        return False

    @property
    def companions(self) -> Sequence[SourceFile]:
        """Other files that are read as part of this one."""
        return ()


class SizeBudget:
    """Limits how much text a file yields. xlsx and Parquet store a repeated text once, so a small file can be huge."""

    def __init__(self, source: SourceFile, file: IO[bytes]) -> None:
        self._source, self.chars_left = source, expansion_limit(file.seek(0, 2))

    def spend(self, raw: RawRecord, row: int) -> None:
        if (size := size_in_chars(raw)) > MAX_RECORD_CHARS:
            raise record_size_error(self._source, row)
        self.chars_left -= size
        if self.chars_left < 0:
            raise expansion_error(self._source)


@contextmanager
def reporting_damage(source: SourceFile, kind: str) -> Iterator[None]:
    try:
        yield
    except CorpusError:
        raise
    except Exception as error:  # openpyxl and pyarrow raise many kinds of error for a damaged file.
        raise CorpusError(
            f"{source}: it does not read as {kind} ({first_line(error)}). It may be cut short. Save it again."
        ) from None
