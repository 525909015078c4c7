"""Auxiliary tasks: extra examples that are mixed into the plain dialogues, each task with its share of the tokens.

- `knowledge` puts facts before a reply, so that the model learns to quote them.
- `rating` puts wrong replies behind the `<bad>` token, so that the model can later score a reply.
- `ratings` does the same with replies that have been rated in `eval rate`.
"""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation, Fact, LossTurns
from pangu_dialogue.data_pipeline.records import content_hash
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.rating.rated_replies import RatedReply, read_rated_replies
from pangu_dialogue.model.chat.knowledge import KnowledgeBase, fact_text, pieces_of, share_stated
from pangu_dialogue.model.tokenization.chat_format import ChatFormat, Example
from pangu_dialogue.train.config import RatingConfig, RunConfig
from pangu_dialogue.train.data.plan import Part, StageData
from pangu_dialogue.train.data.tokenized import Origin, WeightedCorpora, cached_corpus, tokenize

# Training prompts are built with the defaults that serving uses.
_SERVING_DEFAULTS = DecodingOptions()
# Swapped values and wrong replies are drawn from a pool of this many neighbouring dialogues.
_POOL_DIALOGUES = 512
_WRONG_REPLIES_PER_CONTEXT = 4

ExampleMaker = Callable[[Iterable[Conversation]], Iterator[Example]]


class AuxiliaryTask(NamedTuple):
    name: str
    share: float
    train: WeightedCorpora
    valid: WeightedCorpora


def tokenize_auxiliary_tasks(stage: StageData, chat_format: ChatFormat, config: RunConfig) -> list[AuxiliaryTask]:
    """The tasks that the config gives a share to."""
    tasks, data, rating = [], config.data, config.rating
    if data.knowledge_share:
        make = partial(grounded_examples, chat_format=chat_format, turns=stage.replies, swaps=data.knowledge_swaps)
        train, valid = _derive_corpora("knowledge", data.knowledge_swaps, make, stage, chat_format)
        if not train:
            raise ConfigError(
                "data.knowledge_share: no dialogue in data.train has knowledge. "
                "Add a corpus with it, such as KdConv or DuConv, or set the share to 0."
            )
        tasks.append(AuxiliaryTask("knowledge", data.knowledge_share, train, valid))
    if rating.self_labelled_share:
        make = partial(self_labelled_examples, chat_format=chat_format)
        train, valid = _derive_corpora("rating", None, make, stage, chat_format)
        if not train:
            raise ConfigError(
                "rating.self_labelled_share: data.train has no dialogues. Add some, or set the share to 0."
            )
        tasks.append(AuxiliaryTask("rating", rating.self_labelled_share, train, valid))
    if rated := load_rated_replies(rating):
        examples = [(example, Origin()) for reply in rated for example in _rated_examples(reply, chat_format)]
        if corpus := cached_corpus(lambda: examples, "ratings", [reply.to_json() for reply in rated], chat_format):
            tasks.append(AuxiliaryTask("ratings", rating.ratings_share, [(corpus, None)], []))
    return tasks


def _derive_corpora(
    name: str, settings: object, make_examples: ExampleMaker, stage: StageData, chat_format: ChatFormat
) -> tuple[WeightedCorpora, WeightedCorpora]:
    """A task's training and validation examples. It holds out the same dialogues as the plain data does.

    `settings` is JSON of what else the examples depend on. It goes into the cache key.
    """

    def derive(part: Part, held_out: set[int], *, from_held_out: bool) -> WeightedCorpora:
        def examples() -> Iterator[tuple[Example, Origin]]:
            dialogues = (
                record
                for record in stage.records(part.selection)
                if isinstance(record, Conversation) and (content_hash(record) in held_out) == from_held_out
            )
            return ((example, Origin()) for example in make_examples(dialogues))

        key = (name, settings, stage.cache_key(part.selection), part.holdout, from_held_out)
        corpus = cached_corpus(examples, f"{part.selection.input.name} ({name})", key, chat_format)
        return [(corpus, part.weight)] if corpus else []

    train, valid = WeightedCorpora(), WeightedCorpora()
    for part in stage.valid:
        valid += derive(part, set(), from_held_out=False)
    for part in stage.train:
        held_out = set(tokenize(part.selection, stage, chat_format).held_out_hashes(stage, part.holdout).tolist())
        train += derive(part, held_out, from_held_out=False)
        if held_out:
            valid += derive(part, held_out, from_held_out=True)
    return train, valid


def _pools(dialogues: Iterable[Conversation]) -> Iterator[list[Conversation]]:
    remaining = iter(dialogues)
    while pool := list(islice(remaining, _POOL_DIALOGUES)):
        yield pool


class _GroundedReply(NamedTuple):
    dialogue: Conversation
    turn: int
    prompt_facts: list[Fact]
    used_fact: Fact | None


