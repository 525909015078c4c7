"""Run a web application until a signal asks for the end."""

import signal
import socket
import threading
import time
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from pangu_dialogue.console import notice
from pangu_dialogue.serve.listening import url_of

_IDLE_S, _TO_FINISH_S = 0.2, 600


def run_site(app: ASGIApp, listener: socket.socket, label: str, work: Callable[[float], object] = time.sleep) -> None:
    """`work` gets this thread, and may idle for the seconds that it is given.

    An engine belongs on the thread that has loaded it, since a second team of OpenMP threads would slow it down.
    """
    config = uvicorn.Config(app, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=_TO_FINISH_S)
    server = uvicorn.Server(config)

    def stop(number: int, _: FrameType | None) -> None:
        if server.should_exit:  # Whoever asks twice does not want to wait for the replies under way.
            raise SystemExit(128 + number)
        server.should_exit = True

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    web = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    notice(f"{label} at {url_of(listener)} (Ctrl-C stops it)")
    web.start()
    while web.is_alive():
        work(_IDLE_S)
