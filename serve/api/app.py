"""The HTTP routes."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import Response
from fastapi.sse import EventSourceResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from pangu_dialogue.decoding import DEFAULT_PRESET
from pangu_dialogue.serve.access import AccessRules
from pangu_dialogue.serve.api.completions import CompletionFormatter
from pangu_dialogue.serve.api.metrics import CountResponses
from pangu_dialogue.serve.api.schema import ChatCompletion, ChatRequest
from pangu_dialogue.serve.api.service import ENGINE_DEAD, PendingChoices, Service
from pangu_dialogue.serve.http_errors import ErrorResponse
from pangu_dialogue.serve.pages.site import new_site

_CHAT = "/v1/chat/completions"
_ERRORS: dict[int | str, dict[str, Any]] = {kind: {"model": ErrorResponse} for kind in ("4XX", "5XX")}
# nginx would otherwise hold a stream back until its buffer is full.
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def create_app(service: Service, rules: AccessRules, cors_origins: Sequence[str] = ()) -> FastAPI:
    chatbot, started, watchers = service.chatbot, int(time.time()), set[asyncio.Task[None]]()
    presets = {name: options.model_dump() for name, options in chatbot.presets.items()}
    app = new_site("/v1", rules, "chat.html", model=chatbot.name, presets=presets, default_preset=DEFAULT_PRESET)
    app.add_middleware(CountResponses, path=_CHAT, counter=service.metrics.responses)
    if cors_origins:
        app.add_middleware(CORSMiddleware, allow_origins=cors_origins, allow_methods=["*"], allow_headers=["*"])

    @app.post(_CHAT, response_model=ChatCompletion, responses={200: {"content": {"text/event-stream": {}}}, **_ERRORS})
    async def chat_completions(body: ChatRequest, request: Request) -> ChatCompletion | EventSourceResponse:
        choices = await service.submit(body, request.client.host if request.client else None)
        # The event loop holds only a weak reference to a task.
        watchers.add(watcher := asyncio.create_task(_abort_on_disconnect(request, choices)))
        watcher.add_done_callback(watchers.discard)
        formatter = CompletionFormatter(chatbot.name, body, choices)
        if body.stream:
            return EventSourceResponse(formatter.events(), headers=_STREAM_HEADERS)
        return await formatter.whole()

    model = {"id": chatbot.name, "object": "model", "created": started, "owned_by": "pangu-dialogue"}
    model["presets"] = presets

    @app.get("/v1/models", responses=_ERRORS)
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}", responses=_ERRORS)
    async def one_model(name: str) -> dict[str, Any]:
        if name != chatbot.name:
            raise HTTPException(404, f"This server has only the model {chatbot.name}.")
        return model

    @app.get("/health", responses=_ERRORS)
    async def health() -> dict[str, str]:
        if not service.is_alive:
            raise HTTPException(503, ENGINE_DEAD)
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _abort_on_disconnect(request: Request, choices: PendingChoices) -> None:
    """The server also reports a disconnect once the response is complete, so this always ends."""
    while (await request.receive())["type"] != "http.disconnect":
        pass
    choices.abort()
