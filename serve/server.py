"""Run a web application beside the engines that it uses, until a signal asks for the end."""

import signal
import socket
import threading
from collections.abc import Sequence
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from pangu_dialogue.console import notice
from pangu_dialogue.serve.listening import url_of
from pangu_dialogue.serve.service import Service

_IDLE_S, _TO_FINISH_S = 0.2, 600


def serve_with_engine(app: ASGIApp, listener: socket.socket, label: str, services: Sequence[Service]) -> None:
    """The engines get this thread, which has loaded them. A second team of OpenMP threads would slow both down."""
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
        for service in services:
            service.work(_IDLE_S if len(services) == 1 else 0.005)
        if not services:
            web.join(_IDLE_S)
