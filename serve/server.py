"""Opens a port, and runs a web application on it until SIGTERM or Ctrl-C."""

import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from pangu_dialogue.console import notice
from pangu_dialogue.errors import ConfigError

_IDLE_S, _SHUTDOWN_S, _BACKLOG = 0.2, 600, 2048


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot listen on {host}:{port}: {cause}. Choose another --host or --port.") from None
    # Turn off Nagle's algorithm, which can delay a small chunk of a stream by 40 ms. Connections inherit this setting.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def run_site(app: ASGIApp, listener: socket.socket, label: str, work: Callable[[float], object] = time.sleep) -> None:
    """Runs the web server in the background, and calls `work` in a loop on this thread, with how long it may idle.

    That lets the engine stay on the thread that loaded it. On another, OpenMP would start a second, competing pool.
    """
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=_SHUTDOWN_S)
    server = uvicorn.Server(config)

    def stop(number: int, _: FrameType | None) -> None:
        if server.should_exit:  # A second signal exits at once, without finishing the running replies.
            raise SystemExit(128 + number)
        server.should_exit = True

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    web = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    notice(f"{label} at {_url_of(listener)} (Ctrl-C stops it)")
    web.start()
    while web.is_alive():
        work(_IDLE_S)
