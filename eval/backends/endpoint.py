"""A model behind any server that speaks OpenAI's chat completions API."""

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
from pangu_dialogue.eval.backends.base import RAISE_THE_LIMIT, Answer, Backend, BackendOptions, Question
from pangu_dialogue.eval.backends.openai_client import OpenAIClient, Outcome
from pangu_dialogue.eval.backends.token_limit import NO_LIMIT, decoding_to_json, generate_until_complete

KEY_VARIABLE = "PANGU_DIALOGUE_ENDPOINT_KEY"
_MAX_FAILURES_IN_A_ROW = 20
_SUGGESTED_MODELS = 5
_PLACEHOLDER_TURN = "……"
_MADE_UP_MODEL = "no-such-model"
_OPENAI_OPTIONS = ("temperature", "top_p", "max_tokens", "presence_penalty", "frequency_penalty")

_MONTH, _DAY = "(?:0[1-9]|1[0-2])", "(?:0[1-9]|[12][0-9]|3[01])"
# As in gpt-4o-2024-08-06, gpt-4-0613, mistral-large-2407, gemini-1.5-pro-002, qwen2:latest and a hub id's @main.
_VERSION_SUFFIX = rf"[-_@:](?:(?:(?:20)?\d\d-?)?{_MONTH}-?{_DAY}|2\d{_MONTH}|00\d|latest)|@main"


