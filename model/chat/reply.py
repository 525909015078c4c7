"""The types that pass through the chatbot, from a prepared request to its reply."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.model.engine.inputs import GenerationRequest
from pangu_dialogue.model.engine.outputs import TokenLogprob

ReplySource = Literal["generated", "retrieved", "calculated", "fallback"]
FinishReason = Literal["stop", "length", "content_filter"]


@dataclass(frozen=True)
class Reply:
    """`facts` are those that the model was given, or that were put into a retrieved reply."""

    text: str
    source: ReplySource
    finish_reason: FinishReason
    facts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Candidate:
    """A possible reply. If the caller has given the reply's start, a candidate holds only the rest."""

    text: str
    source: ReplySource
    token_ids: Sequence[int] = ()
    facts: Sequence[str] = ()
    # Of a generated candidate.
    mean_logprob: float = 0.0
    logprobs: Sequence[TokenLogprob] = ()
    is_truncated: bool = False
    # Of a retrieved candidate: how like this conversation its original context is, from 0 to 1.
    similarity: float = 0.0
    # By scorer's name. Empty if there was nothing to choose between.
    scores: dict[str, float] = field(default_factory=dict)

    def as_reply(self) -> Reply:
        if self.source == "fallback":
            return Reply(self.text, self.source, "content_filter")
        return Reply(self.text, self.source, "length" if self.is_truncated else "stop", tuple(self.facts))


@dataclass(frozen=True)
class ReplyRequest:
    """A conversation that has been checked and tokenized, with its facts and retrieved candidates."""

    options: DecodingOptions
    generation: GenerationRequest
    # The turns that are in the prompt.
    context: Conversation
    # A fallback or the calculator's answer. With one, the model does not run.
    fixed_reply: Candidate | None = None
    retrieved: Sequence[Candidate] = ()
    # The turns that a reply should not repeat. They may reach further back than the prompt.
    recent_turns: Sequence[str] = ()
    # The prompt after which candidates are rated.
    rating_history: Sequence[int] = ()
    # The facts that are in the prompt, and the value of the best fact.
    facts: Sequence[str] = ()
    first_fact_value: str = ""
    # How many of the caller's messages did not fit the context, and how many the safety check has left out.
    dropped_turns: int = 0
    filtered_turns: int = 0
    is_truncated: bool = False

    def in_cache_scope(self, scope: str) -> "ReplyRequest":
        return replace(self, generation=replace(self.generation, cache_scope=scope))


class ReplyOutput(NamedTuple):
    """The candidate that was chosen as the reply, and those that it was chosen from."""

    chosen: Candidate
    candidates: Sequence[Candidate]
    num_cached_tokens: int = 0


class ReplyChunk(NamedTuple):
    """What a stream adds to its earlier chunks. Only the last one has an `output`."""

    text: str
    logprobs: Sequence[TokenLogprob] = ()
    output: ReplyOutput | None = None
