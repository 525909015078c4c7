"""Any server of OpenAI's chat completions."""

import os
import queue
import re
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

import httpx

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError, first_line
from pangu_dialogue.eval.systems.pacing import Pacer, asked_wait_s
from pangu_dialogue.eval.systems.questions import Answer, Question
from pangu_dialogue.model.options import DecodingOptions

KEY_VARIABLE = "PANGU_DIALOGUE_ENDPOINT_KEY"
FIRST_RETRY_S = 0.5
_TRIES, _TRIES_WHEN_LIMITED, _FAILURES_IN_A_ROW, _LONGEST_WAIT_S, _TIMEOUT_S = 5, 20, 20, 900, 300
_EMPTY_TURN = "……"
_OPENAI_OPTIONS = ("temperature", "top_p", "max_tokens", "presence_penalty", "frequency_penalty")


class _Outcome(NamedTuple):
    """`status` is 0 if there was no response."""

    answer: Answer
    status: int


class Endpoint:
    """`address` is a base URL, followed by #MODEL if the server has several."""

    def __init__(
        self, address: str, concurrency: int, requests_per_minute: float | None, key_variable: str = KEY_VARIABLE
    ) -> None:
        base, _, model = address.partition("#")
        self._key_variable, self._key = key_variable, os.environ.get(key_variable, "").strip()
        try:
            url = httpx.URL(base.rstrip("/").removesuffix("/chat/completions"))
            url = url.copy_with(path="/v1") if url.path == "/" else url
            self._client = httpx.Client(
                base_url=url.copy_with(query=None),
                params=url.params,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=httpx.Timeout(_TIMEOUT_S, connect=10),
                limits=httpx.Limits(max_connections=concurrency),
                trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),
            )
        except (httpx.InvalidURL, UnicodeError):
            raise ConfigError(
                f"The endpoint's URL, or {key_variable}, holds signs that HTTP forbids. Mend it."
            ) from None
        self._shown_url = str(url.copy_with(userinfo=b"", query=None))  # Either may hold a secret.
        self._given_model, self._concurrency, self._pacer = unquote(model), concurrency, Pacer(requests_per_minute)
        self._length_field = "max_tokens"
        self.name = f"{self._shown_url}#{self._model}"

    @cached_property
    def _listed(self) -> list[dict[str, Any]]:
        try:
            response = self._client.get("models", timeout=30)
        except httpx.HTTPError as error:
            raise ConfigError(f"{self._shown_url}: no answer ({first_line(error)}). Check the address.") from None
        if not self._given_model and response.status_code in (401, 403):
            raise self._refusal(response)
        try:
            return [each for each in response.json()["data"] if isinstance(each["id"], str)]
        except (ValueError, LookupError, TypeError):
            return []

    @cached_property
    def _model(self) -> str:
        names = [each["id"] for each in self._listed]
        if len(names) > 1 and not self._given_model:
            raise ConfigError(
                f"{self._shown_url}: it has several models. Name one, as in {self._shown_url}#{names[0]}."
            )
        return self._given_model or next(iter(names), "default")

    @property
    def _ours(self) -> list[dict[str, Any]]:
        return [each for each in self._listed if each.get("owned_by") == "pangu-dialogue"]

    def fingerprint(self) -> Any:
        """Only our own server tells when it was started, and so whether its model may have changed."""
        return [self.name, str(self._client.params), [each.get("created") for each in self._ours]]

    def decoding(self, options: DecodingOptions) -> dict[str, Any]:
        """Other servers refuse our own fields, or silently ignore them."""
        if self._ours:
            return options.model_dump(exclude_none=True, exclude={"seed"}) | {"preset": "greedy"}
        given = options.model_dump(exclude_defaults=True) | options.model_dump(include={"temperature", "max_tokens"})
        return {name: given[name] for name in _OPENAI_OPTIONS if name in given}

    def answer(self, questions: Sequence[Question], options: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        fields, called_off, failures = self.decoding(options), threading.Event(), 0
        unasked, outcomes = deque(enumerate(questions)), queue.SimpleQueue[tuple[int, _Outcome] | Exception]()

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
                    return

        for _ in range(min(self._concurrency, len(questions))):
            threading.Thread(target=work, daemon=True).start()  # A pool's threads would hold up the exit after Ctrl-C.
        try:
            for _ in questions:
                if isinstance(outcome := outcomes.get(), Exception):
                    raise outcome
                index, (answer, status) = outcome
                failures = failures + 1 if _may_pass(status) else 0
                if failures == _FAILURES_IN_A_ROW:
                    raise ConfigError(f"{self._shown_url}: it keeps failing ({answer.error}). Run again once it works.")
                yield index, answer
        finally:
            called_off.set()

    def _ask(self, question: Question, fields: dict[str, Any], called_off: threading.Event) -> _Outcome:
        def send(turns: Sequence[str]) -> _Outcome:
            messages = [{"role": "system", "content": question.system}] if question.system else []
            for index, turn in enumerate(turns):
                messages.append({"role": "user" if (len(turns) - index) % 2 else "assistant", "content": turn})
            return self._post({"model": self._model, "messages": messages, "seed": question.seed, **fields}, called_off)

        outcome = send(question.turns)
        # Some chat templates insist that the user speaks first.
        if (
            outcome.status == 400
            and len(question.turns) % 2 == 0
            and re.search("alternate|first", outcome.answer.error or "")
        ):
            return send([_EMPTY_TURN, *question.turns])
        return outcome

    def _post(self, body: dict[str, Any], called_off: threading.Event) -> _Outcome:
        length, tries, limited = body.pop("max_tokens"), 0, 0
        problem, status = "it was not asked", 0
        while tries < _TRIES and limited < _TRIES_WHEN_LIMITED and self._pacer.await_turn(called_off):
            try:
                length_field = self._length_field
                response = self._client.post("chat/completions", json=body | {length_field: length})
            except httpx.HTTPError as error:
                problem, status, wait_s = first_line(error), 0, 0.0
            else:
                problem, status, wait_s = self._problem_of(response), response.status_code, self._obey(response)
            if status == 200:
                return _Outcome(_answer_of(response), status)
            if status == 400 and length_field == "max_tokens" and "max_completion_tokens" in problem:
                self._length_field = "max_completion_tokens"
            elif status == 429:
                self._pacer.hold(0 if wait_s else min(FIRST_RETRY_S * 2**limited, 30))
                limited += 1
            elif _may_pass(status):
                tries += 1
                called_off.wait(FIRST_RETRY_S * 2 ** (tries - 1) * (tries < _TRIES))
            else:
                break
        return _Outcome(Answer(None, problem), status)

    def _obey(self, response: httpx.Response) -> float:
        if (
            response.status_code in (401, 404, 405)
            or response.is_redirect
            or "insufficient_quota" in self._problem_of(response)
        ):
            raise self._refusal(response)
        if (wait_s := asked_wait_s(response.headers)) > _LONGEST_WAIT_S and not response.is_success:
            raise ConfigError(f"{self._shown_url}: it asks for a wait of {wait_s:,.0f} s. Run again after that.")
        if wait_s > 30:
            warn(f"{self._shown_url} asks for a wait of {wait_s:,.0f} s.")
        self._pacer.hold(min(wait_s, _LONGEST_WAIT_S))
        return wait_s

    def _refusal(self, response: httpx.Response) -> ConfigError:
        advice = f"Check the address, the model's name and {self._key_variable}."
        return ConfigError(f"{self._shown_url}: {self._problem_of(response)}. {advice}")

    def _problem_of(self, response: httpx.Response) -> str:
        if response.is_success:
            return ""
        said = response.text.replace(self._key, "…") if self._key else response.text
        return f"HTTP {response.status_code}: {' '.join(said.split()):.400}"


def _may_pass(status: int) -> bool:
    return status in (0, 408, 409, 429) or status >= 500


def _answer_of(response: httpx.Response) -> Answer:
    try:
        choice = response.json()["choices"][0]
        text, reason = choice["message"]["content"], choice.get("finish_reason")
        text.encode()
    except (ValueError, LookupError, TypeError, AttributeError):
        return Answer(None, "the response holds no text")
    if not text and reason in ("length", "content_filter"):
        return Answer(None, f"it gave no text, with the finish reason {reason}")
    return Answer(text)
