"""Send chat completions to an OpenAI-compatible server, and turn each response into an Answer.

The `openai` library retries connection errors and the statuses 408, 409, 429 and 5xx. This module adds a rate limit
that all threads share, and decides which errors fail one item and which end the run.
"""

import os
import re
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, get_args

import httpx2
import openai

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError, first_line
from pangu_dialogue.eval.backends.base import RAISE_THE_LIMIT, Answer, BackendOptions
from pangu_dialogue.eval.backends.rate_limit import RateLimiter, requested_wait_s
from pangu_dialogue.eval.data.reasoning import ONLY_REASONING
from pangu_dialogue.model.chat.reply import ReplySource

_TRIES = 5
_EXTRA_TRIES_WHEN_RATE_LIMITED = 15  # Enough to outlast a per-minute limit.
_TIMEOUT_S = 300
_MAX_WAIT_S = 900
_ALLOWED_HEADERS = {
    "accept",
    "accept-encoding",
    "authorization",
    "content-length",
    "content-type",
    "host",
    "user-agent",
}

# Every other request would get the same status, so these end the run.
_FATAL_STATUSES = (401, 402, 403, 404, 405, 407, 410)
# These patterns only classify a request that has finally failed. They never cause or prevent a retry.
_FLAGGED_TEXT = re.compile(r"moderation|flagged|content.?(filter|policy)|敏感", re.I)
_NO_CREDIT = re.compile(r"insufficient[_ ](user_)?(quota|balance|credit)|credit balance|arrearage|billing_hard", re.I)
_NO_QUOTA = re.compile("quota|余额|额度|欠费", re.I)
_RATE_LIMIT = re.compile(r"rate.?(limit|quota)|retry|minute|频率", re.I)

# The library calls its hooks without arguments of ours, so each thread leaves its stop signal here.
_stop: ContextVar[threading.Event] = ContextVar("stop")

# Finish reasons, as various vendors spell them.
_CUT_OFF = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
_BROKEN_OFF = ("error", "abort", "network_error", "insufficient_system_resource")
_BLOCKED = ("content_filter", "sensitive")


class Outcome(NamedTuple):
    answer: Answer
    status: int  # 0 if no response arrived.
    requested_wait_s: float = 0.0

    @property
    def is_transient_failure(self) -> bool:
        return self.status in (0, 408, 409, 429) or self.status >= 500


