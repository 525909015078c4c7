"""Try a container and a layout on a file's first records. Detection picks the pair that parses the most."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.containers.base import Container
from pangu_dialogue.data_pipeline.readers.frames import Frame, RawRecord
from pangu_dialogue.data_pipeline.readers.layouts.base import Layout
from pangu_dialogue.errors import CorpusError

SAMPLE_RECORDS = 200


class Candidate(NamedTuple):
    """One way to read a file. `num_parsed` counts the frames of the sample that fit the layout."""

    container: Container
    layout: Layout
    sample: Sequence[Frame]
    num_parsed: int

    @property
    def fits_most(self) -> bool:
        return self.num_parsed >= max(1, len(self.sample) / 2)

    @property
    def texts(self) -> list[tuple[int, str]]:
        """The line number and the text of each frame in the sample of a text file."""
        return [(line, raw) for line, _, raw in self.sample if isinstance(raw, str)]


def take_sample(frames: Iterable[Frame]) -> list[Frame]:
    """The first frames, up to any error. The error is reported later, when the file is read in full."""
    sample: list[Frame] = []
    with suppress(CorpusError):
        sample.extend(islice(frames, SAMPLE_RECORDS))
    return sample


def parse_error(layout: Layout, raw: RawRecord) -> str | None:
    """Why the record does not fit the layout, or None if it does."""
    try:
        layout.read(raw)
    except BadRecord as error:
        return str(error)
    except SkippedRecord:
        pass
    return None


def try_layout(container: Container, layout: Layout, sample: Sequence[Frame]) -> Candidate:
    return Candidate(container, layout, sample, sum(parse_error(layout, raw) is None for _, _, raw in sample))


def best_of(candidates: Iterable[Candidate]) -> Candidate:
    """In a tie, the earliest wins."""
    return max(candidates, key=lambda candidate: candidate.num_parsed)
