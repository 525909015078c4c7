"""Corpus statistics. Lengths are kept as counts, so that the statistics of shards can be added together."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

_BATCH_RECORDS = 500
_BIN_STARTS = (0, 1, 2, 3, 4, 5, 7, 9, 13, 17, 25, 33, 49, 65, 129, 257, 513, 1025)


@dataclass
class Lengths:
    turn_chars: Counter[int] = field(default_factory=Counter)
    turn_counts: Counter[int] = field(default_factory=Counter)
    document_chars: Counter[int] = field(default_factory=Counter)

    def add(self, other: "Lengths") -> None:
        self.turn_chars.update(other.turn_chars)
        self.turn_counts.update(other.turn_counts)
        self.document_chars.update(other.document_chars)

    def summary(self) -> dict[str, Any]:
        return {
            "dialogues": self.turn_counts.total(),
            "documents": self.document_chars.total(),
            "turns": self.turn_chars.total(),
            "characters": _sum(self.turn_chars) + _sum(self.document_chars),
            "turn_length": _min_mean_max(self.turn_chars),
            "turns_per_dialogue": _min_mean_max(self.turn_counts),
        }


class CorpusStats:
    """Lengths for each source."""

    def __init__(self) -> None:
        self._sources: defaultdict[str, Lengths] = defaultdict(Lengths)

    def add_stored(self, records: Iterable[dict[str, Any]]) -> None:
        """Count records in the clean corpus's layout, a batch at a time."""
        for source, group in groupby(records, key=itemgetter("source")):
            lengths = self._sources[source]
            while batch := list(islice(group, _BATCH_RECORDS)):
                dialogues = [record["turns"] for record in batch if "turns" in record]
                lengths.turn_counts.update(map(len, dialogues))
                lengths.turn_chars.update(map(len, chain.from_iterable(dialogues)))
                lengths.document_chars.update(len(record["text"]) for record in batch if "text" in record)

    def add(self, other: "CorpusStats") -> None:
        for source, lengths in other._sources.items():
            self._sources[source].add(lengths)

    def overall(self) -> Lengths:
        whole = Lengths()
        for lengths in self._sources.values():
            whole.add(lengths)
        return whole

    def summary(self) -> dict[str, dict[str, Any]]:
        return {source: lengths.summary() for source, lengths in self._sources.items()}


def _sum(counts: Counter[int]) -> int:
    return sum(value * times for value, times in counts.items())


def _min_mean_max(counts: Counter[int]) -> dict[str, float] | None:
    return {"min": min(counts), "mean": round(_sum(counts) / counts.total(), 2), "max": max(counts)} if counts else None


def histogram(counts: Counter[int]) -> list[tuple[str, int]]:
    """(label, count) for each bin from the smallest value to the largest. Bins get wider as the values grow."""
    if not counts:
        return []
    bins = []
    for start, following in zip(_BIN_STARTS, (*_BIN_STARTS[1:], max(counts) + 1), strict=True):
        if following > min(counts) and start <= max(counts):
            label = str(start) if following - start == 1 else f"{start}–{following - 1}"
            bins.append((label, sum(times for value, times in counts.items() if start <= value < following)))
    return bins
