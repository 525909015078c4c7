"""Errors in OpenAI's form. Clients retry a 5xx, so bad input must never give one."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pangu_dialogue.console import printable
from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.serve.schema import MAX_BODY_BYTES


def _error(status: int, message: str, param: str | None = None) -> JSONResponse:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return JSONResponse({"error": {"message": printable(message), "type": kind, "param": param, "code": None}}, status)


def add_error_handling(app: FastAPI) -> None:
    app.add_middleware(_BodyLimit)

    @app.exception_handler(RequestValidationError)
    def invalid_request(_: Request, error: RequestValidationError) -> JSONResponse:
        problem = error.errors()[0]
        # Left out: "body", and pydantic's names for the members of a union.
        path = [str(part) for part in problem["loc"][1:] if isinstance(part, int) or part.isidentifier()]
        if problem["type"] == "json_invalid" or not path:
            return _error(400, "The body must be a JSON object, sent with Content-Type: application/json.")
        param = ".".join(path)
        return _error(400, f"{param}: {problem['msg'].removeprefix('Value error, ')}.", param)

    @app.exception_handler(PanguDialogueError)
    def invalid_option(_: Request, error: PanguDialogueError) -> JSONResponse:
        return _error(400, str(error))

    @app.exception_handler(HTTPException)
    def refused(_: Request, error: HTTPException) -> JSONResponse:
        response = _error(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    def failed(_: Request, __: Exception) -> JSONResponse:
        return _error(500, "The server failed to reply. Its log has the cause.")


class _BodyLimit:
    """Counts the body as it arrives, since Content-Length may be absent."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > MAX_BODY_BYTES:
                raise HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes. Send fewer turns.")
            return message

        await self._app(scope, receive_within_limit, send)
