"""Remove a reasoning model's <think> blocks, which are not part of its reply."""

import re

_TAG = r"(?:think|thinking|thought|reasoning|seed:think)"
_OPENING, _CLOSING = rf"(?:<{_TAG}>|◁think▷|\[THINK\])", rf"(?:</{_TAG}>|◁/think▷|\[/THINK\])"
_BLOCK = re.compile(rf"{_OPENING}.*?(?:{_CLOSING}|\Z)", re.DOTALL | re.IGNORECASE)
_LONE_CLOSING = re.compile(_CLOSING, re.IGNORECASE)
_WRAPPED_REPLY = re.compile(r"\A\s*<answer>(.*?)(?:</answer>\s*)?\Z", re.DOTALL)

ONLY_REASONING = "it holds only reasoning, and no reply"


def without_reasoning(text: str) -> str | None:
    """Return the reply alone, or None if the text holds only reasoning.

    The closing tag is missing if the block was cut off, and the opening tag is missing if the chat template wrote it.
    Some models also wrap the reply in <answer> tags.
    """
    reply = _LONE_CLOSING.split(_BLOCK.sub("", text))[-1]
    return text if reply == text else _WRAPPED_REPLY.sub(r"\1", reply).strip() or None


def clean_reference(text: str) -> str | None:
    """Return a reference without its reasoning, or None if that leaves it blank."""
    reply = without_reasoning(text)
    return reply if reply and not reply.isspace() else None
