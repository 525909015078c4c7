"""Any server of OpenAI's chat completions."""

import queue
import re
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from pangu_dialogue.data_pipeline.conversation import SYSTEM, USER, Conversation, Message
from pangu_dialogue.decoding import DEFAULT_PRESET, PRESETS, RANKED, DecodingOptions
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.backends.base import Answer, Question
from pangu_dialogue.eval.backends.completions import is_version_of
from pangu_dialogue.eval.backends.openai_client import Client, Outcome, may_pass
from pangu_dialogue.eval.backends.token_limit import NO_LIMIT, RAISE_THE_LIMIT, reply_only, reported, whole_answers

KEY_VARIABLE = "PANGU_DIALOGUE_ENDPOINT_KEY"
_FAILURES_IN_A_ROW, _SHOWN_MODELS, _EMPTY_TURN = 20, 5, "……"
_MADE_UP_MODEL = "no-such-model"
_OPENAI_OPTIONS = ("temperature", "top_p", "max_tokens", "presence_penalty", "frequency_penalty")


class Endpoint:
    """`address` is a base URL, followed by #MODEL if the server has several."""

    def __init__(
        self, address: str, concurrency: int, requests_per_minute: float | None, key_variable: str = KEY_VARIABLE
    ) -> None:
        base, _, model = address.partition("#")
        self._client, self._concurrency = Client(base, concurrency, requests_per_minute, key_variable), concurrency
        listed, url = self._client.models(needs_list=not model), self._client.shown_url
        if len(listed) > 1 and not model:
            raise ConfigError(f"{url}: it has several models. Name one, as in {url}#{listed[0]['id']}.")
        self._listed, self._is_named = [each["id"] for each in listed], bool(model)
        self._model = unquote(model) or (self._listed[0] if listed else "default")
        if listed and not any(is_version_of(each, self._model) for each in self._listed):
            self._check_unlisted_name()
        self._ours = [each for each in listed if each.get("owned_by") == "pangu-dialogue"]
        self.name, self.presets = f"{url}#{self._model}", dict(PRESETS)
        for own in self._ours:
            for name in (DEFAULT_PRESET, RANKED):  # A model may have its own.
                if isinstance(presets := own.get("presets"), dict) and isinstance(presets.get(name), dict):
                    self.presets[name] = DecodingOptions.parse(presets[name], url)

    def origin(self) -> Any:
        return self.name

    def fingerprint(self) -> Any:
        """Only our own server tells when it was started, and so whether its model may have changed."""
        return [self.name, self._client.query, [each.get("created") for each in self._ours]]

    def decoding(self, options: DecodingOptions) -> dict[str, Any]:
        """Other servers refuse our own fields, or silently ignore them."""
        given = {name: value for name, value in reported(options).items() if value is not None and name != "seed"}
        if self._ours:
            return given | {"preset": "greedy"}
        chosen = {*options.model_dump(exclude_defaults=True), "temperature", "max_tokens"}
        return {name: given[name] for name in _OPENAI_OPTIONS if name in chosen and name in given}

    def answer(self, questions: Sequence[Question], options: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        if self._ours:
            yield from whole_answers(self._request, questions, options)
            return
        for index, answer in self._request(questions, options):
            if answer.is_cut and options.max_tokens == NO_LIMIT:
                yield index, answer.failing(f"the server cut it off at its own token limit; {RAISE_THE_LIMIT}")
            else:
                yield index, reply_only(answer)

    def _request(self, questions: Sequence[Question], options: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        fields, called_off, failures = self.decoding(options), threading.Event(), 0
        unasked, outcomes = deque(enumerate(questions)), queue.SimpleQueue[tuple[int, Outcome] | Exception]()

        def work() -> None:
            while not called_off.is_set():
                try:
                    index, question = unasked.popleft()
                except IndexError:
                    return
                try:
                    outcomes.put((index, self._ask(question, fields, called_off)))
                except Exception as error:
                    outcomes.put(error)
                    called_off.set()

        for _ in range(min(self._concurrency, len(questions))):
            threading.Thread(target=work, daemon=True).start()  # A pool's threads would hold up the exit after Ctrl-C.
        try:
            for _ in questions:
                if isinstance(outcome := outcomes.get(), Exception):
                    raise outcome
                index, (answer, status) = outcome
                failures = failures + 1 if may_pass(status) else 0
                if failures == _FAILURES_IN_A_ROW:
                    raise ConfigError(f"{self.name}: it keeps failing ({answer.error}). Run again once it works.")
                yield index, answer
        finally:
            called_off.set()

    @cached_property
    def _made_up_outcome(self) -> Outcome:
        """Many servers answer to any name with the one model that they have, and some repeat that name."""
        return self._client.greet(_MADE_UP_MODEL)

    def _refuses_unknown_names(self) -> bool:
        answer, status = self._made_up_outcome
        return status >= 400 and (not may_pass(status) or _MADE_UP_MODEL in (answer.error or ""))

    def _check_unlisted_name(self) -> None:
        """A deployment or a private model may be missing from the list."""
        answer, status = self._client.greet(self._model)
        if status == 200:
            reports_true_names = self._made_up_outcome.answer.model not in (None, _MADE_UP_MODEL)
            if self._refuses_unknown_names() or (reports_true_names and is_version_of(answer.model or "", self._model)):
                return
        close = get_close_matches(self._model, self._listed, _SHOWN_MODELS, cutoff=0)
        raise ConfigError(
            f"{self._client.shown_url}: it lists no model {self._model}, and a trial request has not shown that it has "
            f"one ({answer.error or 'it may answer to any name'}). Name one that it lists, such as {', '.join(close)}."
        )

    def _check_model(self, answered: str | None) -> None:
        """A gateway may have a name of its own for a model. The report then gives both."""
        if not (answered and self._is_named) or is_version_of(answered, self._model):
            return
        is_alias = answered not in self._listed if self._model in self._listed else self._refuses_unknown_names()
        if not is_alias:
            url = self._client.shown_url
            raise ConfigError(
                f"{url}: {answered} has answered in place of {self._model}. Start that model, or give {url}#{answered}."
            )

    def _ask(self, question: Question, fields: dict[str, Any], called_off: threading.Event) -> Outcome:
        def send(said: Sequence[Message]) -> Outcome:
            system = [Message(SYSTEM, question.context.system)] if question.context.system else []
            messages = [{"role": message.role, "content": message.content} for message in (*system, *said)]
            body = {"model": self._model, "messages": messages, "seed": question.seed, **fields}
            outcome = self._client.complete(body, called_off)
            self._check_model(outcome.answer.model)
            return outcome

        outcome = send(said := _as_chat(question.context))
        # Some chat templates insist that the user speaks first.
        if outcome.status == 400 and said[0].role != USER and re.search("alternate|first", outcome.answer.error or ""):
            return send([Message(USER, _EMPTY_TURN), *said])
        return outcome


def _as_chat(context: Conversation) -> list[Message]:
    """An endpoint always speaks as the assistant. So, of equal speakers, the one to be answered is the user."""
    if not context.equal_speakers:
        return context.messages
    return Conversation.from_turns(context.turns[::-1]).messages[::-1]
