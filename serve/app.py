"""The HTTP routes."""

import time
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.responses import StreamingResponse

from pangu_dialogue.model.chatbot import Chatbot
from pangu_dialogue.serve.completions import as_events, complete
from pangu_dialogue.serve.http_errors import add_error_handling
from pangu_dialogue.serve.schema import ChatCompletion, ChatRequest


def create_app(chatbot: Chatbot) -> FastAPI:
    # FastAPI's documentation pages load their scripts from the internet.
    app = FastAPI(title="PanGu-Dialogue", version=version("pangu-dialogue"), docs_url=None, redoc_url=None)
    add_error_handling(app)
    started = int(time.time())

    # Not async: decoding blocks, so it runs in a worker thread and /health keeps answering.
    @app.post("/v1/chat/completions", response_model=ChatCompletion)
    def chat_completions(request: ChatRequest) -> ChatCompletion | StreamingResponse:
        completion = complete(chatbot, request)
        if not request.stream:
            return completion
        include_usage = bool(request.stream_options and request.stream_options.include_usage)
        return StreamingResponse(as_events(completion, include_usage=include_usage), media_type="text/event-stream")

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": chatbot.name, "object": "model", "created": started, "owned_by": "pangu-dialogue"}
        return {"object": "list", "data": [model]}

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app
