"""Clean, train, evaluate and serve open-domain Chinese dialogue models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pangu_dialogue.errors import PanguDialogueError

if TYPE_CHECKING:
    from pangu_dialogue.decoding import DecodingOptions
    from pangu_dialogue.model.chat.chatbot import Chatbot
    from pangu_dialogue.model.chat.reply import Reply

__all__ = ["Chatbot", "DecodingOptions", "PanguDialogueError", "Reply"]

# Loaded on first use, so that `--help` and the data pipeline never wait for torch.
_LAZY_MODULES = {
    "Chatbot": "model.chat.chatbot",
    "DecodingOptions": "decoding",
    "Reply": "model.chat.reply",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
