"""What every system is asked, and what it answers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.decoding import DecodingOptions


class Question(NamedTuple):
    """With a `reference`, a local model also gives its loss on that."""

    context: Conversation
    seed: int = 0
    reference: str | None = None

    def to_json(self) -> list[Any]:
        """All that an answer depends on."""
        messages = [[message.role, message.content, message.name] for message in self.context.messages]
        return [messages, self.context.equal_speakers, self.context.system, self.seed, self.reference]


class Answer(NamedTuple):
    """A failure has an `error` and no text. An empty text is a reply like any other.

    `is_cut` says that a token limit ended it. `model` is the one that an endpoint says has answered.
    """

    text: str | None
    error: str | None = None
    reference_nats: float | None = None
    reference_tokens: int | None = None
    source: str | None = None
    facts: Sequence[str] = ()
    is_cut: bool = False
    model: str | None = None

    def failing(self, error: str) -> "Answer":
        return Answer(None, error, model=self.model)


class System(Protocol):
    name: str

    @property
    def presets(self) -> Mapping[str, DecodingOptions]:
        """`ranked` is the model's own."""

    def origin(self) -> Any:
        """Where it comes from, as one of the inputs of an output folder. Nothing is loaded or asked."""

    def fingerprint(self) -> Any:
        """JSON that changes if its answers would."""

    def decoding(self, options: DecodingOptions) -> dict[str, Any]:
        """Those of the options that reach it."""

    def answer(self, questions: Sequence[Question], options: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        """Each question's index and answer, as soon as it is ready."""
