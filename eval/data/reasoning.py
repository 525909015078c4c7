"""A reasoning model's thoughts, which are no part of its reply."""

import re

_TAG = r"(?:think|thinking|thought|reasoning|seed:think)"
_OPENING, _CLOSING = rf"(?:<{_TAG}>|◁think▷|\[THINK\])", rf"(?:</{_TAG}>|◁/think▷|\[/THINK\])"
_BLOCK = re.compile(rf"{_OPENING}.*?(?:{_CLOSING}|\Z)", re.DOTALL | re.IGNORECASE)
_LONE_CLOSING = re.compile(_CLOSING, re.IGNORECASE)
_WRAPPED_REPLY = re.compile(r"\A\s*<answer>(.*?)(?:</answer>\s*)?\Z", re.DOTALL)

ONLY_REASONING = "it holds only reasoning, and no reply"


def without_reasoning(text: str) -> str | None:
    """None if there was nothing else.

    A block that was cut off has no closing tag. One that the chat template opened has no opening tag.
    Some models put the reply that follows into tags of its own.
    """
    reply = _LONE_CLOSING.split(_BLOCK.sub("", text))[-1]
    return text if reply == text else _WRAPPED_REPLY.sub(r"\1", reply).strip() or None


def true_reply(text: str) -> str | None:
    """A reference as it is scored. None if it is blank."""
    reply = without_reasoning(text)
    return reply if reply and not reply.isspace() else None