class Endpoint(Backend):
    """`address` is a base URL, followed by #MODEL if the server has several models.

    The second server of a command reads its key from KEY_VARIABLE with the suffix _2, and so on, so that no server
    receives another's key.
    """

    def __init__(self, address: str, options: BackendOptions, server_number: int = 1) -> None:
        base_url, _, model = address.partition("#")
        key_variable = KEY_VARIABLE if server_number == 1 else f"{KEY_VARIABLE}_{server_number}"
        self._client, self._concurrency = OpenAIClient(base_url, key_variable, options), options.concurrency
        cards, url = self._client.list_models(required=not model), self._client.shown_url
        self._listed_models, self._is_model_named = [card["id"] for card in cards], bool(model)
        if len(cards) > 1 and not model:
            raise ConfigError(f"{url}: it has several models. Name one, as in {url}#{cards[0]['id']}.")
        self._model = unquote(model) or (self._listed_models[0] if cards else "default")
        if cards and not any(is_version_of(listed, self._model) for listed in self._listed_models):
            self._check_unlisted_model()
        self.name = f"{url}#{self._model}"
        # Not empty if this is a pangu-dialogue server, which accepts every decoding option and has its model's presets.
        self._pangu_cards = [card for card in cards if card.get("owned_by") == "pangu-dialogue"]
        self.presets = dict(PRESETS) | {
            name: DecodingOptions.parse(presets[name], url)
            for card in self._pangu_cards
            for name in (DEFAULT_PRESET, RANKED)
            if isinstance(presets := card.get("presets"), dict) and isinstance(presets.get(name), dict)
        }

    def origin(self) -> Any:
        return self.name

    def fingerprint(self) -> Any:
        """A pangu-dialogue server reports its start time, which changes if it is restarted with another model."""
        return [self.name, self._client.query, [card.get("created") for card in self._pangu_cards]]

    def applied_decoding(self, decoding: DecodingOptions) -> dict[str, Any]:
        """Other servers get only OpenAI's standard fields, because they reject ours or silently ignore them."""
        fields = {
            name: value for name, value in decoding_to_json(decoding).items() if value is not None and name != "seed"
        }
        if self._pangu_cards:
            return fields | {"preset": "greedy"}
        chosen = {*decoding.model_dump(exclude_defaults=True), "temperature", "max_tokens"}
        return {name: fields[name] for name in _OPENAI_OPTIONS if name in chosen and name in fields}

    def answer(self, questions: Sequence[Question], decoding: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        if self._pangu_cards:
            yield from generate_until_complete(self._ask_all, questions, decoding)
            return
        for index, answer in self._ask_all(questions, decoding):
            if answer.is_cut and decoding.max_tokens == NO_LIMIT:
                yield index, answer.as_failure(f"the server cut it off at its own token limit; {RAISE_THE_LIMIT}")
            else:
                yield index, answer.without_reasoning()

    def _ask_all(self, questions: Sequence[Question], decoding: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        fields, stop = self.applied_decoding(decoding), threading.Event()
        pending, results = deque(enumerate(questions)), queue.SimpleQueue[tuple[int, Outcome] | Exception]()

        def work() -> None:
            while not stop.is_set():
                try:
                    index, question = pending.popleft()
                except IndexError:
                    return
                try:
                    results.put((index, self._ask(question, fields, stop)))
                except Exception as error:
                    results.put(error)
                    stop.set()

        for _ in range(min(self._concurrency, len(questions))):
            threading.Thread(target=work, daemon=True).start()  # A ThreadPoolExecutor would delay the exit on Ctrl-C.
        failures_in_a_row = 0
        try:
            for _ in questions:
                if isinstance(result := results.get(), Exception):
                    raise result
                index, outcome = result
                failures_in_a_row = failures_in_a_row + 1 if outcome.is_transient_failure else 0
                if failures_in_a_row == _MAX_FAILURES_IN_A_ROW:
                    raise ConfigError(
                        f"{self.name}: it keeps failing ({outcome.answer.error}). Run again once it works."
                    )
                yield index, outcome.answer
        finally:
            stop.set()

    def _ask(self, question: Question, fields: dict[str, Any], stop: threading.Event) -> Outcome:
        system = [Message(SYSTEM, question.context.system)] if question.context.system else []

        def send(history: Sequence[Message]) -> Outcome:
            messages = [{"role": message.role, "content": message.content} for message in (*system, *history)]
            body = {"model": self._model, "messages": messages, "seed": question.seed, **fields}
            outcome = self._client.complete(body, stop)
            self._check_answering_model(outcome.answer.model)
            return outcome

        history = _with_chat_roles(question.context)
        outcome = send(history)
        # Some chat templates reject a conversation that the assistant opens.
        if outcome.status == 400 and history[0].role != USER:
            return send([Message(USER, _PLACEHOLDER_TURN), *history])
        return outcome

    # Many servers answer to any model name, and some echo that name back. The checks below keep a report from
    # crediting the replies to the wrong model.

    @cached_property
    def _made_up_model_outcome(self) -> Outcome:
        return self._client.probe(_MADE_UP_MODEL)

    def _rejects_unknown_models(self) -> bool:
        outcome = self._made_up_model_outcome
        names_the_model = _MADE_UP_MODEL in (outcome.answer.error or "")
        return outcome.status >= 400 and (names_the_model or not outcome.is_transient_failure)

    def _check_unlisted_model(self) -> None:
        """A deployment or a private model may be missing from the server's list, so try the name."""
        answer, status, _ = self._client.probe(self._model)
        if status == 200:
            reports_true_names = self._made_up_model_outcome.answer.model not in (None, _MADE_UP_MODEL)
            if self._rejects_unknown_models() or (
                reports_true_names and is_version_of(answer.model or "", self._model)
            ):
                return
        close = get_close_matches(self._model, self._listed_models, _SUGGESTED_MODELS, cutoff=0)
        raise ConfigError(
            f"{self._client.shown_url}: it lists no model {self._model}, and a trial request has not shown that it has "
            f"one ({answer.error or 'it may answer to any name'}). Name one that it lists, such as {', '.join(close)}."
        )

    def _check_answering_model(self, answered_by: str | None) -> None:
        """A response may name another model only if the requested name is a gateway's alias for it."""
        if not (answered_by and self._is_model_named) or is_version_of(answered_by, self._model):
            return
        listed = self._listed_models
        is_alias = answered_by not in listed if self._model in listed else self._rejects_unknown_models()
        if not is_alias:
            url = self._client.shown_url
            raise ConfigError(
                f"{url}: {answered_by} has answered in place of {self._model}. "
                f"Start that model, or give {url}#{answered_by}."
            )


def is_version_of(model: str, name: str) -> bool:
    """Whether `model` is `name` itself or a dated release of it. Either may leave out the publisher."""
    model, name = model.casefold(), re.sub("[-:]latest$", "", name.casefold())
    if ("/" in model) != ("/" in name):
        model, name = model.rpartition("/")[2], name.rpartition("/")[2]
    return bool(re.fullmatch(f"{re.escape(name)}(?:{_VERSION_SUFFIX})?", model))


def _with_chat_roles(context: Conversation) -> list[Message]:
    """An endpoint always replies as the assistant, so between equal speakers the last turn is given to the user."""
    if not context.equal_speakers:
        return context.messages
    return Conversation.from_turns(context.turns[::-1]).messages[::-1]
