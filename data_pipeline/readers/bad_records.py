"""Records that cannot be used. They are counted and reported, and reading continues unless there are too many."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pangu_dialogue.console import warn
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.errors import CorpusError

# The share of bad records is computed as if at least this many had been read, so that one mistake does not stop a short
# file, and a few at the start do not stop a long one.
_MIN_RECORDS_AT_END, _MIN_RECORDS_MIDWAY = 100, 10_000
_MAX_LOCATED = 100


class BadRecord(Exception):
    """The record is malformed, or does not fit the layout. The message says how."""


class SkippedRecord(Exception):
    """The record is well formed but must not be trained on. The message is the reason that reports count it under.

    If only its reply is unusable, `context` has the turns before it. In a test split, they are kept out of training.
    """

    def __init__(self, reason: str, context: Conversation | None = None) -> None:
        super().__init__(reason)
        self.context = context
        self.id: str | None = None


@dataclass
class BadRecords:
    """Counts the bad records of one file. `located` has the line and the cause of the first ones."""

    place: str
    max_share: float
    count: int = 0
    located: list[tuple[int, str]] = field(default_factory=list)

    def add(self, line: int, cause: str) -> None:
        self.count += 1
        if len(self.located) < _MAX_LOCATED:
            self.located.append((line, cause))

    def check_so_far(self, read: int) -> None:
        if self.count > self.max_share * max(read, _MIN_RECORDS_MIDWAY):
            raise self._too_many(read)

    def finish(self, read: int, say: Callable[[str], None] = warn) -> None:
        """Raise if too many of the `read` records were bad, and otherwise report them."""
        if not self.count:
            return
        if self.count > self.max_share * max(read, _MIN_RECORDS_AT_END) or self.count == read:
            raise self._too_many(read)
        for line, cause in self.located[:3]:
            say(f"{self.place}:{line}: skipped a record: {cause}.")
        if self.count > 3:
            say(f"{self.place}: skipped {self.count:,} bad records in all.")

    def _too_many(self, read: int) -> CorpusError:
        line, cause = self.located[0]
        return CorpusError(
            f"{self.place}:{line}: {cause}. With {self.count:,} bad records among {read:,}, the file may be misread. "
            "Mend it, or run `data clean` with --format, --encoding or a higher --max-bad-share."
        )
