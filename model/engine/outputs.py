"""What the engine returns. Outputs are snapshots, so they can be passed to another thread."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class TokenLogprob(NamedTuple):
    """A generated token with the model's log-probability for it, before temperature and penalties."""

    token_bytes: bytes
    logprob: float
    # The bytes and log-probabilities of the likeliest tokens at this position.
    alternatives: Sequence[tuple[bytes, float]]
    # The length of the text up to and including this token. A partial character counts as one.
    text_end: int


class CompletionOutput(NamedTuple):
    """One generated sequence.

    Until it has finished, it has only `text` and `logprobs`. They hold the part that can no longer change: what all
    beams agree on, without a possible start of a stop string.
    """

    text: str
    # Only if `SamplingParams.logprobs` is set. The end token, or the token that completes a stop string, is left out.
    logprobs: Sequence[TokenLogprob] = ()
    # Includes the end token.
    token_ids: Sequence[int] = ()
    cumulative_logprob: float = 0.0
    finish_reason: Literal["stop", "length"] | None = None


class RequestOutput(NamedTuple):
    """All that a request has produced so far."""

    finished: bool
    # How many prompt tokens were found in the prefix cache.
    num_cached_tokens: int
    # The sequences of a `GenerationRequest`, best first.
    outputs: Sequence[CompletionOutput] = ()
    # The result of a `ScoringRequest`: one value for each token of the continuation.
    continuation_logprobs: Sequence[float] = ()
