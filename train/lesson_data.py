"""The lessons that a config asks for, tokenised. They hold out the same dialogues as the plain data does."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.holdout import held_out
from pangu_dialogue.data_pipeline.records import VALID, content_hash
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.rating.store import Store
from pangu_dialogue.model.chat_format import ChatFormat, Example
from pangu_dialogue.train.data_plan import Part, StageData
from pangu_dialogue.train.lessons import RatedReply, grounded_examples, rated_replies, self_labelled_examples
from pangu_dialogue.train.run_config import RatingConfig, RunConfig
from pangu_dialogue.train.tokenized import TokenizedCorpus, cached_corpus, tokenize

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
            def examples() -> Iterator[tuple[Example, int]]:
                dialogues = (each for each in part.selection if isinstance(each, Conversation))
                return ((each, 0) for each in teach(own for own in dialogues if (content_hash(own) in held) == is_held))

            own_key = (name, key, part.selection.fingerprint, part.holdout, is_held)
            corpus = cached_corpus(
                examples, f"{part.selection.input.name} ({name})", own_key, chat_format, data.cache_dir
            )
            return [(corpus, part.weight)] if corpus else []

        train, valid = Weighted(), [each for part in stage.valid for each in corpora(part, set(), False)]
        for part in stage.train:
            hashes = tokenize(part.selection, chat_format, stage.loss_turns, data.cache_dir).record_hashes
            held = _held_hashes(hashes, part.holdout)
            train += corpora(part, held, False)
            valid += corpora(part, held, True) if held else []
        return Lesson(name, share, train, valid)

    if data.knowledge_share:
        teach = partial(grounded_examples, chat_format=chat_format, turns=stage.loss_turns, swaps=data.knowledge_swaps)
        lessons.append(lesson("knowledge", data.knowledge_share, (stage.loss_turns, data.knowledge_swaps), teach))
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
    if rated := _rated(rating):
        examples = [(each, 0) for reply in rated for each in reply.examples(chat_format)]
        if corpus := cached_corpus(lambda: examples, "ratings", rated, chat_format, data.cache_dir):
            lessons.append(Lesson("ratings", rating.ratings_share, [(corpus, None)], []))
    return lessons


def _held_hashes(hashes: NDArray[np.uint64], share: float) -> set[int]:
    held = held_out(hashes, share, VALID)
    return set() if held.all() else set(hashes[held].tolist())


def _rated(config: RatingConfig) -> list[RatedReply]:
    rated = []
    for folder in config.ratings:
        if not (own := list(rated_replies(Store(folder, create=False), config.labelled_by))):
            raise ConfigError(
                f"rating.ratings: {folder} holds no replies that a {config.labelled_by} has marked. "
                "Side-by-side choices are not used. Name another folder, or change rating.labelled_by."
            )
        rated += own
    return rated


def ratings_fingerprint(config: RatingConfig) -> str | None:
    return xxhash.xxh3_128_hexdigest(ascii(_rated(config)).encode()) if config.ratings else None
