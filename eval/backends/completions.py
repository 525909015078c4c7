"""What a server's response says: its reply, how that ended, and which model gave it."""

import re
from typing import Any, get_args

from pangu_dialogue.eval.backends.base import Answer
from pangu_dialogue.eval.backends.token_limit import RAISE_THE_LIMIT
from pangu_dialogue.eval.data.reasoning import ONLY_REASONING
from pangu_dialogue.model.chat.reply import ReplySource

_CUT_OFF = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
_BROKEN_OFF = ("error", "abort", "network_error", "insufficient_system_resource")
_BLOCKED = ("content_filter", "sensitive")
_MONTH, _DAY = "(?:0[1-9]|1[0-2])", "(?:0[1-9]|[12][0-9]|3[01])"
# As in gpt-4o-2024-08-06, gpt-4-0613, mistral-large-2407, gemini-1.5-pro-002, qwen2:latest and a hub id's @main.
_VERSION = rf"[-_@:](?:(?:(?:20)?\d\d-?)?{_MONTH}-?{_DAY}|2\d{_MONTH}|00\d|latest)|@main"


def answer_of(completion: Any) -> Answer:
    """Raises ValueError if this is no chat completion."""
    try:
        choice = completion["choices"][0]
        message, reason = choice["message"], str(choice.get("finish_reason")).lower()
        text = _text_of(message.get("content"))
        model = completion.get("model")
        f"{text}{model}".encode()
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(error) from None
    source = "fallback" if reason in _BLOCKED else choice.get("source")  # Our own server names a source.
    answer = Answer(
        text,
        source=source if source in get_args(ReplySource) else None,
        is_cut=reason in _CUT_OFF,
        model=model if model and isinstance(model, str) else None,
    )
    if reason in _BROKEN_OFF:
        return answer.failing(f"it broke off, with the finish reason {reason}")
    if text and text.strip():
        return answer
    if answer.is_cut:
        return answer.failing(f"it reached the token limit before it began to reply; {RAISE_THE_LIMIT}")
    if message.get("reasoning_content") or message.get("reasoning"):
        return answer.failing(ONLY_REASONING)
    if text is None or reason in _BLOCKED:
        return answer.failing(f"it gave no text, with the finish reason {reason}")
    return answer


def _text_of(content: Any) -> str | None:
    """A list of parts may hold reasoning beside the text."""
    if content is None or isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part["type"] == "text") or None


def is_version_of(model: str, name: str) -> bool:
    """Whether `model` is `name` itself, or a dated release of it. Either may leave out the publisher."""
    model, name = model.casefold(), re.sub("[-:]latest$", "", name.casefold())
    if ("/" in model) != ("/" in name):
        model, name = model.rpartition("/")[2], name.rpartition("/")[2]
    return bool(re.fullmatch(f"{re.escape(name)}(?:{_VERSION})?", model))
