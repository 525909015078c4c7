"""OpenAI's chat completion request and response, with our decoding options as extra fields."""

from itertools import groupby
from operator import attrgetter
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from pangu_dialogue.model.chatbot import Conversation
from pangu_dialogue.model.options import DEFAULT_PRESET, DecodingOptions, decoding_options

MAX_BODY_BYTES = 2**20
MAX_MESSAGES = 2000
MAX_CHOICES = 8


def _valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it holds a lone surrogate") from None
    return text


Text = Annotated[str, AfterValidator(_valid_unicode)]
FinishReason = Literal["stop", "length"]


class TextPart(BaseModel):
    type: Literal["text"]
    text: Text


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | list[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)

    @property
    def is_turn(self) -> bool:
        return self.role in ("user", "assistant")


def _with_a_turn(messages: list[Message]) -> list[Message]:
    if not any(message.is_turn for message in messages):
        raise ValueError("there is nothing to reply to. Add a user message")
    return messages


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Clients send explicit nulls and fields that we don't know, so both are let through."""

    messages: Annotated[list[Message], Field(max_length=MAX_MESSAGES), AfterValidator(_with_a_turn)]
    model: Text | None = None
    n: int | None = Field(default=None, ge=1, le=MAX_CHOICES)
    stop: Text | Annotated[list[Text], Field(max_length=4)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = None

    # DecodingOptions checks the ranges of these.
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    preset: Text | None = None
    top_k: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    no_repeat_ngram_size: int | None = None

    def conversation(self, *, must_alternate: bool) -> Conversation:
        """For a model that marks its speakers, one speaker's messages in a row become one turn."""
        system = "\n".join(message.text for message in self.messages if not message.is_turn)
        said = [message for message in self.messages if message.is_turn]
        runs = (run for _, run in groupby(said, attrgetter("role"))) if must_alternate else ([each] for each in said)
        return Conversation(["\n".join(message.text for message in run) for run in runs], system or None)

    def options(self) -> DecodingOptions:
        given = self.model_dump(include=set(DecodingOptions.model_fields), exclude_none=True)
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        # Null means "not given" here, so clients of other servers switch these off with 0.
        given |= {name: None for name in ("top_k", "no_repeat_ngram_size") if given.get(name) == 0}
        return decoding_options(self.preset or DEFAULT_PRESET).but(**given)

    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if stop]


class ReplyMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str


class Choice(BaseModel):
    index: int
    message: ReplyMessage
    finish_reason: FinishReason


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Usage
    dropped_turns: int = Field(description="How many of the oldest turns did not fit the model's context.")
