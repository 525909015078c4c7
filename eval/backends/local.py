"""A model on this machine, through the decoding engine."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.readers.knowledge_file import read_knowledge
from pangu_dialogue.data_pipeline.records import fact_to_json
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ModelError
from pangu_dialogue.eval.backends.base import Answer, Question
from pangu_dialogue.eval.backends.token_limit import reported, whole_answers
from pangu_dialogue.model.chat.chatbot import Chatbot, bank_path
from pangu_dialogue.model.chat.own_preset import presets_of
from pangu_dialogue.model.chat.safety import load_safety_check
from pangu_dialogue.model.chat.tasks import EngineCoroutine, as_completed, gather
from pangu_dialogue.model.io.folder import load_tokenizer, locate_model, weights_fingerprint
from pangu_dialogue.model.tokenization.separators import separators_of


def in_cache_order(questions: Sequence[Question]) -> list[int]:
    """A dialogue's contexts follow each other, so that each finds the one before it in the cache."""
    return sorted(range(len(questions)), key=lambda index: questions[index].context.turns)


class Aids(NamedTuple):
    """As `Chatbot.load` takes them. The safety check is off, since an evaluation should show what it would hide."""

    knowledge: str | None = None
    retrieve_from: str | None = None
    safety: str = "none"


NO_AIDS = Aids()


class LocalModel:
    """It is loaded when it is first needed."""

    def __init__(self, name: str, quantize: Literal["int8"] | None = None, aids: Aids = NO_AIDS) -> None:
        self.name, self.place, self.quantize, self.aids = name, locate_model(name), quantize, aids
        self.presets = presets_of(self.place)

    @cached_property
    def chatbot(self) -> Chatbot:
        return Chatbot.load(self.name, quantize=self.quantize, **self.aids._asdict())

    def origin(self) -> Any:
        named = (self.place, *self.aids)
        places = [path if each and (path := Path(each).expanduser()).exists() else each for each in named]
        return [*places, self.quantize]

    def fingerprint(self) -> Any:
        knowledge, corpus, safety = self.aids
        bank, check = bank_path(self.place, corpus), load_safety_check(safety)
        return [
            *(weights_fingerprint(self.name), separators_of(load_tokenizer(self.place)).to_json(), self.quantize),
            knowledge and list(map(fact_to_json, read_knowledge(Path(knowledge).expanduser()))),
            bank and Input(bank).for_training().fingerprint,
            check and check.fingerprint(),
        ]

    def decoding(self, options: DecodingOptions) -> dict[str, Any]:
        return reported(options)

    def answer(self, questions: Sequence[Question], options: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        return whole_answers(self._generate, questions, options)

    def _generate(self, questions: Sequence[Question], options: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        def answer(question: Question) -> EngineCoroutine[Answer]:
            context, seed, reference = question
            output = yield from self.chatbot.generate_reply(self.chatbot.prepare(context, options.but(seed=seed)))
            reply, nats, tokens = output.chosen.as_reply(), None, None
            if reference is not None:
                nats, tokens = self._loss((yield from self.chatbot.score_reply(context, reference)))
            return Answer(reply.text, None, nats, tokens, reply.source, reply.facts, reply.finish_reason == "length")

        order = in_cache_order(questions)
        for position, result in as_completed(self.chatbot.engine, (answer(questions[index]) for index in order)):
            yield order[position], result

    def losses(self, pairs: Sequence[tuple[Conversation, str]]) -> Iterator[tuple[float, int]]:
        """The nats and the tokens of each reply after its context."""
        for start in range(0, len(pairs), 256):
            scorings = (self.chatbot.score_reply(context, reply) for context, reply in pairs[start : start + 256])
            yield from map(self._loss, gather(self.chatbot.engine, scorings))

    def _loss(self, values: Sequence[float]) -> tuple[float, int]:
        if not math.isfinite(sum(values)):
            raise ModelError(
                f"{self.name}: its loss is not finite, so its weights are damaged. Copy or train it again."
            )
        return max(0.0, -sum(values)), len(values)
