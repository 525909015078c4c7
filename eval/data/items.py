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
from pangu_dialogue.eval.data.reasoning import true_reply


class Item(NamedTuple):
    """`dialogue` is the same for the items of one dialogue."""

    context: Conversation
    reference: str
    dialogue: str = ""
    other_references: Sequence[str] = ()

    def rank(self, seed: int) -> int:
        return seeded_hash(seed, *self.context.turns, self.reference)


def seeded_hash(seed: int, *texts: str) -> int:
    return xxhash.xxh3_64_intdigest("\x1f".join([str(seed), *texts]).encode())


def items_of(records: Iterable[Record], *, assistant_only: bool = False) -> Iterator[Item]:
    for record in records:
        if isinstance(record, Conversation):
            merged, dialogue = record.merged(), f"{content_hash(record):016x}"
            for reply in merged.replies("assistant" if assistant_only else "auto"):
                if reference := true_reply(merged.messages[reply].content):
                    yield Item(merged.before(reply), reference, dialogue)


def merge_references(items: Iterable[Item]) -> Iterator[Item]:
    """One item for each context, with all the replies that it has."""
    by_context: dict[tuple[str | None, ...], dict[str, Item]] = {}
    for item in items:
        by_context.setdefault((item.context.system, *item.context.turns), {}).setdefault(item.reference, item)
    for replies in by_context.values():
        first, *others = sorted(replies, key=lambda reply: seeded_hash(0, reply))
        yield replies[first]._replace(other_references=others)


def sample_items(items: Iterable[Item], samples: int | None, seed: int) -> list[Item]:
    """The items with the lowest seeded hash: the same on any machine, for any model and in any file order."""

    def rank(item: Item) -> tuple[int, str]:
        return item.rank(seed), item.dialogue

    return sorted(items, key=rank) if samples is None else heapq.nsmallest(samples, items, key=rank)


class TestSet:
    __test__ = False  # It is not pytest's.

    def __init__(self, inputs: Sequence[Path], *, multi_reference: bool = False, assistant_only: bool = False) -> None:
        self.assistant_only = assistant_only
        self.selections, self.multi_reference = [Input(path).for_evaluation() for path in inputs], multi_reference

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
        """As one of the inputs of an output folder."""
        return [[each.input.path for each in self.selections], self.multi_reference, self.assistant_only]

    def describe(self) -> dict[str, object]:
        return {
            "data": [str(selection) for selection in self.selections],
            "data_fingerprint": f"{seeded_hash(0, *sorted(each.fingerprint for each in self.selections)):016x}",
            "multi_reference": self.multi_reference,
            "assistant_only": self.assistant_only,
        }


def sample_fingerprint(items: Sequence[Item]) -> str:
    rows = (
        (item.context.system or "", *item.context.turns, item.reference, *item.other_references, "\x1e")
        for item in items
    )
    return f"{seeded_hash(0, *chain(*rows)):016x}"
