"""Bad records are counted and located, and reading goes on until there are too many."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pangu_dialogue.console import warn
from pangu_dialogue.errors import CorpusError

# The share is taken of at least this many records, so that one slip does not stop a short file.
_SHARE_FLOOR = 100
_CHECK_FROM = 10_000
_LOCATED = 100


@dataclass
class BadRecords:
    """The tally of one file."""

    place: str
    max_share: float
    count: int = 0
    located: list[tuple[int, str]] = field(default_factory=list)

    def add(self, line: int, cause: str) -> None:
        self.count += 1
        if len(self.located) < _LOCATED:
            self.located.append((line, cause))

    def check_so_far(self, read: int) -> None:
        if self.count > self.max_share * max(read, _CHECK_FROM):
            raise self._too_many(read)

    def finish(self, read: int, say: Callable[[str], None] = warn) -> None:
        if not self.count:
            return
        if self.count > self.max_share * max(read, _SHARE_FLOOR) or self.count == read:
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
