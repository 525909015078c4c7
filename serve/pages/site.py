"""What the chat server and the rating server share: errors, access, and pages that load nothing from outside."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Receive, Scope, Send

from pangu_dialogue.pages import render_page
from pangu_dialogue.serve.access import AccessRules
from pangu_dialogue.serve.http_errors import add_error_handling, error_response

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def new_site(api_prefix: str, rules: AccessRules, page: str, **page_values: Any) -> FastAPI:
    # FastAPI's documentation pages load their scripts from the internet.
    app = FastAPI(title="PanGu-Dialogue", version=version("pangu-dialogue"), docs_url=None, redoc_url=None)
    add_error_handling(app)
    app.add_middleware(AccessCheck, rules=rules, api_prefix=api_prefix)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    html = render_page(Path(__file__).with_name(page), needs_key=bool(rules.key), **page_values)

    @app.get("/", include_in_schema=False)
    async def home() -> HTMLResponse:
        return HTMLResponse(html, headers=_PAGE_HEADERS)

    return app


class AccessCheck:
    """Checks the host and the key before the body is read. Only the routes under `api_prefix` need the key."""

    def __init__(self, app: ASGIApp, rules: AccessRules, api_prefix: str) -> None:
        self._app, self._rules, self._api_prefix = app, rules, api_prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._refusal(scope) or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> ASGIApp | None:
        headers = dict(scope.get("headers", ()))
        host = headers[b"host"].decode("latin-1") if b"host" in headers else None
        if not self._rules.allows_host(host):
            message = (
                f"This server does not answer for the host {host!r:.80}. Start it with --allow-host and that name."
            )
            return error_response(403, message)
        is_open = not scope.get("path", "").startswith(self._api_prefix)
        if is_open or self._rules.allows_authorization(headers.get(b"authorization", b"")):
            return None
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        return error_response(401, message, None, **{"WWW-Authenticate": "Bearer"})
