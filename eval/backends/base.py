"""The interface of a backend: questions in, answers out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.decoding import PRESETS, DecodingOptions
from pangu_dialogue.eval.data.reasoning import ONLY_REASONING, without_reasoning

RAISE_THE_LIMIT = "--set max_tokens=N gives it more room"


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """The command-line options that configure a backend. Each backend reads the ones that apply to it."""

    # For a local model.
    quantize: Literal["int8"] | None = None
    devices: str | None = None
    knowledge: str | None = None
    retrieve_from: str | None = None
    safety: str = "none"  # Off by default, so that an evaluation shows the replies that the check would block.
    # For an endpoint.
    concurrency: int = 4
    requests_per_minute: float | None = None

    def chatbot_arguments(self) -> dict[str, Any]:
        """The keyword arguments of `Chatbot.load`."""
        return {name: getattr(self, name) for name in ("quantize", "knowledge", "retrieve_from", "safety")}


class Question(NamedTuple):
    """A context to reply to. If there is a `reference`, a local model also reports its loss on that reply."""

    context: Conversation
    seed: int = 0
    reference: str | None = None

    def to_json(self) -> list[Any]:
        """Everything that the answer depends on, for use as a cache key."""
        messages = [[message.role, message.content, message.name] for message in self.context.messages]
        return [messages, self.context.equal_speakers, self.context.system, self.seed, self.reference]


class Answer(NamedTuple):
    """A reply, or a failure. A failure has an `error` and its text is None; an empty text is a valid reply.

    The answer cache stores the fields by position, so add new ones at the end.
    """

    text: str | None
    error: str | None = None
    reference_nats: float | None = None
    reference_tokens: int | None = None
    source: str | None = None
    facts: Sequence[str] = ()
    is_cut: bool = False  # A token limit ended the reply.
    model: str | None = None  # The model that an endpoint names in its response.

    def as_failure(self, error: str) -> "Answer":
        return Answer(None, error, model=self.model)

    def without_reasoning(self) -> "Answer":
        """Remove <think> blocks and the like. An answer that holds nothing else becomes a failure."""
        if self.text is None:
            return self
        if (text := without_reasoning(self.text)) is None:
            return self.as_failure(f"{ONLY_REASONING}; {RAISE_THE_LIMIT}" if self.is_cut else ONLY_REASONING)
        return self._replace(text=text)


class Backend(ABC):
    """Something whose replies can be evaluated."""

    name: str
    presets: Mapping[str, DecodingOptions] = PRESETS  # A model may replace some of them.

    @abstractmethod
    def answer(self, questions: Sequence[Question], decoding: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        """Yield each question's index and answer as soon as it is ready, in any order."""

    @abstractmethod
    def origin(self) -> Any:
        """Identify the backend among the inputs of an output folder, without loading it or sending a request."""

    @abstractmethod
    def fingerprint(self) -> Any:
        """JSON that changes whenever the answers might. It is part of the answer cache's key."""

    def applied_decoding(self, decoding: DecodingOptions) -> dict[str, Any]:
        """The decoding options that take effect on this backend, as a report lists them."""
        return {}

    def applied_options(self) -> dict[str, Any]:
        """The quantization, knowledge, retrieval and safety settings, as a report lists them."""
        return BackendOptions().chatbot_arguments()

    def lineage(self) -> list[dict[str, Any]]:
        """The training stages behind the model, if they are known."""
        return []
