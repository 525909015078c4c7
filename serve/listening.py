"""Take a port, and ask its callers for a key."""

import hmac
import ipaddress
import socket

from starlette.types import ASGIApp, Receive, Scope, Send

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError

_BACKLOG = 2048


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    if api_key is not None and not (api_key and all("!" <= sign <= "~" for sign in api_key)):
        raise ConfigError("--api-key: a header carries only ASCII without spaces, and not nothing. Choose another key.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port.") from None
    # Inherited by each connection. Without it, a small piece of a stream can wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not api_key and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        warn(f"{host} can be reached from other machines, and the server asks for no key. Pass --api-key.")
    return listener


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


class KeyCheck:
    """Answers with `refusal` for the paths under `prefix`, before any of the body is read."""

    def __init__(self, app: ASGIApp, key: str, prefix: str, refusal: ASGIApp) -> None:
        self._app, self._key, self._prefix, self._refusal = app, key.encode(), prefix, refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = dict(scope.get("headers", ())).get(b"authorization", b"").partition(b" ")
        has_key = hmac.compare_digest(key.strip(), self._key) and scheme.lower() == b"bearer"
        is_open = not scope.get("path", "").startswith(self._prefix)
        await (self._app if has_key or is_open else self._refusal)(scope, receive, send)
