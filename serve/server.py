"""Run the HTTP API."""

import ipaddress
import socket
from pathlib import Path

import uvicorn

from pangu_dialogue.console import notice, warn
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.model.chatbot import Chatbot
from pangu_dialogue.serve.app import create_app


def serve(model: str | Path, host: str, port: int) -> None:
    # The port is taken first, so that a clash is reported before a long load.
    with _listen(host, port) as listener:
        chatbot = Chatbot.load(model)
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            warn(f"{host} can be reached from other machines, and the server asks for no key.")
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        notice(f"Serving {chatbot.name} at {url}/v1 (Ctrl-C stops it)")
        uvicorn.Server(uvicorn.Config(create_app(chatbot), log_level="warning")).run(sockets=[listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