def grounded_examples(
    dialogues: Iterable[Conversation], chat_format: ChatFormat, turns: LossTurns, swaps: int = 0
) -> Iterator[Example]:
    """An example for each reply, with facts in its prompt.

    A reply that quotes a fact's value is repeated `swaps` times with another value in both the fact and the reply.
    The model cannot memorize those, so it has to learn to copy.
    """
    rng = random.Random(0)
    for pool in _pools(dialogue.merged() for dialogue in dialogues if dialogue.knowledge):
        replies = [reply for dialogue in pool for reply in _grounded_replies(dialogue, turns)]
        values_by_relation = defaultdict(list)
        for fact in filter(None, (reply.used_fact for reply in replies)):
            values_by_relation[fact.relation].append(fact.value.rstrip("。"))
        for dialogue, index, facts, used in replies:
            context, answer = dialogue.before(index), dialogue.turns[index]
            versions, old = [(facts, answer)], used.value.rstrip("。") if used else ""
            if used and len(old) > 1 and answer.count(old) == 1 and old not in "".join(context.turns):
                for other in rng.choices(values_by_relation[used.relation], k=swaps):
                    new = re.sub("[1-9]", lambda _: rng.choice("123456789"), other)
                    swapped = [replace(fact, value=new) if fact == used else fact for fact in facts]
                    versions.append((swapped, answer.replace(old, new)))
            for prompt_facts, text in versions:
                yield from chat_format.reply_examples(
                    context, text, list(map(fact_text, prompt_facts)), reply_tokens=_SERVING_DEFAULTS.max_tokens
                )


def _grounded_replies(dialogue: Conversation, turns: LossTurns) -> Iterator[_GroundedReply]:
    """A prompt has the fact that its reply uses and the facts that a lookup finds, so some must be ignored."""
    knowledge = KnowledgeBase(dialogue.knowledge or ())
    for index in dialogue.replies(turns):
        found = knowledge.look_up(dialogue.turns[:index], _SERVING_DEFAULTS.looked_up_facts)
        used = _fact_used(dialogue, index)
        yield _GroundedReply(dialogue, index, [used, *found[:-1]] if used and used not in found else found, used)


def _fact_used(dialogue: Conversation, index: int) -> Fact | None:
    """The fact, or piece of a long one, that the reply at `index` overlaps most.

    KdConv says which turn uses a fact, so any overlap is enough. DuConv does not, so most of the value must appear.
    """
    reply_key, candidates = match_key(dialogue.turns[index]), []
    for fact in dialogue.knowledge or ():
        for piece in pieces_of(fact) if fact.turn in (None, index) else ():
            if (share := share_stated(piece.value, reply_key)) > (0.6 if fact.turn is None else 0):
                candidates.append((share * len(piece.value), Fact(piece.value, piece.subject, piece.relation)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def self_labelled_examples(dialogues: Iterable[Conversation], chat_format: ChatFormat) -> Iterator[Example]:
    """Negative examples: each context with a few wrong replies. The plain examples are the positive ones."""
    for pool in _pools(dialogue.merged() for dialogue in dialogues):
        pool_replies = [dialogue.messages[index].content for dialogue in pool for index in dialogue.replies()]
        for dialogue in pool:
            rng, turns = random.Random(content_hash(dialogue)), dialogue.turns
            for index in dialogue.replies():
                true, context = turns[index], turns[:index]
                drawn = (_wrong_reply(true, context, pool_replies, rng) for _ in range(_WRONG_REPLIES_PER_CONTEXT))
                if wrong := [text for text in drawn if match_key(text) != match_key(true)]:
                    yield chat_format.bad_reply_example(chat_format.rating_history(dialogue.before(index)), wrong)


def _wrong_reply(true: str, context: Sequence[str], pool_replies: Sequence[str], rng: random.Random) -> str:
    kind, unrelated, cut = rng.random(), rng.choice(pool_replies), rng.randint(len(true) // 3, 2 * len(true) // 3)
    if kind < 0.88:
        return unrelated
    if kind < 0.95:  # An echo of a recent turn.
        return rng.choice(context[-3:])
    spliced, stuttering = true[:cut] + unrelated[len(unrelated) // 2 :], true[:cut] + true[cut // 2 :]
    return rng.choice([spliced, stuttering, true[:cut]])


def load_rated_replies(config: RatingConfig) -> list[RatedReply]:
    rated = []
    for folder in config.ratings:
        if not (replies := read_rated_replies(folder, config.labelled_by)):
            raise ConfigError(
                f"rating.ratings: {folder} holds no replies that a {config.labelled_by} has marked. "
                "Side-by-side choices are not used. Name another folder, or change rating.labelled_by."
            )
        rated += replies
    return rated


def _rated_examples(rated: RatedReply, chat_format: ChatFormat) -> list[Example]:
    context = Conversation.from_turns(rated.context)
    if rated.is_good:
        return chat_format.reply_examples(context, rated.reply)
    return [chat_format.bad_reply_example(chat_format.rating_history(context), [rated.reply])]
