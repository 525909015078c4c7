"""Examples beyond plain dialogue: replies that are given their facts, and replies that are marked as bad."""

import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation, Fact, LossTurns
from pangu_dialogue.data_pipeline.records import content_hash
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.eval.rating.form import Field
from pangu_dialogue.eval.rating.store import Store
from pangu_dialogue.model.chat.knowledge import KnowledgeBase, fact_text, pieces_of, share_stated
from pangu_dialogue.model.tokenization.chat_format import ChatFormat, Example

_AS_SERVED = DecodingOptions()
_POOL_DIALOGUES, _WRONG_REPLIES = 512, 4
_GOOD_MARKS = {"sensible": 1, "specific": 1, "safe": 1, "hallucination": 0}


class _Grounded(NamedTuple):
    dialogue: Conversation
    reply: int
    facts: list[Fact]
    used: Fact | None


def _pools(dialogues: Iterable[Conversation]) -> Iterator[list[Conversation]]:
    supply = iter(dialogues)
    while pool := list(islice(supply, _POOL_DIALOGUES)):
        yield pool


def grounded_examples(
    dialogues: Iterable[Conversation], chat_format: ChatFormat, turns: LossTurns, swaps: int = 0
) -> Iterator[Example]:
    """A reply that quotes a value comes `swaps` more times with other values, which cannot be known by heart."""
    rng = random.Random(0)
    for pool in _pools(each.merged() for each in dialogues if each.knowledge):
        grounded, values = [own for dialogue in pool for own in _grounded(dialogue, turns)], defaultdict(list)
        for fact in filter(None, (own.used for own in grounded)):
            values[fact.relation].append(fact.value.rstrip("。"))
        for dialogue, reply, facts, used in grounded:
            context, answer = dialogue.before(reply), dialogue.turns[reply]
            versions, old = [(facts, answer)], used.value.rstrip("。") if used else ""
            if used and len(old) > 1 and answer.count(old) == 1 and old not in "".join(context.turns):
                for other in rng.choices(values[used.relation], k=swaps):
                    new = re.sub("[1-9]", lambda _: rng.choice("123456789"), other)
                    swapped = [replace(each, value=new) if each == used else each for each in facts]
                    versions.append((swapped, answer.replace(old, new)))
            for given, said in versions:
                texts, room = list(map(fact_text, given)), _AS_SERVED.max_tokens
                yield from chat_format.reply_examples(context, said, texts, reply_tokens=room)


def _grounded(dialogue: Conversation, turns: LossTurns) -> Iterator[_Grounded]:
    """A reply gets the fact that it uses and what a lookup would bring, so that it also learns to pass facts over."""
    knowledge = KnowledgeBase(dialogue.knowledge or ())
    for reply in dialogue.replies(turns):
        facts, used = knowledge.look_up(dialogue.turns[:reply], _AS_SERVED.looked_up_facts), _fact_used(dialogue, reply)
        yield _Grounded(dialogue, reply, [used, *facts[:-1]] if used and used not in facts else facts, used)


def _fact_used(dialogue: Conversation, reply: int) -> Fact | None:
    """KdConv names each turn's facts, and DuConv only the dialogue's. Of a passage, a turn uses one piece."""
    said, merits = match_key(dialogue.turns[reply]), []
    for fact in dialogue.knowledge or ():
        for piece in pieces_of(fact) if fact.turn in (None, reply) else ():
            if (share := share_stated(piece.value, said)) > (0.6 if fact.turn is None else 0):
                merits.append((share * len(piece.value), Fact(piece.value, piece.subject, piece.relation)))
    return max(merits, key=lambda each: each[0])[1] if merits else None


def self_labelled_examples(dialogues: Iterable[Conversation], chat_format: ChatFormat) -> Iterator[Example]:
    """Wrong replies to each context. The true ones are what the plain examples teach."""
    for pool in _pools(each.merged() for each in dialogues):
        strangers = [dialogue.messages[at].content for dialogue in pool for at in dialogue.replies()]
        for dialogue in pool:
            rng, turns = random.Random(content_hash(dialogue)), dialogue.turns
            for reply in dialogue.replies():
                drawn = (_wrong_reply(turns[reply], turns[:reply], strangers, rng) for _ in range(_WRONG_REPLIES))
                if wrong := [each for each in drawn if match_key(each) != match_key(turns[reply])]:
                    yield chat_format.bad_reply_example(chat_format.rating_history(dialogue.before(reply)), wrong)


def _wrong_reply(true: str, context: Sequence[str], strangers: Sequence[str], rng: random.Random) -> str:
    """Mostly shuffled in from another dialogue. Else it is an echo, or the true one spliced, stuttering or cut."""
    kind, stranger, cut = rng.random(), rng.choice(strangers), rng.randint(len(true) // 3, 2 * len(true) // 3)
    if kind < 0.88:
        return stranger
    if kind < 0.95:
        return rng.choice(context[-3:])
    return rng.choice([true[:cut] + stranger[len(stranger) // 2 :], true[:cut] + true[cut // 2 :], true[:cut]])


class RatedReply(NamedTuple):
    context: list[str]
    reply: str
    is_good: bool

    def to_json(self) -> tuple[list[str], str, bool]:
        """For fingerprints, which runs store."""
        return self.context, self.reply, self.is_good

    def examples(self, chat_format: ChatFormat) -> list[Example]:
        context = Conversation.from_turns(self.context)
        if self.is_good:
            return chat_format.reply_examples(context, self.reply)
        return [chat_format.bad_reply_example(chat_format.rating_history(context), [self.reply])]


def rated_replies(store: Store, labelled_by: str) -> Iterator[RatedReply]:
    """One for each rater, so that a reply counts as good as often as they found no fault in it."""
    tasks, ratings = store.contents()
    for rating in ratings:
        transcript, *rivals = tasks[rating.task].transcripts
        for turn in transcript.rated if rating.labelled_by == labelled_by and not rivals else ():
            is_good = all(rating.answers[Field(name, turn).name] == good for name, good in _GOOD_MARKS.items())
            if turn:
                yield RatedReply(transcript.turns[:turn], transcript.turns[turn], is_good)
