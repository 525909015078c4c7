"""Test items: each reply of a conversation, with the messages before it."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import xxhash

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import Record, content_hash
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.eval.data.reasoning import clean_reference


class Item(NamedTuple):
    """One reply to predict. `dialogue` identifies the conversation that it comes from."""

    context: Conversation
    reference: str
    dialogue: str = ""
    other_references: Sequence[str] = ()

    def hash(self, seed: int) -> int:
        """Decides whether the item is sampled, and seeds its generation."""
        return seeded_hash(seed, *self.context.turns, self.reference)


def seeded_hash(seed: int, *texts: str) -> int:
    return xxhash.xxh3_64_intdigest("\x1f".join([str(seed), *texts]).encode())


def items_of(records: Iterable[Record], *, assistant_only: bool = False) -> Iterator[Item]:
    for record in records:
        if isinstance(record, Conversation):
            merged, dialogue = record.merged(), f"{content_hash(record):016x}"
            for reply in merged.replies("assistant" if assistant_only else "auto"):
                if reference := clean_reference(merged.messages[reply].content):
                    yield Item(merged.before(reply), reference, dialogue)


def merge_references(items: Iterable[Item]) -> Iterator[Item]:
    """Merge the items that share a context into one item with several references."""
    by_context: dict[tuple[str | None, ...], dict[str, Item]] = {}
    for item in items:
        by_context.setdefault((item.context.system, *item.context.turns), {}).setdefault(item.reference, item)
    for replies in by_context.values():
        first, *others = sorted(replies, key=lambda reply: seeded_hash(0, reply))
        yield replies[first]._replace(other_references=others)


def sample_items(items: Iterable[Item], samples: int | None, seed: int) -> list[Item]:
    """Take the items with the lowest seeded hash, so the sample does not depend on the machine or the file order."""

    def sort_key(item: Item) -> tuple[int, str]:
        return item.hash(seed), item.dialogue

    return sorted(items, key=sort_key) if samples is None else heapq.nsmallest(samples, items, key=sort_key)


class TestSet:
    __test__ = False  # Keeps pytest from collecting this class.

    def __init__(self, inputs: Sequence[Path], *, multi_reference: bool = False, assistant_only: bool = False) -> None:
        self.selections = [Input(path).for_evaluation() for path in inputs]
        self.multi_reference, self.assistant_only = multi_reference, assistant_only

    def __iter__(self) -> Iterator[Item]:
        with ProgressBar("Reading the test set", None, "dialogues") as progress:
            items = items_of(progress.counting(chain(*self.selections)), assistant_only=self.assistant_only)
            yield from merge_references(items) if self.multi_reference else items

    def sample(self, samples: int | None, seed: int) -> list[Item]:
        if not (items := sample_items(self, samples, seed)):
            raise self.empty_error()
        return items

    def empty_error(self) -> CorpusError:
        return CorpusError(
            f"{self.selections[0]}: there is no reply to score. "
            "Give dialogues in which the assistant, or a second speaker, answers."
        )

    def origin(self) -> list[object]:
        """Identify the test set among the inputs of an output folder."""
        return [[selection.input.path for selection in self.selections], self.multi_reference, self.assistant_only]

    def describe(self) -> dict[str, object]:
        fingerprints = sorted(selection.fingerprint for selection in self.selections)
        return {
            "data": [str(selection) for selection in self.selections],
            "data_fingerprint": f"{seeded_hash(0, *fingerprints):016x}",
            "multi_reference": self.multi_reference,
            "assistant_only": self.assistant_only,
        }


def sample_fingerprint(items: Sequence[Item]) -> str:
    rows = (
        (item.context.system or "", *item.context.turns, item.reference, *item.other_references, "\x1e")
        for item in items
    )
    return f"{seeded_hash(0, *chain(*rows)):016x}"