class OpenAIClient:
    def __init__(self, base_url: str, key_variable: str, options: BackendOptions) -> None:
        self._key_variable, self._key = key_variable, os.environ.get(key_variable, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ConfigError(f"{key_variable} holds characters that HTTP forbids. Copy the key again.")
        try:
            url = httpx2.URL(base_url.rstrip("/").removesuffix("/chat/completions"))
        except (httpx2.InvalidURL, UnicodeError):
            raise ConfigError("The endpoint's URL holds characters that HTTP forbids. Check the address.") from None
        url = url.copy_with(path="/v1") if url.path == "/" else url
        self.shown_url = str(url.copy_with(userinfo=b"", query=None))  # Either part may hold a secret.
        self.query = url.query.decode()
        self._rate_limiter = RateLimiter(options.requests_per_minute)
        self._max_tokens_field = "max_tokens"
        self._headers: dict[str, str | openai.Omit] = {
            "Authorization": f"Bearer {self._key}" if self._key else openai.omit
        }
        self._openai = openai.OpenAI(
            base_url=url.copy_with(query=None),
            api_key="unused",  # Keeps the library from reading OPENAI_API_KEY. Each request sets its own header.
            timeout=httpx2.Timeout(_TIMEOUT_S, connect=10),
            http_client=httpx2.Client(
                params=url.params,
                limits=httpx2.Limits(max_connections=options.concurrency),
                trust_env=url.host not in ("localhost", "127.0.0.1", "::1"),
                event_hooks={"request": [self._before_request], "response": [self._after_response]},
            ),
        )

    def list_models(self, *, required: bool) -> list[dict[str, Any]]:
        """Empty if the server gives no list. If the list is `required`, a refused key is an error."""
        try:
            response = self._openai.get(
                "models", cast_to=httpx2.Response, options={"headers": self._headers, "max_retries": 0, "timeout": 30}
            )
            return [model for model in response.json()["data"] if isinstance(model["id"], str)]
        except openai.APIConnectionError as error:
            raise ConfigError(f"{self.shown_url}: no answer ({_cause_of(error)}). Check the address.") from None
        except openai.APIStatusError as error:
            if required and error.status_code in (401, 403):
                raise self._access_error(self._describe(error.response)) from None
            return []
        except (ValueError, LookupError, TypeError):
            return []

    def probe(self, model: str) -> Outcome:
        """Send one greeting, without retries, to see how the server treats this model name."""
        try:
            return self._post({"model": model, "messages": [{"role": "user", "content": "你好"}]}, tries=1)
        except openai.APIError as error:
            return self._failure(error)

    def complete(self, body: dict[str, Any], stop: threading.Event) -> Outcome:
        """Raises ConfigError if no further request could succeed, or if `stop` is set before a try."""
        _stop.set(stop)
        sent = {self._max_tokens_field if name == "max_tokens" else name: value for name, value in body.items()}
        try:
            try:
                outcome = self._post(sent, _TRIES)
            except openai.RateLimitError as error:
                if error.code == "insufficient_quota":
                    raise
                outcome = self._post(sent, _EXTRA_TRIES_WHEN_RATE_LIMITED)
        except openai.APIError as error:
            # OpenAI's reasoning models accept only the newer name of this field.
            if "max_tokens" in sent and (error.code, error.param) == ("unsupported_parameter", "max_tokens"):
                self._max_tokens_field = "max_completion_tokens"
                return self.complete(body, stop)
            outcome = self._failure(error)
        self._raise_if_fatal(outcome)
        return outcome

    def _post(self, body: dict[str, Any], tries: int) -> Outcome:
        # The raw response is used because compatible servers stray from OpenAI's schema.
        options: openai.RequestOptions = {"headers": self._headers, "max_retries": tries - 1}
        response = self._openai.post("chat/completions", cast_to=httpx2.Response, body=body, options=options)
        with suppress(ValueError, RecursionError):
            return Outcome(parse_completion(response.json()), response.status_code)
        return Outcome(Answer(None, self._describe(response)), response.status_code)

    def _before_request(self, request: httpx2.Request) -> None:
        # The library adds headers from OPENAI_* environment variables, which another vendor's server must not see.
        for name in request.headers.keys() - _ALLOWED_HEADERS:
            del request.headers[name]
        if request.method == "POST" and not self._rate_limiter.acquire(_stop.get(threading.Event())):
            raise ConfigError(f"{self.shown_url}: the evaluation has ended, so this request was not sent.")

    def _after_response(self, response: httpx2.Response) -> None:
        """The library delays only the request that it retries. Here, a requested wait pauses every thread."""
        if response.request.method != "POST":
            return
        wait_s = requested_wait_s(response.headers)
        if wait_s > _MAX_WAIT_S and not response.is_success:
            raise ConfigError(f"{self.shown_url}: it asks for a wait of {wait_s:,.0f} s. Run again after that.")
        if wait_s > 30:
            warn(f"{self.shown_url} asks for a wait of {wait_s:,.0f} s.")
        self._rate_limiter.pause(min(wait_s, _MAX_WAIT_S))
        # The library would give up on a wait of over two minutes, so it must not see the request for one.
        response.extensions["requested_wait_s"] = wait_s
        for name in ("retry-after", "retry-after-ms"):
            response.headers.pop(name, None)

    def _raise_if_fatal(self, outcome: Outcome) -> None:
        status, problem = outcome.status, outcome.answer.error or ""
        # Some vendors call a limit per minute a quota too.
        is_rate_limit = outcome.requested_wait_s or _RATE_LIMIT.search(problem)
        is_out_of_quota = status == 429 and _NO_QUOTA.search(problem) and not is_rate_limit
        if status == 402 or is_out_of_quota or _NO_CREDIT.search(problem):
            raise ConfigError(
                f"{self.shown_url}: {problem}. The credit or quota is used up. Add some, and run again to resume."
            )
        is_flagged = status == 403 and _FLAGGED_TEXT.search(problem)  # Some gateways refuse a single text with a 403.
        if (status in _FATAL_STATUSES and not is_flagged) or 300 <= status < 400:
            raise self._access_error(problem)

    def _access_error(self, problem: str) -> ConfigError:
        return ConfigError(
            f"{self.shown_url}: {problem}. Check the address, the model's name and {self._key_variable}."
        )

    def _failure(self, error: openai.APIError) -> Outcome:
        if isinstance(error, openai.APIStatusError):
            wait_s = error.response.extensions["requested_wait_s"]
            return Outcome(Answer(None, self._describe(error.response)), error.status_code, wait_s)
        return Outcome(Answer(None, _cause_of(error)), 0)

    def _describe(self, response: httpx2.Response) -> str:
        text = response.text.replace(self._key, "…") if self._key else response.text
        return f"HTTP {response.status_code}: {' '.join(text.split()):.400}"


def _cause_of(error: openai.APIError) -> str:
    return first_line(error.__cause__ or error)


def parse_completion(completion: Any) -> Answer:
    """Raises ValueError if the JSON is not a chat completion."""
    try:
        choice = completion["choices"][0]
        message, reason = choice["message"], str(choice.get("finish_reason")).lower()
        text = _text_of(message.get("content"))
        model = completion.get("model")
        f"{text}{model}".encode()  # Rejects lone surrogates, which could not be written to a report.
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(error) from None
    source = "fallback" if reason in _BLOCKED else choice.get("source")  # Only our own server sends a source.
    answer = Answer(
        text,
        source=source if source in get_args(ReplySource) else None,
        is_cut=reason in _CUT_OFF,
        model=model if model and isinstance(model, str) else None,
    )
    if reason in _BROKEN_OFF:
        return answer.as_failure(f"it broke off, with the finish reason {reason}")
    if text and text.strip():
        return answer
    if answer.is_cut:
        return answer.as_failure(f"it reached the token limit before it began to reply; {RAISE_THE_LIMIT}")
    if message.get("reasoning_content") or message.get("reasoning"):
        return answer.as_failure(ONLY_REASONING)
    if text is None or reason in _BLOCKED:
        return answer.as_failure(f"it gave no text, with the finish reason {reason}")
    return answer


def _text_of(content: Any) -> str | None:
    """The content is a string, or a list of parts of which only the text parts are the reply."""
    if content is None or isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text") or None
