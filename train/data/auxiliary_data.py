"""The lessons that a config asks for, tokenised. They hold out the same dialogues as the plain data does."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.records import content_hash
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.rating.store import Store
from pangu_dialogue.model.tokenization.chat_format import ChatFormat, Example
from pangu_dialogue.train.config import RatingConfig, RunConfig
from pangu_dialogue.train.data.auxiliary_examples import (
    RatedReply,
    grounded_examples,
    rated_replies,
    self_labelled_examples,
)
from pangu_dialogue.train.data.plan import Part, StageData
from pangu_dialogue.train.data.tokenized import Origin, TokenizedCorpus, cached_corpus, tokenize

Weighted = list[tuple[TokenizedCorpus, float | None]]


class Lesson(NamedTuple):
    name: str
    share: float
    train: Weighted
    valid: Weighted


def tokenize_lessons(stage: StageData, chat_format: ChatFormat, config: RunConfig) -> list[Lesson]:
    lessons, data, rating = [], config.data, config.rating

    def lesson(
        name: str, share: float, key: object, teach: Callable[[Iterable[Conversation]], Iterator[Example]]
    ) -> Lesson:
        def corpora(part: Part, held: set[int], is_held: bool) -> Weighted:
            def examples() -> Iterator[tuple[Example, Origin]]:
                dialogues = (each for each in stage.records(part.selection) if isinstance(each, Conversation))
                return (
                    (each, Origin())
                    for each in teach(own for own in dialogues if (content_hash(own) in held) == is_held)
                )

            own_key = (name, key, stage.cache_key(part.selection), part.holdout, is_held)
            corpus = cached_corpus(
                examples, f"{part.selection.input.name} ({name})", own_key, chat_format, data.cache_dir
            )
            return [(corpus, part.weight)] if corpus else []

        train, valid = Weighted(), [each for part in stage.valid for each in corpora(part, set(), False)]
        for part in stage.train:
            plain = tokenize(part.selection, stage, chat_format, data.cache_dir)
            held = set(plain.held_hashes(stage, part.holdout).tolist())
            train += corpora(part, held, False)
            valid += corpora(part, held, True) if held else []
        return Lesson(name, share, train, valid)

    if data.knowledge_share:
        teach = partial(grounded_examples, chat_format=chat_format, turns=stage.replies, swaps=data.knowledge_swaps)
        lessons.append(lesson("knowledge", data.knowledge_share, data.knowledge_swaps, teach))
        if not lessons[-1].train:
            raise ConfigError(
                "data.knowledge_share: no dialogue in data.train has knowledge. "
                "Add a corpus with it, such as KdConv or DuConv, or set the share to 0."
            )
    if rating.self_labelled_share:
        teach = partial(self_labelled_examples, chat_format=chat_format)
        lessons.append(lesson("rating", rating.self_labelled_share, None, teach))
        if not lessons[-1].train:
            raise ConfigError(
                "rating.self_labelled_share: data.train has no dialogues. Add some, or set the share to 0."
            )
    if rated := rated_replies_of(rating):
        examples = [(each, Origin()) for reply in rated for each in reply.examples(chat_format)]
        if corpus := cached_corpus(
            lambda: examples, "ratings", [each.to_json() for each in rated], chat_format, data.cache_dir
        ):
            lessons.append(Lesson("ratings", rating.ratings_share, [(corpus, None)], []))
    return lessons


def rated_replies_of(config: RatingConfig) -> list[RatedReply]:
    rated = []
    for folder in config.ratings:
        if not (own := list(rated_replies(Store(folder, create=False), config.labelled_by))):
            raise ConfigError(
                f"rating.ratings: {folder} holds no replies that a {config.labelled_by} has marked. "
                "Side-by-side choices are not used. Name another folder, or change rating.labelled_by."
            )
        rated += own
    return rated
