"""Test items: every turn but a dialogue's first, with the turns before it."""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import xxhash

from pangu_dialogue.data_pipeline.records import Dialogue, Record


class Item(NamedTuple):
    context: list[str]
    reference: str
    system: str | None


def items_of(records: Iterable[Record]) -> Iterator[Item]:
    for record in records:
        if isinstance(record, Dialogue):
            for reply in range(1, len(record.turns)):
                yield Item(record.turns[:reply], record.turns[reply], record.system)


def sample_items(items: Iterable[Item], samples: int | None, seed: int) -> list[Item]:
    """The items with the lowest seeded hash: the same on any machine, for any model and in any file order."""

    def rank(item: Item) -> int:
        return xxhash.xxh3_64_intdigest("\x1f".join([str(seed), *item.context, item.reference]).encode())

    return sorted(items, key=rank) if samples is None else heapq.nsmallest(samples, items, key=rank)
