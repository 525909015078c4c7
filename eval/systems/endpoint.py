"""Any server of OpenAI's chat completions."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import cached_property
from typing import Any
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
_OPENAI_OPTIONS = ("temperature", "top_p", "max_tokens", "presence_penalty", "frequency_penalty")


class Endpoint:
    """`address` is a base URL, followed by #MODEL if the server has several."""

    def __init__(self, address: str, concurrency: int = 4, requests_per_minute: float | None = None) -> None:
        base, _, model = address.partition("#")
        try:
            url, key = httpx.URL(base.rstrip("/").removesuffix("/chat/completions")), os.environ.get(KEY_VARIABLE, "")
            url = url.copy_with(path="/v1") if url.path == "/" else url
            self._client = httpx.Client(
                base_url=url.copy_with(query=None),
                params=url.params,
                headers={"Authorization": f"Bearer {key.strip()}"} if key.strip() else {},
                timeout=httpx.Timeout(_TIMEOUT_S, connect=10),
                limits=httpx.Limits(max_connections=concurrency),
                trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),
            )
        except (httpx.InvalidURL, UnicodeError):
            raise ConfigError(
                f"The endpoint's URL, or {KEY_VARIABLE}, holds signs that HTTP forbids. Mend it."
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

    def fingerprint(self) -> Any:
        return self.name

    def decoding(self, options: DecodingOptions) -> dict[str, Any]:
        """Other servers refuse our own fields, or silently ignore them."""
        if any(each.get("owned_by") == "pangu-dialogue" for each in self._listed):
            return options.model_dump(exclude_none=True, exclude={"seed"}) | {"preset": "greedy"}
        given = options.model_dump(exclude_defaults=True) | options.model_dump(include={"temperature", "max_tokens"})
        return {name: given[name] for name in _OPENAI_OPTIONS if name in given}

    def answer(self, questions: Sequence[Question], options: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        fields, called_off, failures = self.decoding(options), threading.Event(), 0
        pool = ThreadPoolExecutor(self._concurrency)
        try:
            asked = {pool.submit(self._ask, each, fields, called_off): index for index, each in enumerate(questions)}
            for future in as_completed(asked):
                answer, is_passing = future.result()
                failures = failures + 1 if is_passing else 0
                if failures == _FAILURES_IN_A_ROW:
                    raise ConfigError(f"{self._shown_url}: it keeps failing ({answer.error}). Run again once it works.")
                yield asked[future], answer
        finally:
            called_off.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def _ask(self, question: Question, fields: dict[str, Any], called_off: threading.Event) -> tuple[Answer, bool]:
        """Also whether the failure, if it is one, might pass."""
        messages = [{"role": "system", "content": question.system}] if question.system else []
        for index, turn in enumerate(question.turns):
            messages.append({"role": "user" if (len(question.turns) - index) % 2 else "assistant", "content": turn})
        body = {"model": self._model, "messages": messages, "seed": question.seed, **fields}
        length, problem, tries, limited = body.pop("max_tokens"), "it was not asked", 0, 0
        while tries < _TRIES and limited < _TRIES_WHEN_LIMITED and self._pacer.await_turn(called_off):
            try:
                length_field = self._length_field
                response = self._client.post("chat/completions", json=body | {length_field: length})
            except httpx.HTTPError as error:
                problem, status, wait_s = first_line(error), 0, 0.0
            else:
                problem, status, wait_s = _problem_of(response), response.status_code, self._obey(response)
            if status == 200:
                return _answer_of(response), False
            if status == 400 and length_field == "max_tokens" and "max_completion_tokens" in problem:
                self._length_field = "max_completion_tokens"
            elif status == 429:
                self._pacer.hold(0 if wait_s else min(FIRST_RETRY_S * 2**limited, 30))
                limited += 1
            elif status in (0, 408, 409) or status >= 500:
                tries += 1
                called_off.wait(FIRST_RETRY_S * 2 ** (tries - 1) * (tries < _TRIES))
            else:
                return Answer(None, problem), False
        return Answer(None, problem), True

    def _obey(self, response: httpx.Response) -> float:
        if (
            response.status_code in (401, 404, 405)
            or response.is_redirect
            or "insufficient_quota" in _problem_of(response)
        ):
            raise self._refusal(response)
        if (wait_s := asked_wait_s(response.headers)) > _LONGEST_WAIT_S and not response.is_success:
            raise ConfigError(f"{self._shown_url}: it asks for a wait of {wait_s:,.0f} s. Run again after that.")
        if wait_s > 30:
            warn(f"{self._shown_url} asks for a wait of {wait_s:,.0f} s.")
        self._pacer.hold(min(wait_s, _LONGEST_WAIT_S))
        return wait_s

    def _refusal(self, response: httpx.Response) -> ConfigError:
        return ConfigError(
            f"{self._shown_url}: {_problem_of(response)}. Check the address, the model's name and {KEY_VARIABLE}."
        )


def _problem_of(response: httpx.Response) -> str:
    if response.is_success:
        return ""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    said = response.text.replace(key, "…") if key else response.text
    return f"HTTP {response.status_code}: {' '.join(said.split()):.400}"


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
