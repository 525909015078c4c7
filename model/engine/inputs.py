"""What a caller can ask of the engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are chosen. A field that `DecodingOptions` also has means the same here, and is validated there."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    num_beams: int = 1
    length_penalty: float = 1.0
    min_tokens: int = 1
    max_tokens: int = 64
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int | None = None
    no_repeat_unit: Literal["tokens", "characters"] = "tokens"
    no_repeat_scope: Literal["context", "reply"] = "context"
    no_repeat_spares_literals: bool = False
    seed: int | None = None
    # Requests with the same seed draw different random numbers if this differs.
    sample_index: int = 0
    # How many of the finished beams to return.
    num_return_sequences: int = 1
    stop: Sequence[str] = ()
    # If set, each token is returned with its log-probability and with this many of the likeliest alternatives.
    logprobs: int | None = None


@dataclass(frozen=True)
class GenerationRequest:
    """Continue a prompt."""

    prompt_ids: Sequence[int]
    params: SamplingParams
    # The prompt's turns as text, for blocking repeated n-grams of characters.
    context_turns: Sequence[str] = ()
    # The start of the reply, if the prompt already ends with one. Penalties and n-gram blocking count it as output.
    reply_prefix: str = ""
    reply_prefix_ids: Sequence[int] = ()
    # Only requests with the same scope share cached tokens.
    cache_scope: str = ""


@dataclass(frozen=True)
class ScoringRequest:
    """Compute the log-probability of each token of a given continuation."""

    prompt_ids: Sequence[int]
    continuation_ids: Sequence[int]
    cache_scope: str = ""


Request = GenerationRequest | ScoringRequest
