"""Connects the web server's event loop with the engine's thread.

The engine's thread only decodes. Preparing a prompt and choosing among candidates run in the web server's thread pool,
so that neither holds up the engine or the other clients' streams.
"""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

import torch
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from pangu_dialogue.console import notice
from pangu_dialogue.data_pipeline.cleaning.normalizers.masking import mask_personal_data
from pangu_dialogue.errors import ModelError
from pangu_dialogue.model.chat.chatbot import Chatbot
from pangu_dialogue.model.chat.policy import ReplyStream
from pangu_dialogue.model.chat.reply import ReplyChunk, ReplyOutput, ReplyRequest
from pangu_dialogue.model.chat.tasks import EngineCoroutine, EngineTask
from pangu_dialogue.model.engine.outputs import RequestOutput
from pangu_dialogue.serve.api.cache_scopes import CacheScopes, Caller
from pangu_dialogue.serve.api.metrics import Metrics, ReplyTimer
from pangu_dialogue.serve.api.schema import ChatRequest
from pangu_dialogue.serve.http_errors import SERVER_FAULT

ENGINE_DEAD = "The engine has died, and the server must be started again. Its log has the cause."
_log = logging.getLogger("uvicorn.error")


class PendingChoices:
    """The `n` replies to one request. Iterating gives `(choice, chunk)`. Without streaming, each has a single chunk."""

    def __init__(self, chatbot: Chatbot, request: ReplyRequest, *, is_streamed: bool) -> None:
        self.request, self._chatbot, self._is_streamed = request, chatbot, is_streamed
        self._tasks, self._streams = list[EngineTask[ReplyOutput]](), list[ReplyStream]()
        self._loop = asyncio.get_running_loop()
        # A choice with its newest output, or with None once its task can be resumed. A bare None ends the iteration.
        self._events = asyncio.Queue[tuple[int, RequestOutput | None] | None]()

    def start(self, coroutine: EngineCoroutine[ReplyOutput], timer: ReplyTimer) -> None:
        """Add the next choice."""
        choice = len(self._tasks)

        def on_progress(output: RequestOutput) -> None:
            timer.record_token(output.num_cached_tokens)
            if self._is_streamed:
                self._post(choice, output)

        task = EngineTask(self._chatbot.engine, coroutine, on_progress, on_ready=partial(self._post, choice, None))
        self._tasks.append(task)
        self._streams.append(ReplyStream(self.request, self._chatbot.safety))
        if task.is_done:  # It did not need the model.
            timer.record_token(0)
            self._post(choice, None)

    def abort(self) -> None:
        for task in self._tasks:
            task.abort()
        self._events.put_nowait(None)

    async def __aiter__(self) -> AsyncIterator[tuple[int, ReplyChunk]]:
        unfinished = len(self._tasks)
        while unfinished:
            if (event := await self._events.get()) is None:
                raise HTTPException(499, "The client has left.")
            try:
                chunk = await self._next_chunk(*event)
            except Exception as error:
                _log.error("A reply has failed: %s", error)
                self.abort()
                raise HTTPException(500, SERVER_FAULT) from error
            if chunk:
                unfinished -= chunk.output is not None
                yield event[0], chunk

    async def _next_chunk(self, choice: int, output: RequestOutput | None) -> ReplyChunk | None:
        task, stream = self._tasks[choice], self._streams[choice]
        if output:
            return stream.update(output)
        if not task.is_done:
            await run_in_threadpool(task.resume)
        return stream.finish(task.result) if task.is_done else None

    def _post(self, choice: int, output: RequestOutput | None) -> None:
        """Any thread may call this."""
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, (choice, output))


class Service:
    """Admits requests, hands them to the chatbot, and keeps track of the engine's health."""

    def __init__(self, chatbot: Chatbot, max_queue: int, log_messages: bool = False) -> None:
        self.chatbot, self._engine, self.metrics = chatbot, chatbot.engine, Metrics(chatbot.engine)
        self._max_queue, self._log_messages = max_queue, log_messages
        self._num_preparing, self.is_alive, self._scopes = 0, True, CacheScopes()

    def step_engine(self, idle_timeout_s: float) -> None:
        """The engine's thread calls this in a loop."""
        if not self._engine.wait_for_work(idle_timeout_s):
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
            self._engine.fail_waiting(ModelError(ENGINE_DEAD))

    async def submit(self, body: ChatRequest, client_address: str | None) -> PendingChoices:
        if not self.is_alive:
            raise HTTPException(503, ENGINE_DEAD)
        if (waiting := self._engine.num_waiting + self._num_preparing) and waiting + body.num_choices > self._max_queue:
            raise HTTPException(429, f"{waiting} replies are waiting. Try again soon.", {"Retry-After": "1"})
        arrival_time = time.monotonic()
        caller = Caller((client_address, body.user, body.prompt_cache_key), body.cache_salt)
        self._num_preparing += body.num_choices
        try:
            request = await run_in_threadpool(self._prepare, body, caller)
        finally:
            self._num_preparing -= body.num_choices
        choices = PendingChoices(self.chatbot, request, is_streamed=bool(body.stream))
        for choice in range(body.num_choices):
            timer = ReplyTimer(self.metrics, arrival_time, len(request.generation.prompt_ids))
            choices.start(self._generate_reply(request, choice, caller), timer)
        return choices

    def _prepare(self, body: ChatRequest, caller: Caller) -> ReplyRequest:
        conversation, logprobs = body.conversation(), (body.top_logprobs or 0) if body.logprobs else None
        request = self.chatbot.prepare(conversation, body.options(self.chatbot.presets), body.stop_strings(), logprobs)
        if request.fixed_reply and request.fixed_reply.source == "fallback":
            # The client's next request continues from the history before the blocked message, so the scope is kept.
            return request
        return request.in_cache_scope(self._scopes.take(caller, request.context))

    def _generate_reply(self, request: ReplyRequest, choice: int, caller: Caller) -> EngineCoroutine[ReplyOutput]:
        output = yield from self.chatbot.generate_reply(request, choice)
        generation, source = request.generation, output.chosen.source
        whole_reply = generation.reply_prefix + output.chosen.text
        self.metrics.replies.labels(source).inc()
        if choice == 0 and source != "fallback":  # Only one later request may inherit a scope.
            self._scopes.offer(caller, request.context, whole_reply, generation.cache_scope)
        if self._log_messages:
            said, reply = map(mask_personal_data, (generation.context_turns[-1], whole_reply))
            notice(json.dumps({"said": said, "reply": reply}, ensure_ascii=False))
        return output
