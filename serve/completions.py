"""From a chat request to its completion, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from pangu_dialogue.model.chatbot import Chatbot, Reply
from pangu_dialogue.serve.schema import ChatCompletion, ChatRequest, Choice, ReplyMessage, Usage


def complete(chatbot: Chatbot, request: ChatRequest) -> ChatCompletion:
    conversation = request.conversation(must_alternate=chatbot.chat_format.separators.reply_stride == 2)
    replies = chatbot.answer([conversation] * (request.n or 1), request.options())
    prompt_tokens, reply_tokens = replies[0].prompt_tokens, sum(reply.reply_tokens for reply in replies)
    return ChatCompletion(
        id=f"chatcmpl-{uuid.uuid4().hex}",
        created=int(time.time()),
        model=chatbot.name,
        choices=[_choice(index, reply, request.stop_strings()) for index, reply in enumerate(replies)],
        usage=Usage(
            prompt_tokens=prompt_tokens, completion_tokens=reply_tokens, total_tokens=prompt_tokens + reply_tokens
        ),
        dropped_turns=replies[0].dropped_turns,
    )


def _choice(index: int, reply: Reply, stop_strings: list[str]) -> Choice:
    cut = min((reply.text.index(stop) for stop in stop_strings if stop in reply.text), default=None)
    stopped = reply.ended or cut is not None
    return Choice(
        index=index, message=ReplyMessage(content=reply.text[:cut]), finish_reason="stop" if stopped else "length"
    )


def as_events(completion: ChatCompletion, *, include_usage: bool) -> Iterator[str]:
    """A finished completion in the streaming format, for clients that speak no other."""
    header = completion.model_dump(include={"id", "created", "model", "dropped_turns"})

    def event(**fields: Any) -> str:
        # Escaped to ASCII, since some readers end a line at U+2028 or U+0085.
        return f"data: {json.dumps({**header, 'object': 'chat.completion.chunk', **fields})}\n\n"

    for choice in completion.choices:
        yield event(choices=[{"index": choice.index, "delta": choice.message.model_dump(), "finish_reason": None}])
        yield event(choices=[{"index": choice.index, "delta": {}, "finish_reason": choice.finish_reason}])
    if include_usage:
        yield event(choices=[], usage=completion.usage.model_dump())
    yield "data: [DONE]\n\n"
