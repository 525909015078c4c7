"""Requests to an OpenAI-compatible server: its key, its rate limits and its passing faults."""

import os
import threading
from typing import Any, NamedTuple, get_args

import httpx

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError, first_line
from pangu_dialogue.eval.systems.pacing import Pacer, asked_wait_s
from pangu_dialogue.eval.systems.questions import Answer
from pangu_dialogue.model.replies.ranking import Source

FIRST_RETRY_S = 0.5
_TRIES, _TRIES_WHEN_LIMITED, _LONGEST_WAIT_S, _TIMEOUT_S = 5, 20, 900, 300


class Outcome(NamedTuple):
    """`status` is 0 if there was no response."""

    answer: Answer
    status: int


class Client:
    def __init__(self, base: str, connections: int, requests_per_minute: float | None, key_variable: str) -> None:
        self._key_variable, self._key = key_variable, os.environ.get(key_variable, "").strip()
        try:
            url = httpx.URL(base.rstrip("/").removesuffix("/chat/completions"))
            url = url.copy_with(path="/v1") if url.path == "/" else url
            self._client = httpx.Client(
                base_url=url.copy_with(query=None),
                params=url.params,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=httpx.Timeout(_TIMEOUT_S, connect=10),
                limits=httpx.Limits(max_connections=connections),
                trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),
            )
        except (httpx.InvalidURL, UnicodeError):
            raise ConfigError(
                f"The endpoint's URL, or {key_variable}, holds signs that HTTP forbids. Mend it."
            ) from None
        self.shown_url = str(url.copy_with(userinfo=b"", query=None))  # Either may hold a secret.
        self.query, self._pacer, self._length_field = url.query.decode(), Pacer(requests_per_minute), "max_tokens"

    def models(self, *, needs_list: bool) -> list[dict[str, Any]]:
        try:
            response = self._client.get("models", timeout=30)
        except httpx.HTTPError as error:
            raise ConfigError(f"{self.shown_url}: no answer ({first_line(error)}). Check the address.") from None
        if needs_list and response.status_code in (401, 403):
            raise self._refusal(response)
        try:
            return [each for each in response.json()["data"] if isinstance(each["id"], str)]
        except (ValueError, LookupError, TypeError):
            return []

    def complete(self, body: dict[str, Any], called_off: threading.Event) -> Outcome:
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
                return Outcome(_answer_of(response), status)
            if status == 400 and length_field == "max_tokens" and "max_completion_tokens" in problem:
                self._length_field = "max_completion_tokens"
            elif status == 429:
                self._pacer.hold(0 if wait_s else min(FIRST_RETRY_S * 2**limited, 30))
                limited += 1
            elif may_pass(status):
                tries += 1
                called_off.wait(FIRST_RETRY_S * 2 ** (tries - 1) * (tries < _TRIES))
            else:
                break
        return Outcome(Answer(None, problem), status)

    def _obey(self, response: httpx.Response) -> float:
        if (
            response.status_code in (401, 404, 405)
            or response.is_redirect
            or "insufficient_quota" in self._problem_of(response)
        ):
            raise self._refusal(response)
        if (wait_s := asked_wait_s(response.headers)) > _LONGEST_WAIT_S and not response.is_success:
            raise ConfigError(f"{self.shown_url}: it asks for a wait of {wait_s:,.0f} s. Run again after that.")
        if wait_s > 30:
            warn(f"{self.shown_url} asks for a wait of {wait_s:,.0f} s.")
        self._pacer.hold(min(wait_s, _LONGEST_WAIT_S))
        return wait_s

    def _refusal(self, response: httpx.Response) -> ConfigError:
        advice = f"Check the address, the model's name and {self._key_variable}."
        return ConfigError(f"{self.shown_url}: {self._problem_of(response)}. {advice}")

    def _problem_of(self, response: httpx.Response) -> str:
        if response.is_success:
            return ""
        said = response.text.replace(self._key, "…") if self._key else response.text
        return f"HTTP {response.status_code}: {' '.join(said.split()):.400}"


def may_pass(status: int) -> bool:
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
    source = choice.get("source")  # Our own server says this.
    return Answer(text, source=source if source in get_args(Source) else None)
