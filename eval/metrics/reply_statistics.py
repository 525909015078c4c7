"""Statistics that describe replies without comparing them to references. Reports store them under `habits`."""

from collections.abc import Sequence
from statistics import fmean

from pangu_dialogue.data_pipeline.similarity import repeats_any
from pangu_dialogue.eval.data.replies import ScoredReply
from pangu_dialogue.eval.metrics.protocols import Protocol


def reply_statistics(replies: Sequence[ScoredReply], protocol: Protocol) -> dict[str, float]:
    return {
        "length": fmean(len(protocol.units(reply.hypothesis)) for reply in replies),
        "empty": 100 * fmean(not reply.hypothesis.strip() for reply in replies),
        "copies_context": 100 * fmean(repeats_any(reply.hypothesis, reply.context) for reply in replies),
    }


def cut_off_percent(replies: Sequence[ScoredReply]) -> float:
    return 100 * fmean(bool(reply.cut_off) for reply in replies)
