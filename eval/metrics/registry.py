"""The metrics that score replies against references.

To add one, write a function like `ngram_scores` and list it in METRICS. `eval static`, `eval score` and
`eval compare` then show it with its confidence interval. For an average over replies, the function is short:

    def exact_match(replies: Sequence[ScoredReply], protocol: Protocol, groups: Ints) -> dict[str, Estimate]:
        matches = [100 * (protocol.units(reply.hypothesis) == protocol.units(reply.reference)) for reply in replies]
        return {"exact_match": mean(matches, groups)}  # `mean` is in intervals.py.

    Metric(exact_match, {"exact_match": "Exact match"})
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from pangu_dialogue.eval.data.replies import ScoredReply
from pangu_dialogue.eval.metrics.intervals import Estimate, Interval, Ints, groups_of
from pangu_dialogue.eval.metrics.ngrams import ORDERS
from pangu_dialogue.eval.metrics.overlap import estimates
from pangu_dialogue.eval.metrics.perplexity import perplexities
from pangu_dialogue.eval.metrics.protocols import Protocol


class Metric(NamedTuple):
    """`compute` returns scores from 0 to 100 by their keys in report.json, or nothing if it does not apply.

    Its last argument gives each reply's dialogue, for the confidence interval. `labels` has a heading for each key.
    """

    compute: Callable[[Sequence[ScoredReply], Protocol, Ints], Mapping[str, Estimate]]
    labels: Mapping[str, str]


def ngram_scores(replies: Sequence[ScoredReply], protocol: Protocol, groups: Ints) -> dict[str, Estimate]:
    return estimates([(reply.references or reply.reference, reply.hypothesis) for reply in replies], protocol, groups)


METRICS = [
    Metric(
        ngram_scores,
        {
            "f1": "F1",
            "rouge_l": "ROUGE-L",
            **{f"bleu_{order}": f"BLEU-{order}" for order in ORDERS},
            **{f"distinct_{order}": f"Distinct-{order}" for order in ORDERS},
        },
    ),
    Metric(perplexities, {"perplexity": "Perplexity per token", "unit_perplexity": "Perplexity per unit"}),
]


def compute_metrics(replies: Sequence[ScoredReply], protocol: Protocol) -> dict[str, Estimate]:
    """A reply that names no dialogue is treated as a dialogue of its own."""
    dialogues = [index if reply.dialogue is None else str(reply.dialogue) for index, reply in enumerate(replies)]
    groups = groups_of(dialogues)
    return {key: score for metric in METRICS for key, score in metric.compute(replies, protocol, groups).items()}


def values_of(scores: Mapping[str, Estimate]) -> dict[str, float]:
    return {key: score.value for key, score in scores.items()}


def intervals_of(scores: Mapping[str, Estimate]) -> dict[str, Interval]:
    return {key: score.interval(1) if score.is_ratio else score.interval(0, 100) for key, score in scores.items()}


def scores_to_json(scores: Mapping[str, Estimate]) -> dict[str, Mapping[str, object]]:
    return {"scores": values_of(scores), "intervals": intervals_of(scores)}
