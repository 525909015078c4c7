"""What /metrics tells Prometheus."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pangu_dialogue.model.chat.replying import Replying
from pangu_dialogue.model.engine.core import Engine, replies_in

_SECONDS = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry, scheduler = CollectorRegistry(), engine.scheduler
        ProcessCollector(registry=self.registry)
        self._first_token = self._histogram(
            "time_to_first_token_seconds", "From a request's arrival to its first token."
        )
        self._token_latency = self._histogram("token_latency_seconds", "From one token of a reply to the next.")
        self._prompt_tokens = self._counter("prompt_tokens", "Tokens of prompts, cached or not.")
        self._cached_tokens = self._counter("cache_hit_tokens", "Tokens of prompts that were found in the cache.")
        self._reply_tokens = self._counter("reply_tokens", "Decoding steps of all replies.")
        self.responses = self._counter("responses", "Responses to chat requests.", "status")
        self.replies = self._counter("replies", "Finished replies, by where they came from.", "source")
        self._gauge("queue_length", "Replies that wait for room.", lambda: engine.waiting)
        self._gauge("running_replies", "Replies under way.", lambda: replies_in(scheduler.seated))
        self._gauge("cache_capacity_tokens", "What the cache can hold.", lambda: scheduler.cache.capacity)
        self._gauge(
            "cache_used_tokens",
            "What replies under way hold.",
            lambda: scheduler.cache.capacity - scheduler.cache.spare,
        )

    def timer(self, job: Replying, arrived: float) -> Callable[[], None]:
        """To be called after each of the job's tokens."""
        last: float | None = None

        def note_token() -> None:
            nonlocal last
            now = time.monotonic()
            if last is None:
                self._first_token.observe(now - arrived)
                self._prompt_tokens.inc(len(job.request.prompted.ids))
                self._cached_tokens.inc(job.cached_tokens)
            else:
                self._token_latency.observe(now - last)
            self._reply_tokens.inc()
            last = now

        return note_token

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"pangu_{name}", meaning, registry=self.registry, buckets=_SECONDS)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"pangu_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"pangu_{name}", meaning, registry=self.registry).set_function(read)


class CountResponses:
    def __init__(self, app: ASGIApp, path: str, counter: Counter) -> None:
        self._app, self._path, self._counter = app, path, counter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count(message: Message) -> None:
            if "status" in message:
                self._counter.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, count if scope.get("path") == self._path else send)
