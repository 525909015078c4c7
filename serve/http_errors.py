"""Error responses in OpenAI's format. Clients retry after a 5xx, so bad input must never cause one."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pangu_dialogue.console import printable
from pangu_dialogue.errors import PanguDialogueError

MAX_BODY_BYTES = 2**20
_CODES = {401: "invalid_api_key", 413: "request_too_large", 429: "rate_limit_exceeded"}
SERVER_FAULT = "The server failed to reply. Its log has the cause."


class Problem(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(BaseModel):
    error: Problem


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return ErrorResponse(
        error=Problem(message=printable(message), type=kind, param=param, code=_CODES.get(status))
    ).model_dump()


def error_response(status: int, message: str, param: str | None = None, **headers: str) -> JSONResponse:
    return JSONResponse(error_body(status, message, param), status, headers)


def add_error_handling(app: FastAPI) -> None:
    app.add_middleware(BodyLimit)

    @app.exception_handler(RequestValidationError)
    def invalid_request(_: Request, error: RequestValidationError) -> JSONResponse:
        problem = error.errors()[0]
        # The field's path, without the leading "body" and without pydantic's names for the members of a union.
        path = [str(part) for part in problem["loc"][1:] if isinstance(part, int) or part.isidentifier()]
        if problem["type"] == "json_invalid" or not path:
            return error_response(400, "The body must be a JSON object, sent with Content-Type: application/json.")
        param = ".".join(path)
        return error_response(400, f"{param}: {problem['msg'].removeprefix('Value error, ')}.", param)

    @app.exception_handler(PanguDialogueError)
    def invalid_option(_: Request, error: PanguDialogueError) -> JSONResponse:
        return error_response(400, str(error))

    @app.exception_handler(HTTPException)
    def refused(_: Request, error: HTTPException) -> JSONResponse:
        return error_response(error.status_code, error.detail, **error.headers or {})

    @app.exception_handler(Exception)
    def failed(_: Request, __: Exception) -> JSONResponse:
        return error_response(500, SERVER_FAULT)


class BodyLimit:
    """Refuses a large body. It is counted as it arrives, since Content-Length may be absent.

    FastAPI's `max_body_size` is not used, because it answers in plain text and no handler can change that.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received, declared = 0, dict(scope.get("headers", ())).get(b"content-length", b"0")

        async def receive_within_limit() -> Message:
            nonlocal received
            if int(declared) <= MAX_BODY_BYTES:
                message = await receive()
                received += len(message.get("body", b""))
                if received <= MAX_BODY_BYTES:
                    return message
            raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send fewer turns.")

        await self._app(scope, receive_within_limit, send)
