"""A model on this machine, run by the decoding engine."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.readers.knowledge_file import read_knowledge
from pangu_dialogue.data_pipeline.records import fact_to_json
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ModelError
from pangu_dialogue.eval.backends.base import Answer, Backend, BackendOptions, Question
from pangu_dialogue.eval.backends.token_limit import decoding_to_json, generate_until_complete
from pangu_dialogue.model.chat.chatbot import Chatbot, bank_path
from pangu_dialogue.model.chat.safety import load_safety_check
from pangu_dialogue.model.chat.tasks import EngineCoroutine, as_completed, gather
from pangu_dialogue.model.io.folder import load_tokenizer, locate_model, weights_fingerprint
from pangu_dialogue.model.io.lineage import read_lineage
from pangu_dialogue.model.io.presets import presets_of
from pangu_dialogue.model.tokenization.separators import separators_of


def prefix_cache_order(questions: Sequence[Question]) -> list[int]:
    """Order the questions so that a dialogue's contexts are adjacent, and each reuses the previous one's KV cache."""
    return sorted(range(len(questions)), key=lambda index: questions[index].context.turns)


class LocalModel(Backend):
    """The weights are loaded on first use."""

    def __init__(self, name: str, options: BackendOptions | None = None) -> None:
        self.name, self.options = name, options or BackendOptions()
        self.location = locate_model(name)
        self.presets = presets_of(self.location)

    @cached_property
    def chatbot(self) -> Chatbot:
        return Chatbot.load(self.name, **self.options.chatbot_arguments())

    def origin(self) -> Any:
        names = (self.location, self.options.knowledge, self.options.retrieve_from, self.options.safety)
        inputs = [path if name and (path := Path(name).expanduser()).exists() else name for name in names]
        return [*inputs, self.options.quantize]

    def fingerprint(self) -> Any:
        knowledge, corpus, safety = self.options.knowledge, self.options.retrieve_from, self.options.safety
        bank, check = bank_path(self.location, corpus), load_safety_check(safety)
        return [
            weights_fingerprint(self.name),
            separators_of(load_tokenizer(self.location)).to_json(),
            self.options.quantize,
            knowledge and list(map(fact_to_json, read_knowledge(Path(knowledge).expanduser()))),
            bank and Input(bank).for_training().fingerprint,
            check and check.fingerprint(),
        ]

    def applied_decoding(self, decoding: DecodingOptions) -> dict[str, Any]:
        return decoding_to_json(decoding)

    def applied_options(self) -> dict[str, Any]:
        return self.options.chatbot_arguments()

    def lineage(self) -> list[dict[str, Any]]:
        return read_lineage(self.location)

    def answer(self, questions: Sequence[Question], decoding: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        return generate_until_complete(self._generate, questions, decoding)

    def _generate(self, questions: Sequence[Question], decoding: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        def answer(question: Question) -> EngineCoroutine[Answer]:
            context, seed, reference = question
            output = yield from self.chatbot.generate_reply(self.chatbot.prepare(context, decoding.but(seed=seed)))
            reply, nats, tokens = output.chosen.as_reply(), None, None
            if reference is not None:
                nats, tokens = self._loss((yield from self.chatbot.score_reply(context, reference)))
            return Answer(reply.text, None, nats, tokens, reply.source, reply.facts, reply.finish_reason == "length")

        order = prefix_cache_order(questions)
        for position, result in as_completed(self.chatbot.engine, (answer(questions[index]) for index in order)):
            yield order[position], result

    def losses(self, pairs: Sequence[tuple[Conversation, str]]) -> Iterator[tuple[float, int]]:
        """For each context and reply, yield the reply's summed loss in nats and its number of tokens."""
        for start in range(0, len(pairs), 256):
            scorings = (self.chatbot.score_reply(context, reply) for context, reply in pairs[start : start + 256])
            yield from map(self._loss, gather(self.chatbot.engine, scorings))

    def _loss(self, logprobs: Sequence[float]) -> tuple[float, int]:
        if not math.isfinite(sum(logprobs)):
            raise ModelError(
                f"{self.name}: its loss is not finite, so its weights are damaged. Copy or train it again."
            )
        return max(0.0, -sum(logprobs)), len(logprobs)
