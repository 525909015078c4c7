"""Find the replies in a conversation, and cut a conversation without changing who said what."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, USER, Conversation, Message

Span = tuple[int, int]
_PLACEHOLDER_NAMES = {USER: "A", ASSISTANT: "B"}


class Speakers(NamedTuple):
    """Two flags per message: whether the speaker has just changed, and whether the message is part of a reply."""

    is_new: tuple[bool, ...]
    is_reply: tuple[bool, ...]


def speakers_of(dialogue: Conversation) -> Speakers:
    return _speakers(tuple([(role, name) for role, _, name in dialogue.messages]), dialogue.equal_speakers)


@lru_cache(maxsize=4096)
def _speakers(said_by: tuple[tuple[str, str | None], ...], equal_speakers: bool) -> Speakers:
    merged = Conversation([Message(role, "", name) for role, name in said_by], equal_speakers).merged()
    replies = set(merged.replies())
    # Merging joins messages with line breaks, so a merged turn has one line for each message in it.
    flags = [(part == 0, at in replies) for at, turn in enumerate(merged.turns) for part in range(turn.count("\n") + 1)]
    return Speakers(tuple(is_new for is_new, _ in flags), tuple(is_reply for _, is_reply in flags))


def has_reply(dialogue: Conversation) -> bool:
    return any(speakers_of(dialogue).is_reply)


def spans_between(cuts: Collection[int], count: int) -> list[Span]:
    """The (start, end) spans that remain of `count` messages when those at the indices `cuts` are removed."""
    return [(before + 1, after) for before, after in pairwise([-1, *sorted(cuts), count]) if after - before > 1]


def select(dialogue: Conversation, indices: Sequence[int]) -> Conversation:
    """The conversation made of the messages at `indices`, keeping their speakers and facts."""
    if indices[-1] - indices[0] + 1 == len(indices):
        return dialogue.piece(indices[0], indices[-1] + 1)
    messages = [dialogue.messages[index] for index in indices]
    # Unnamed turns are read back as alternating. If the selected ones no longer alternate, they need names.
    if dialogue.labels is None and any(one.role == other.role for one, other in pairwise(messages)):
        messages = [message._replace(name=_PLACEHOLDER_NAMES[message.role]) for message in messages]
    new_index: dict[int | None, int | None] = {None: None, **{old: new for new, old in enumerate(indices)}}
    facts = [replace(fact, turn=new_index[fact.turn]) for fact in dialogue.knowledge or () if fact.turn in new_index]
    return replace(dialogue, messages=messages, knowledge=facts or None)


def even_parts(dialogue: Conversation, max_turns: int) -> list[Span]:
    """Split into spans of near-equal length, without separating a question from its answer."""
    count, (is_new, is_reply) = len(dialogue.messages), speakers_of(dialogue)
    changes = [at for at in range(count) if is_new[at]]
    starts = changes[::2] if dialogue.equal_speakers else [at for at in changes if not is_reply[at]]
    cuts = [0, count]
    for parts in range(math.ceil(count / max_turns), len(starts) + 1):
        cuts = [0]
        for part in range(1, parts):
            cut = starts[len(starts) * part // parts]
            if has_reply(dialogue.piece(cuts[-1], cut)) and has_reply(dialogue.piece(cut, count)):
                cuts.append(cut)
        cuts.append(count)
        if all(end - start <= max_turns for start, end in pairwise(cuts)):
            break
    return list(pairwise(cuts))
