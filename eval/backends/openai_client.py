"""Requests to an OpenAI-compatible server: its key, its rate limits and its passing faults."""

import os
import re
import threading
from contextlib import suppress
from typing import Any, NamedTuple

import httpx

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError, first_line
from pangu_dialogue.eval.backends.base import Answer
from pangu_dialogue.eval.backends.completions import answer_of
from pangu_dialogue.eval.backends.rate_limit import Pacer, asked_wait_s

FIRST_RETRY_S = 0.5
_TRIES, _TRIES_WHEN_LIMITED, _LONGEST_WAIT_S, _TIMEOUT_S = 5, 20, 900, 300
# These would meet every request.
_FATAL_STATUSES = (401, 402, 403, 404, 405, 407, 410)
# Some gateways give a 403 for one flagged text.
_FLAGGED = re.compile(r"moderation|flagged|content.?(filter|policy)|敏感", re.I)
_NO_CREDIT = re.compile(r"insufficient[_ ](user_)?(quota|balance|credit)|credit balance|arrearage|billing_hard", re.I)
# Some vendors call a limit on the rate a quota too.
_QUOTA, _RATE = re.compile("quota|余额|额度|欠费", re.I), re.compile(r"rate.?(limit|quota)|retry|minute|频率", re.I)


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
            raise self._refusal(self._problem_of(response))
        try:
            return [each for each in response.json()["data"] if isinstance(each["id"], str)]
        except (ValueError, LookupError, TypeError):
            return []

    def greet(self, model: str) -> Outcome:
        """One try, to see what the server does with this name. A refusal is an outcome like any other."""
        body = {"model": model, "messages": [{"role": "user", "content": "你好"}]}
        self._pacer.await_turn(threading.Event())
        try:
            response = self._client.post("chat/completions", json=body)
        except httpx.HTTPError as error:
            return Outcome(Answer(None, first_line(error)), 0)
        return Outcome(self._answer_of(response), response.status_code)

    def complete(self, body: dict[str, Any], called_off: threading.Event) -> Outcome:
        length, tries, limited = body.pop("max_tokens", None), 0, 0
        problem, status = "it was not asked", 0
        while tries < _TRIES and limited < _TRIES_WHEN_LIMITED and self._pacer.await_turn(called_off):
            try:
                length_field = self._length_field
                response = self._client.post("chat/completions", json=body | ({length_field: length} if length else {}))
            except httpx.HTTPError as error:
                problem, status, wait_s = first_line(error), 0, 0.0
            else:
                answer, status = self._answer_of(response), response.status_code
                problem = answer.error or ""
                wait_s = self._obey(response, problem)
                if response.is_success:
                    return Outcome(answer, status)
            if status == 400 and length and length_field == "max_tokens" and "max_completion_tokens" in problem:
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

    def _obey(self, response: httpx.Response, problem: str) -> float:
        status, wait_s = response.status_code, asked_wait_s(response.headers)
        is_used_up = status == 429 and not wait_s and _QUOTA.search(problem) and not _RATE.search(problem)
        if status == 402 or is_used_up or _NO_CREDIT.search(problem):
            raise ConfigError(
                f"{self.shown_url}: {problem}. The credit or quota is used up. Add some, and run again to resume."
            )
        is_flagged = status == 403 and _FLAGGED.search(problem)
        if (status in _FATAL_STATUSES and not is_flagged) or response.is_redirect:
            raise self._refusal(problem)
        if wait_s > _LONGEST_WAIT_S and not response.is_success:
            raise ConfigError(f"{self.shown_url}: it asks for a wait of {wait_s:,.0f} s. Run again after that.")
        if wait_s > 30:
            warn(f"{self.shown_url} asks for a wait of {wait_s:,.0f} s.")
        self._pacer.hold(min(wait_s, _LONGEST_WAIT_S))
        return wait_s

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(
            f"{self.shown_url}: {problem}. Check the address, the model's name and {self._key_variable}."
        )

    def _answer_of(self, response: httpx.Response) -> Answer:
        if response.is_success:
            with suppress(ValueError, RecursionError):
                return answer_of(response.json())
        return Answer(None, self._problem_of(response))

    def _problem_of(self, response: httpx.Response) -> str:
        said = response.text.replace(self._key, "…") if self._key else response.text
        return f"HTTP {response.status_code}: {' '.join(said.split()):.400}"


def may_pass(status: int) -> bool:
    return status in (0, 408, 409, 429) or status >= 500
