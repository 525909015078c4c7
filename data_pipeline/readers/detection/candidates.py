"""Trying a layout on a file's first records, which is how layouts are told apart."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from pangu_dialogue.data_pipeline.readers.containers.lines import Frame
from pangu_dialogue.data_pipeline.readers.corpus_file import Container
from pangu_dialogue.data_pipeline.readers.layouts.base import BadRecord, Layout, Unwanted
from pangu_dialogue.errors import CorpusError

SAMPLE_RECORDS = 200


class Reading(NamedTuple):
    """One way to read a file, and how many of its first records that way makes sense of."""

    container: Container
    layout: Layout
    sample: list[Frame]
    understood: int

    @property
    def fits_most(self) -> bool:
        return self.understood >= max(1, len(self.sample) / 2)


def take_sample(frames: Iterable[Frame]) -> list[Frame]:
    """The first frames, up to the first fault. A fault is reported when the file is read in full."""
    sample: list[Frame] = []
    with suppress(CorpusError):
        sample.extend(islice(frames, SAMPLE_RECORDS))
    return sample


def fault_of(layout: Layout, text: str) -> str | None:
    try:
        layout.read(text)
    except BadRecord as error:
        return str(error)
    except Unwanted:
        pass
    return None


def try_layout(container: Container, layout: Layout, sample: list[Frame]) -> Reading:
    return Reading(container, layout, sample, sum(fault_of(layout, text) is None for _, _, text in sample))
