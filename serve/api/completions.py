"""Formats replies as OpenAI's chat completions, either whole or as server-sent events."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

from fastapi.sse import format_sse_event
from starlette.exceptions import HTTPException

from pangu_dialogue.model.chat.reply import ReplyOutput
from pangu_dialogue.model.engine.outputs import TokenLogprob
from pangu_dialogue.serve.api import schema
from pangu_dialogue.serve.api.schema import (
    ChatCompletion,
    ChatRequest,
    Choice,
    Logprobs,
    PromptDetails,
    ReplyMessage,
    Usage,
)
from pangu_dialogue.serve.api.service import PendingChoices
from pangu_dialogue.serve.http_errors import error_body


class CompletionFormatter:
    def __init__(self, model_name: str, body: ChatRequest, choices: PendingChoices) -> None:
        self._body, self._choices = body, choices
        self._header: dict[str, Any] = {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model_name,
            "dropped_turns": choices.request.dropped_turns,
            "filtered_turns": choices.request.filtered_turns,
            "truncated": choices.request.is_truncated,
        }

    async def whole(self) -> ChatCompletion:
        outputs = {index: chunk.output async for index, chunk in self._choices if chunk.output}
        choices = [
            Choice(
                index=index,
                message=ReplyMessage(content=output.chosen.text),
                logprobs=self._logprobs(output.chosen.logprobs),
                **_final_fields(output),
            )
            for index, output in sorted(outputs.items())
        ]
        return ChatCompletion(**self._header, choices=choices, usage=self._usage(outputs))

    async def events(self) -> AsyncIterator[bytes]:
        outputs: dict[int, ReplyOutput] = {}
        for index in range(self._body.num_choices):
            yield self._delta(index, {"role": "assistant", "content": ""})
        try:
            async for index, chunk in self._choices:
                if chunk.text or chunk.logprobs:
                    logprobs = self._logprobs(chunk.logprobs)
                    yield self._delta(index, {"content": chunk.text}, logprobs=logprobs and logprobs.model_dump())
                if chunk.output:
                    outputs[index] = chunk.output
                    yield self._delta(index, {}, **_final_fields(chunk.output))
        except HTTPException as error:  # The status has been sent, and a stream that just ended would look complete.
            yield _event(error_body(error.status_code, error.detail))
            return
        if self._body.stream_options and self._body.stream_options.include_usage:
            yield self._chunk(choices=[], usage=self._usage(outputs).model_dump())
        yield format_sse_event(data_str="[DONE]")

    def _delta(self, index: int, delta: dict[str, str], **fields: Any) -> bytes:
        return self._chunk(choices=[{"index": index, "delta": delta, "logprobs": None, "finish_reason": None} | fields])

    def _chunk(self, **fields: Any) -> bytes:
        return _event({**self._header, "object": "chat.completion.chunk", **fields})

    def _usage(self, outputs: dict[int, ReplyOutput]) -> Usage:
        prompt_tokens = len(self._choices.request.generation.prompt_ids)
        completion_tokens = sum(len(output.chosen.token_ids) for output in outputs.values())
        return Usage(
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            total_tokens=prompt_tokens + completion_tokens,
            prompt_tokens_details=PromptDetails(cached_tokens=outputs[0].num_cached_tokens),
        )

    def _logprobs(self, tokens: Sequence[TokenLogprob]) -> Logprobs | None:
        if not self._body.logprobs:
            return None
        content = [
            schema.TokenLogprob(
                **_token_fields(token.token_bytes, token.logprob),
                top_logprobs=[schema.Alternative(**_token_fields(*alternative)) for alternative in token.alternatives],
            )
            for token in tokens
        ]
        return Logprobs(content=content)


def _token_fields(token_bytes: bytes, logprob: float) -> dict[str, Any]:
    return {"token": token_bytes.decode(errors="backslashreplace"), "logprob": logprob, "bytes": list(token_bytes)}


def _final_fields(output: ReplyOutput) -> dict[str, Any]:
    reply = output.chosen.as_reply()
    return {"finish_reason": reply.finish_reason, "source": reply.source, "facts": reply.facts}


def _event(data: dict[str, Any]) -> bytes:
    # json.dumps escapes to ASCII. That matters, because some clients end a line at U+2028 or U+0085.
    return format_sse_event(data_str=json.dumps(data))
