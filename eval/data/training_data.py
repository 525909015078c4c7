"""What a model was trained on, as a baseline and as a check for copying and for leaked test items."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pangu_dialogue.console import ProgressBar, warn
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input, Selection
from pangu_dialogue.data_pipeline.records import content_hash
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.data_pipeline.splits import validation_hashes
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.eval.backends.base import System
from pangu_dialogue.eval.backends.local import LocalModel
from pangu_dialogue.eval.data.items import Item, seeded_hash
from pangu_dialogue.model.io.lineage import read_lineage, recorded_selection
from pangu_dialogue.model.retrieval.tfidf import TfidfRetriever

_MOST_INDEXED_PAIRS = 200_000


class Source(NamedTuple):
    """`holdout` is the share of its dialogues that validation took."""

    selection: Selection
    holdout: float = 0.0

    def dialogues(self, *, held_out: bool = False) -> Iterator[Conversation]:
        held = self._held_hashes() if self.holdout else ()
        for record in self.selection:
            if isinstance(record, Conversation) and (bool(held) and content_hash(record) in held) == held_out:
                yield record

    def _held_hashes(self) -> set[int]:
        records = np.fromiter(((content_hash(each), each.train_only) for each in self.selection), dtype="u8,?")
        return set(validation_hashes(records["f0"], records["f1"], self.holdout).tolist())


def recorded_sources(entries: Iterable[Mapping[str, Any]], option: str) -> list[Source]:
    """From a model's lineage. Data that has moved or changed is left out, with a warning."""
    sources = []
    for entry in {entry["fingerprint"]: entry for entry in entries}.values():
        try:
            selection = recorded_selection(entry)
        except (CorpusError, OSError) as error:
            warn(f"Some of the model's own data is left out. {error} {option} can name where it is now.")
        else:
            sources.append(Source(selection, entry["holdout"]))
    return sources


def validation_dialogues(place: str, option: str) -> Iterator[Conversation]:
    """What the last stage of a model's training validated on."""
    stage = (read_lineage(place) or [{}])[-1]
    for source in recorded_sources(stage.get("valid", ()), option):
        yield from source.dialogues()
    for source in recorded_sources((entry for entry in stage.get("data", ()) if entry["holdout"]), option):
        yield from source.dialogues(held_out=True)


def training_sources(system: System, named: Sequence[Path]) -> list[Source]:
    if named or not isinstance(system, LocalModel):
        return [Source(Input(path).for_training()) for path in named]
    return recorded_sources(
        (entry for stage in read_lineage(system.place) for entry in stage.get("data", ())), "--train"
    )


class TrainingOverlap(NamedTuple):
    """`turns` and `pairs` hold the match_keys that were both asked about and found."""

    turns: set[str]
    pairs: set[tuple[str, str]]
    retrieved: list[str]
    retrieval_turns: dict[str, int]

    def holds(self, item: Item) -> bool:
        return not self.pairs.isdisjoint(_pairs_of(item))


def _pairs_of(item: Item) -> list[tuple[str, str]]:
    return [(match_key(item.context.turns[-1]), match_key(reply)) for reply in (item.reference, *item.other_references)]


def overlap_with(sources: Sequence[Source], items: Sequence[Item], replies: Iterable[str]) -> TrainingOverlap | None:
    """In one pass, and in bounded memory. None if there are no dialogues."""
    asked_turns, asked_pairs = set(map(match_key, replies)), {pair for item in items for pair in _pairs_of(item)}
    turns, pairs = set[str](), set[tuple[str, str]]()
    counts = {"all": 0}

    def exchanges(progress: ProgressBar) -> Iterator[tuple[str, str]]:
        for dialogue in progress.counting(each for source in sources for each in source.dialogues()):
            merged = dialogue.merged()
            said, replies = merged.turns, merged.replies()
            match_keys = list(map(match_key, said))
            turns.update(asked_turns.intersection(match_keys))
            pairs.update(asked_pairs.intersection((match_keys[at - 1], match_keys[at]) for at in replies))
            counts["all"] += len(replies)
            yield from ((said[at - 1], said[at]) for at in replies if said[at - 1])

    with ProgressBar("Reading the training data", None, "dialogues") as progress:
        indexed = heapq.nsmallest(_MOST_INDEXED_PAIRS, exchanges(progress), key=lambda pair: seeded_hash(0, *pair))
    if not indexed:
        return None
    nearest = TfidfRetriever([said for said, _ in indexed]).nearest([item.context.turns[-1] for item in items])
    return TrainingOverlap(turns, pairs, [indexed[at][1] for at in nearest], counts | {"searched": len(indexed)})
