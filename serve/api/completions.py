"""Replies in OpenAI's form, whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.exceptions import HTTPException

from pangu_dialogue.model.chat.chatbot import Chatbot, last_piece
from pangu_dialogue.model.engine.hypotheses import Hypothesis
from pangu_dialogue.serve.api.schema import (
    Alternative,
    ChatCompletion,
    ChatRequest,
    Choice,
    Logprobs,
    PromptDetails,
    ReplyMessage,
    TokenLogprob,
    Usage,
)
from pangu_dialogue.serve.api.service import Progress, Replies
from pangu_dialogue.serve.http_errors import error_body


class Completion:
    def __init__(self, chatbot: Chatbot, request: ChatRequest, replies: Replies) -> None:
        self._spelling, self._request, self._replies = chatbot.engine.spelling, request, replies
        self._header: dict[str, Any] = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": chatbot.name,
            "dropped_turns": replies.request.dropped_turns,
            "filtered_turns": replies.request.filtered_turns,
            "truncated": replies.request.is_truncated,
        }

    async def whole(self) -> ChatCompletion:
        finished = sorted([progress async for progress in self._replies], key=lambda each: each.choice)
        choices = [
            Choice(
                index=each.choice,
                message=ReplyMessage(content=each.text),
                logprobs=self._logprobs(each.steps),
                **_ending(each),
            )
            for each in finished
        ]
        return ChatCompletion(**self._header, choices=choices, usage=self._usage(finished))

    async def events(self) -> AsyncIterator[str]:
        told = [Progress(choice, "", ()) for choice in range(len(self._replies.jobs))]
        for each in told:
            yield self._delta(each.choice, {"role": "assistant", "content": ""})
        try:
            async for now in self._replies:
                before, told[now.choice] = told[now.choice], now
                text = last_piece(before.text, now.reply) if now.reply else now.text[len(before.text) :]
                logprobs = self._logprobs(now.steps[len(before.steps) :])
                if text or (logprobs and logprobs.content):
                    yield self._delta(now.choice, {"content": text}, logprobs=logprobs and logprobs.model_dump())
                if now.reply:
                    yield self._delta(now.choice, {}, **_ending(now))
        except HTTPException as error:  # A stream that just ended would look like success.
            yield _event(error_body(error.status_code, error.detail))
            return
        if self._request.stream_options and self._request.stream_options.include_usage:
            yield self._chunk(choices=[], usage=self._usage(told).model_dump())
        yield "data: [DONE]\n\n"

    def _delta(self, index: int, delta: dict[str, str], **fields: Any) -> str:
        return self._chunk(choices=[{"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | fields])

    def _chunk(self, **fields: Any) -> str:
        return _event({**self._header, "object": "chat.completion.chunk", **fields})

    def _usage(self, finished: Sequence[Progress]) -> Usage:
        prompt_tokens, reply_tokens = len(self._replies.request.prompted.ids), sum(each.tokens for each in finished)
        return Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=reply_tokens,
            total_tokens=prompt_tokens + reply_tokens,
            prompt_tokens_details=PromptDetails(cached_tokens=self._replies.jobs[0].cached_tokens),
        )

    def _logprobs(self, steps: Sequence[Hypothesis]) -> Logprobs | None:
        """The end token, and the one that completes a stop string, are not listed."""
        if not self._request.logprobs:
            return None
        return Logprobs(content=[self._logprob(step) for step in steps if not step.has_ended])

    def _logprob(self, step: Hypothesis) -> TokenLogprob:
        def describe(token: int, logprob: float) -> dict[str, Any]:
            spelled = self._spelling.of(token, len(step.tokens) == 1 and not self._replies.request.prompted.begun)
            return {"token": spelled.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(spelled)}

        others = [Alternative(**describe(*each)) for each in step.alternatives]
        return TokenLogprob(**describe(step.token, step.log_probability), top_logprobs=others)


def _ending(finished: Progress) -> dict[str, Any]:
    return {name: getattr(finished.reply, name) for name in ("finish_reason", "source", "facts")}


def _event(data: dict[str, Any]) -> str:
    # Escaped to ASCII, since some readers end a line at U+2028 or U+0085.
    return f"data: {json.dumps(data)}\n\n"
