"""Between the web server's event loop and the engine's thread: admission, hand-over, and the engine's health."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from pangu_dialogue.console import notice
from pangu_dialogue.data_pipeline.cleaning.normalizers.masking import mask_personal_data
from pangu_dialogue.errors import ModelError
from pangu_dialogue.model.chat.chatbot import Chatbot
from pangu_dialogue.model.chat.replying import Reply, Replying, Request
from pangu_dialogue.model.engine.hypotheses import Hypothesis
from pangu_dialogue.serve.api.cache_scopes import CacheScopes, Caller
from pangu_dialogue.serve.api.metrics import Metrics
from pangu_dialogue.serve.http_errors import SERVER_FAULT

ENGINE_DEAD = "The engine has died, and the server must be started again. Its log has the cause."
_log = logging.getLogger("uvicorn.error")


class Progress(NamedTuple):
    """All that is settled of one choice so far. `steps` comes early only if it was asked for."""

    choice: int
    text: str
    steps: Sequence[Hypothesis]
    reply: Reply | None = None
    tokens: int = 0


class Replies:
    """The choices of one request, as the event loop sees them."""

    def __init__(self, request: Request, caller: Caller, jobs: Sequence[Replying]) -> None:
        self.request, self.caller, self.jobs = request, caller, jobs
        self._loop, self._news = asyncio.get_running_loop(), asyncio.Queue[Progress | HTTPException]()

    def tell(self, news: Progress | HTTPException) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    def cancel(self) -> None:
        for job in self.jobs:
            job.is_cancelled = True
        self.tell(HTTPException(499, "The client has left."))

    async def __aiter__(self) -> AsyncIterator[Progress]:
        unfinished = len(self.jobs)
        while unfinished:
            news = await self._news.get()
            if isinstance(news, HTTPException):
                self.cancel()
                raise news
            unfinished -= bool(news.reply)
            yield news


class Service:
    def __init__(self, chatbot: Chatbot, max_queue: int, log_messages: bool = False) -> None:
        self.chatbot, self._engine, self.metrics = chatbot, chatbot.engine, Metrics(chatbot.engine)
        self._max_queue, self._log_messages = max_queue, log_messages
        self._being_prepared, self.is_alive, self._scopes = 0, True, CacheScopes()

    def work(self, idle_s: float) -> None:
        """One step, on the engine's thread."""
        if not self._engine.wait_for_work(idle_s):
            return
        if self.is_alive:
            try:
                self._engine.step()
            except (MemoryError, torch.OutOfMemoryError):
                _log.exception("A step has run out of memory, and its replies have failed. Lower --cache-gib.")
            except Exception:  # A lost device fails every later step too, so a supervisor should replace the server.
                _log.exception("The engine has died.")
                self.is_alive = False
        if not self.is_alive:
            self._engine.abandon(ModelError(ENGINE_DEAD))

    async def start(
        self,
        prompt: Callable[[], Request],
        caller: Caller,
        *,
        choices: int = 1,
        streams: bool = False,
        with_steps: bool = False,
    ) -> Replies:
        """`prompt` runs on another thread, since tokenising a long history would hold every stream up."""
        if not self.is_alive:
            raise HTTPException(503, ENGINE_DEAD)
        if (waiting := self._engine.waiting + self._being_prepared) and waiting + choices > self._max_queue:
            raise HTTPException(429, f"{waiting} replies are waiting. Try again soon.", {"Retry-After": "1"})
        arrived = time.monotonic()
        self._being_prepared += choices
        try:
            request = await run_in_threadpool(prompt)
        finally:
            self._being_prepared -= choices
        # After a blocked message, the next request goes on from the same history and needs its scope.
        if not (request.ready and request.ready.source == "fallback"):
            request = request.in_cache_scope(self._scopes.take(caller, request.context))
        replies = Replies(request, caller, [self.chatbot.replying(request, at) for at in range(choices)])
        for choice, job in enumerate(replies.jobs):
            timer = self.metrics.timer(job, arrived)
            job.on_progress = partial(self._pass_on, replies, choice, timer, streams, with_steps)
            self._engine.submit(job)
        return replies

    def _pass_on(
        self, replies: Replies, choice: int, timer: Callable[[], None], streams: bool, with_steps: bool
    ) -> None:
        job, request = replies.jobs[choice], replies.request
        if job.error:
            _log.error("A reply has failed: %s", job.error)
            replies.tell(HTTPException(500, SERVER_FAULT))
            return
        timer()
        if job.is_done and job.chosen:
            self.metrics.replies.labels(job.reply.source).inc()
            whole = request.prompted.begun + job.reply.text
            if choice == 0 and job.reply.source != "fallback":  # A scope is handed on to one request only.
                self._scopes.offer(replies.caller, request.context, whole, request.prompted.cache_scope)
            replies.tell(Progress(choice, job.reply.text, job.chosen.steps, job.reply, len(job.chosen.tokens)))
            if self._log_messages:
                said, reply = map(mask_personal_data, (request.prompted.turns[-1], whole))
                notice(json.dumps({"said": said, "reply": reply}, ensure_ascii=False))
        elif streams:
            replies.tell(Progress(choice, job.early_text(), job.early_steps() if with_steps else ()))
