"""OpenAI's chat completion request and response, with our decoding options as extra fields."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, create_model
from pydantic.fields import FieldInfo

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.decoding import DEFAULT_PRESET, PRESETS, DecodingOptions
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.model.chat.messages import conversation_of
from pangu_dialogue.model.chat.reply import FinishReason, ReplySource
from pangu_dialogue.model.engine.core import MAX_OUTPUT_TOKENS, MAX_SEQUENCES

MAX_MESSAGES = 2000
MAX_CHOICES = 32
MAX_FACTS = 64
MAX_LOGPROBS = 100_000
# In a request, null means "use the preset's value". So these options are switched off with 0, as on other servers.
_OFF_AT_ZERO = ("top_k", "no_repeat_ngram_size")


def _valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("it holds a lone surrogate") from None
    return text


Text = Annotated[str, AfterValidator(_valid_unicode)]
ShortText = Annotated[str, Field(max_length=1000), AfterValidator(_valid_unicode)]


class TextPart(BaseModel):
    type: Literal["text"]
    text: Text


class RequestMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text | Annotated[list[TextPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


def _with_a_turn(messages: list[RequestMessage]) -> list[RequestMessage]:
    if not any(message.role in ("user", "assistant") for message in messages):
        raise ValueError("there is nothing to reply to. Add a user message")
    return messages


def _known_preset(name: str) -> str:
    if name not in PRESETS:
        raise ValueError(f"there is no such preset. Use one of {', '.join(PRESETS)}")
    return name


class StreamOptions(BaseModel):
    include_usage: bool | None = None


def _optional(name: str, field: FieldInfo) -> tuple[Any, None]:
    """A field of `DecodingOptions` with the same range, which may also be null."""
    limits = {key: getattr(bound, key) for bound in field.metadata for key in ("ge", "le", "lt") if hasattr(bound, key)}
    kind: Any = field.annotation
    if name in _OFF_AT_ZERO:
        limits["ge"] = 0
    return Annotated[kind | None, Field(**limits)], None


if TYPE_CHECKING:
    DecodingFields = BaseModel
else:
    DecodingFields = create_model(
        "DecodingFields", **{name: _optional(name, field) for name, field in DecodingOptions.model_fields.items()}
    )


class ChatRequest(DecodingFields):
    """Clients send explicit nulls and fields that we don't know, so both are let through."""

    messages: Annotated[
        list[RequestMessage], Field(max_length=MAX_MESSAGES, fail_fast=True), AfterValidator(_with_a_turn)
    ]
    facts: Annotated[list[Text], Field(max_length=MAX_FACTS, fail_fast=True)] | None = None
    model: Text | None = None
    n: int | None = Field(default=None, ge=1, le=MAX_CHOICES)
    stop: ShortText | Annotated[list[ShortText], Field(max_length=4)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    preset: Annotated[Text, AfterValidator(_known_preset)] | None = Field(default=None, examples=list(PRESETS))
    cache_salt: ShortText | None = Field(
        default=None, description="A secret. Requests with the same one share the cache."
    )
    user: Text | int | None = None
    prompt_cache_key: Text | None = None

    @property
    def num_choices(self) -> int:
        return self.n or 1

    def conversation(self) -> Conversation:
        messages = [{"role": message.role, "content": message.text} for message in self.messages]
        return conversation_of(messages, facts=self.facts or ())

    def options(self, presets: Mapping[str, DecodingOptions]) -> DecodingOptions:
        given = self.model_dump(include=set(DecodingOptions.model_fields), exclude_none=True)
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        given |= {name: None for name in _OFF_AT_ZERO if given.get(name) == 0}
        options, choices = presets[self.preset or DEFAULT_PRESET].but(**given), self.num_choices
        draws = options.candidates if options.samples else 1
        if choices * (draws * options.num_beams + options.retrieved) > MAX_SEQUENCES:
            raise ConfigError(
                f"n × (num_beams × candidates + retrieved) may be at most {MAX_SEQUENCES}. Lower one of them."
            )
        listed = choices * min(options.max_tokens, MAX_OUTPUT_TOKENS) * (1 + (self.top_logprobs or 0))
        if self.logprobs and listed > MAX_LOGPROBS:
            raise ConfigError(
                f"A response may list {MAX_LOGPROBS:,} log-probabilities. Lower n, max_tokens or top_logprobs."
            )
        return options

    def stop_strings(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop or ()) if stop]


class ReplyMessage(BaseModel):
    role: Literal["assistant"] = "assistant"
    content: str


class Alternative(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


class Logprobs(BaseModel):
    content: list[TokenLogprob]


class Choice(BaseModel):
    index: int
    message: ReplyMessage
    logprobs: Logprobs | None
    finish_reason: FinishReason
    source: ReplySource
    facts: list[str] = Field(description="The facts that the model was given for this reply.")


class PromptDetails(BaseModel):
    cached_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class ChatCompletion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Usage
    dropped_turns: int = Field(description="How many of the oldest messages did not fit the model's context.")
    filtered_turns: int = Field(description="How many messages the safety check has left out, in whole or in part.")
    truncated: bool = Field(description="Whether anything did not fit: whole messages, or a part of one message.")
