"""Choose the backend for a command's MODEL argument."""

import re
from collections.abc import Sequence
from pathlib import Path

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.backends.base import Backend, BackendOptions
from pangu_dialogue.eval.backends.reply_file import ReplyFile


def load_backends(names: Sequence[str], options: BackendOptions) -> list[Backend]:
    """Load models and endpoints. Each kind is imported only if it is needed, since torch and openai load slowly."""
    servers = list(dict.fromkeys(_server_of(name) for name in names if _is_url(name)))
    backends: list[Backend] = []
    for name in names:
        if _is_url(name):
            from pangu_dialogue.eval.backends.endpoint import Endpoint

            _refuse_chatbot_options(options)
            backends.append(Endpoint(name, options, server_number=1 + servers.index(_server_of(name))))
        else:
            from pangu_dialogue.eval.backends.local import LocalModel
            from pangu_dialogue.eval.backends.multi_device import MultiDeviceModel

            backends.append((MultiDeviceModel if options.devices else LocalModel)(name, options))
    return backends


def load_static_backend(name: str, options: BackendOptions) -> Backend:
    """A static evaluation also accepts a file of replies, because its contexts are known in advance."""
    is_file = not _is_url(name) and (Path(name).is_file() or name.endswith((".jsonl", ".json")))
    if (is_file or _is_url(name)) and (options.quantize or options.devices):
        raise ConfigError("--quantize and --devices are for a model on this machine. Leave them out.")
    if not is_file:
        return load_backends([name], options)[0]
    _refuse_chatbot_options(options)
    return ReplyFile(Path(name))


def _is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def _server_of(url: str) -> str:
    """The URL up to its host and port."""
    return re.split("(?<=[^/:])[/?#]", url)[0]


def _refuse_chatbot_options(options: BackendOptions) -> None:
    if (options.knowledge, options.retrieve_from, options.safety) != (None, None, "none"):
        raise ConfigError("--knowledge, --retrieve-from and --safety are for a model on this machine. Leave them out.")
