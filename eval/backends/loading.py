"""From a command's MODEL to a system."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.backends.base import System
from pangu_dialogue.eval.backends.endpoint import KEY_VARIABLE, Endpoint
from pangu_dialogue.eval.backends.local import NO_AIDS, Aids, LocalModel
from pangu_dialogue.eval.backends.multi_device import ShardedModel
from pangu_dialogue.eval.backends.reply_file import ReplyFile


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


@dataclass(frozen=True)
class Access:
    quantize: Literal["int8"] | None = None
    devices: str | None = None
    concurrency: int = 4
    requests_per_minute: float | None = None
    aids: Aids = NO_AIDS
    _servers: list[str] = field(default_factory=list)

    def talker(self, name: str) -> System:
        """One that can answer anything."""
        if is_url(name):
            self._refuse_aids()
            return Endpoint(name, self.concurrency, self.requests_per_minute, self._key_variable(name))
        if self.devices:
            return ShardedModel(name, self.quantize, self.devices, self.aids)
        return LocalModel(name, self.quantize, self.aids)

    def _refuse_aids(self) -> None:
        if self.aids != NO_AIDS:
            raise ConfigError(
                "--knowledge, --retrieve-from and --safety are for a model on this machine. Leave them out."
            )

    def _key_variable(self, url: str) -> str:
        """Each server has its own, so that none is sent another's key."""
        if (server := re.split("(?<=[^/:])[/?#]", url)[0]) not in self._servers:
            self._servers.append(server)
        return KEY_VARIABLE + (f"_{place + 1}" if (place := self._servers.index(server)) else "")

    def ready_talker(self, name: str) -> System:
        """A model is loaded at once, so that no person waits for that or meets its faults."""
        if isinstance(system := self.talker(name), LocalModel):
            system.chatbot.reply(["你好"], decoding=DecodingOptions(max_tokens=1))
        return system

    def any_system(self, name: str) -> System:
        is_file = not is_url(name) and (Path(name).is_file() or name.endswith((".jsonl", ".json")))
        if (is_file or is_url(name)) and (self.quantize or self.devices):
            raise ConfigError("--quantize and --devices are for a model on this machine. Leave them out.")
        if is_file:
            self._refuse_aids()
        return ReplyFile(Path(name)) if is_file else self.talker(name)
