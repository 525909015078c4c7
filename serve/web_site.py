"""What the chat server and the rating server share: errors, the key, and pages that load nothing from outside."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles

from pangu_dialogue.pages import render_page
from pangu_dialogue.serve.http_errors import add_error_handling, error_response
from pangu_dialogue.serve.listening import KeyCheck

_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def new_site(api_prefix: str, api_key: str | None, page: str, **page_values: Any) -> FastAPI:
    # FastAPI's documentation pages load their scripts from the internet.
    app = FastAPI(title="PanGu-Dialogue", version=version("pangu-dialogue"), docs_url=None, redoc_url=None)
    add_error_handling(app)
    if api_key:
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        refusal = error_response(401, message, None, **{"WWW-Authenticate": "Bearer"})
        app.add_middleware(KeyCheck, key=api_key, prefix=api_prefix, refusal=refusal)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    html = render_page(Path(__file__).with_name(page), needs_key=bool(api_key), **page_values)

    @app.get("/", include_in_schema=False)
    async def home() -> HTMLResponse:
        return HTMLResponse(html, headers=_PAGE_HEADERS)

    return app
