"""Perplexity on the references, from the losses that a local model records with its replies."""

from collections.abc import Sequence

import numpy as np

from pangu_dialogue.eval.data.replies import ScoredReply
from pangu_dialogue.eval.metrics.intervals import LARGEST_EXPONENT, Estimate, Ints, leave_one_out_sums
from pangu_dialogue.eval.metrics.protocols import Protocol


def perplexity(nats: Sequence[float], counts: Sequence[float], groups: Ints) -> Estimate:
    per_count = leave_one_out_sums(nats, groups) / leave_one_out_sums(counts, groups).clip(min=1)
    return Estimate.of(np.exp(per_count.clip(0, LARGEST_EXPONENT)), is_ratio=True)


def perplexities(replies: Sequence[ScoredReply], protocol: Protocol, groups: Ints) -> dict[str, Estimate]:
    if not all(reply.reference_nats is not None and reply.reference_tokens for reply in replies):
        return {}
    nats = [reply.reference_nats or 0 for reply in replies]
    tokens = [reply.reference_tokens or 0 for reply in replies]
    # Counting the protocol's units, plus one for the end of the reply, makes different vocabularies comparable.
    units = [len(protocol.units(reply.reference)) + 1 for reply in replies]
    return {"perplexity": perplexity(nats, tokens, groups), "unit_perplexity": perplexity(nats, units, groups)}
