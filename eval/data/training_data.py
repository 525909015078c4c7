"""A model's training data, used for the retrieval baseline and to detect copied replies and leaked test items."""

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
from pangu_dialogue.eval.data.items import Item, seeded_hash
from pangu_dialogue.model.io.lineage import Stage, recorded_selection
from pangu_dialogue.model.retrieval.tfidf import TfidfRetriever

_MAX_INDEXED_PAIRS = 200_000


class TrainingCorpus(NamedTuple):
    """`holdout` is the share of the dialogues that the trainer kept back for validation."""

    selection: Selection
    holdout: float = 0.0

    def dialogues(self, *, held_out: bool = False) -> Iterator[Conversation]:
        """Yield the dialogues that were trained on, or with `held_out` the ones that were kept back."""
        held = self._held_hashes() if self.holdout else ()
        for record in self.selection:
            if isinstance(record, Conversation) and (bool(held) and content_hash(record) in held) == held_out:
                yield record

    def _held_hashes(self) -> set[int]:
        rows = ((content_hash(record), record.train_only) for record in self.selection)
        table = np.fromiter(rows, dtype=[("hash", np.uint64), ("train_only", np.bool_)])
        return set(validation_hashes(table["hash"], table["train_only"], self.holdout).tolist())


def _recorded_corpora(entries: Iterable[Mapping[str, Any]], option: str) -> list[TrainingCorpus]:
    """Open entries of a model's lineage. Data that has moved or changed is skipped, with a warning to use `option`."""
    corpora = []
    for entry in {entry["fingerprint"]: entry for entry in entries}.values():
        try:
            selection = recorded_selection(entry)
        except (CorpusError, OSError) as error:
            warn(f"Some of the model's own data is left out. {error} {option} can name where it is now.")
        else:
            corpora.append(TrainingCorpus(selection, entry["holdout"]))
    return corpora


def validation_dialogues(lineage: Sequence[Stage], option: str) -> Iterator[Conversation]:
    """The dialogues on which the last training stage was validated."""
    stage = (lineage or [{}])[-1]
    for corpus in _recorded_corpora(stage.get("valid", ()), option):
        yield from corpus.dialogues()
    for corpus in _recorded_corpora((entry for entry in stage.get("data", ()) if entry["holdout"]), option):
        yield from corpus.dialogues(held_out=True)


def training_corpora(lineage: Sequence[Stage], paths: Sequence[Path]) -> list[TrainingCorpus]:
    """The corpora given with --train, or else those that the model's lineage records."""
    if paths:
        return [TrainingCorpus(Input(path).for_training()) for path in paths]
    return _recorded_corpora((entry for stage in lineage for entry in stage.get("data", ())), "--train")


class TrainingOverlap(NamedTuple):
    """What an evaluation has in common with the training data. Texts are compared by their `match_key`."""

    turns: set[str]  # The replies that also occur as a training turn.
    pairs: set[tuple[str, str]]  # The items' (last turn, reference) pairs that also occur in training.
    retrieved: list[str]  # For each item, the reply to the most similar training turn.
    retrieval_turns: dict[str, int]  # How many training replies there are, and how many were searched.

    def contains(self, item: Item) -> bool:
        return not self.pairs.isdisjoint(_pairs_of(item))


def _pairs_of(item: Item) -> list[tuple[str, str]]:
    return [(match_key(item.context.turns[-1]), match_key(reply)) for reply in (item.reference, *item.other_references)]


def find_overlap(
    corpora: Sequence[TrainingCorpus], items: Sequence[Item], replies: Iterable[str]
) -> TrainingOverlap | None:
    """Scan the training data once, in bounded memory. Return None if it has no dialogues."""
    asked_turns, asked_pairs = set(map(match_key, replies)), {pair for item in items for pair in _pairs_of(item)}
    turns, pairs = set[str](), set[tuple[str, str]]()
    counts = {"all": 0}

    def exchanges(progress: ProgressBar) -> Iterator[tuple[str, str]]:
        for dialogue in progress.counting(dialogue for corpus in corpora for dialogue in corpus.dialogues()):
            merged = dialogue.merged()
            texts, reply_indices = merged.turns, merged.replies()
            keys = list(map(match_key, texts))
            turns.update(asked_turns.intersection(keys))
            pairs.update(asked_pairs.intersection((keys[index - 1], keys[index]) for index in reply_indices))
            counts["all"] += len(reply_indices)
            yield from ((texts[index - 1], texts[index]) for index in reply_indices if texts[index - 1])

    with ProgressBar("Reading the training data", None, "dialogues") as progress:
        indexed = heapq.nsmallest(_MAX_INDEXED_PAIRS, exchanges(progress), key=lambda pair: seeded_hash(0, *pair))
    if not indexed:
        return None
    nearest = TfidfRetriever([turn for turn, _ in indexed]).nearest([item.context.turns[-1] for item in items])
    return TrainingOverlap(turns, pairs, [indexed[index][1] for index in nearest], counts | {"searched": len(indexed)})
