"""The Prometheus metrics of /metrics."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pangu_dialogue.model.engine.core import Engine

_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry, scheduler = CollectorRegistry(), engine.scheduler
        ProcessCollector(registry=self.registry)
        self.first_token = self._histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self.token_latency = self._histogram("token_latency_seconds", "From one token of a reply to the next.")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts, cached or not.")
        self.cached_tokens = self._counter("cache_hit_tokens", "Tokens of prompts that were found in the cache.")
        self.reply_tokens = self._counter("reply_tokens", "Decoding steps of all replies.")
        self.responses = self._counter("responses", "Responses to chat requests.", "status")
        self.replies = self._counter("replies", "Finished replies, by where they came from.", "source")
        self._gauge("queue_length", "Replies that wait for room.", lambda: engine.num_waiting)
        self._gauge("running_replies", "Replies under way.", lambda: engine.num_running)
        self._gauge("cache_capacity_tokens", "What the cache can hold.", lambda: scheduler.cache.capacity)
        self._gauge(
            "cache_used_tokens",
            "What replies under way hold.",
            lambda: scheduler.cache.capacity - scheduler.cache.num_available,
        )

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"pangu_{name}", meaning, registry=self.registry, buckets=_SECONDS)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"pangu_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"pangu_{name}", meaning, registry=self.registry).set_function(read)


class ReplyTimer:
    """Records the tokens of one reply. Of several candidates, only the first is counted."""

    def __init__(self, metrics: Metrics, arrival_time: float, prompt_tokens: int) -> None:
        self._metrics, self._arrival_time, self._prompt_tokens = metrics, arrival_time, prompt_tokens
        self._last_token_time: float | None = None

    def record_token(self, cached_tokens: int) -> None:
        metrics, now = self._metrics, time.monotonic()
        if self._last_token_time is None:
            metrics.first_token.observe(now - self._arrival_time)
            metrics.prompt_tokens.inc(self._prompt_tokens)
            metrics.cached_tokens.inc(cached_tokens)
        else:
            metrics.token_latency.observe(now - self._last_token_time)
        metrics.reply_tokens.inc()
        self._last_token_time = now


class CountResponses:
    """Middleware that counts one route's responses by status."""

    def __init__(self, app: ASGIApp, path: str, counter: Counter) -> None:
        self._app, self._path, self._counter = app, path, counter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count(message: Message) -> None:
            if "status" in message:
                self._counter.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, count if scope.get("path") == self._path else send)
