"""`eval static`: reply to the contexts of a test set, and score the replies next to baselines."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from pangu_dialogue.console import notice
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.eval.backends.base import Backend, Question
from pangu_dialogue.eval.data.items import Item, TestSet, sample_fingerprint
from pangu_dialogue.eval.data.json_records import write_records
from pangu_dialogue.eval.data.outputs import REPLIES_FILE, STATIC_EVALUATION
from pangu_dialogue.eval.data.replies import ScoredReply, count_cut_off, warn_of_cut_off
from pangu_dialogue.eval.data.training_data import TrainingOverlap, find_overlap, training_corpora
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.metrics.registry import compute_metrics, intervals_of, scores_to_json, values_of
from pangu_dialogue.eval.metrics.reply_statistics import cut_off_percent, reply_statistics
from pangu_dialogue.eval.reports.files import Failure, write_incomplete_report, write_report
from pangu_dialogue.eval.reports.published import published_for
from pangu_dialogue.eval.tasks.answer_cache import AnswerCache, resumable_output

_SHOWN_REPLIES = 30
_MAX_DOMAINS = 30
_CONTEXT_BUCKETS = {"1": 1, "2-3": 3, "4-7": 7, "8-15": 15, "16+": float("inf")}  # The most turns in each.

# The replies of the model, under "model", and those of each baseline.
RepliesByName = Mapping[str, Sequence[ScoredReply]]


class ItemResults(NamedTuple):
    replies: list[ScoredReply]
    failed: list[Failure]

    def write(self, path: Path) -> None:
        """Failed items get a null hypothesis, so that even a copy of the file cannot be scored as if it were whole."""
        write_records(path, self.replies)
        with path.open("a", encoding="utf-8", errors="replace") as file:
            for failure in self.failed:
                file.write(json.dumps(failure | {"hypothesis": None}, ensure_ascii=False) + "\n")


def evaluate_static(
    backend: Backend,
    test_set: TestSet,
    out: Path,
    *,
    decoding: DecodingOptions,
    protocol: Protocol = Protocol.STANDARD,
    samples: int | None = None,
    seed: int = 0,
    train: Sequence[Path] = (),
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the replies and the reports to `out`, and return report.json. It has no scores if any item failed."""
    settings = [decoding.model_dump(exclude_defaults=True), protocol.value, samples, seed]
    inputs = [backend.origin(), test_set.origin(), list(train), settings]
    with resumable_output(STATIC_EVALUATION, out, inputs, overwrite=overwrite) as (staging, cache):
        items, corpora = test_set.sample(samples, seed), training_corpora(backend.lineage(), train)
        if len({tuple(item.context.turns) for item in items}) < 0.8 * len(items):
            notice(
                "Many of these items share a context. "
                "--multi-reference would score each context against all its replies."
            )
        replies, failed = results = answer_items(cache, backend, items, decoding, seed, "Answering", with_loss=True)
        report = describe_run(cache, backend, test_set, protocol, seed) | {
            "samples": len(items),
            "failed": len(failed),
            "cut_off": count_cut_off(replies),
            "sample_fingerprint": sample_fingerprint(items),
            "decoding": backend.applied_decoding(decoding),
        }
        if failed:
            results.write(staging / REPLIES_FILE)
            report = write_incomplete_report(STATIC_EVALUATION, staging, report, failed, "items")
            notice(
                f"To count items that always fail as empty replies, copy {out / REPLIES_FILE}, "
                'change each "hypothesis": null to "", and evaluate the copy in place of the model.'
            )
            return report
        warn_of_cut_off(count_cut_off(replies), len(replies))
        texts = [text for reply in replies for text in (reply.hypothesis, reply.context[-1], reply.reference)]
        if overlap := find_overlap(corpora, items, texts):
            for item, reply in zip(items, replies, strict=True):
                reply.in_training = overlap.contains(item)
        report["training_data"] = [str(corpus.selection) for corpus in corpora]
        report |= _score_with_baselines(items, replies, protocol, overlap)
        write_records(staging / REPLIES_FILE, replies)
        write_report(STATIC_EVALUATION, staging, "static", report, replies=replies[:_SHOWN_REPLIES])
    return report


def describe_run(
    cache: AnswerCache, backend: Backend, test_set: TestSet, protocol: Protocol, seed: int
) -> dict[str, Any]:
    model = {"model": backend.name, "answered_by": cache.answered_by.get(backend), **backend.applied_options()}
    return {**model, **test_set.describe(), "seed": seed, "protocol": protocol.value}


def answer_items(
    cache: AnswerCache,
    backend: Backend,
    items: Sequence[Item],
    decoding: DecodingOptions,
    seed: int,
    label: str,
    *,
    with_loss: bool = False,
) -> ItemResults:
    """Each item is seeded by its own text, so its reply does not depend on the rest of the sample."""
    seed = seed if decoding.seed is None else decoding.seed
    questions = [
        Question(item.context, item.hash(seed) % 2**31, item.reference if with_loss else None) for item in items
    ]
    replies, failed = [], []
    for item, answer in zip(items, cache.answer(backend, questions, decoding, label), strict=True):
        if answer.text is None:
            fields = reply_record(item, "").model_dump(exclude={"hypothesis"}, exclude_none=True)
            failed.append(fields | {"error": answer.error})
        else:
            loss = {"reference_nats": answer.reference_nats, "reference_tokens": answer.reference_tokens}
            notes = {"source": answer.source, "facts": answer.facts or None, "cut_off": answer.is_cut or None}
            replies.append(reply_record(item, answer.text, **notes, **loss))
    return ItemResults(replies, failed)


def reply_record(item: Item, hypothesis: str, **details: Any) -> ScoredReply:
    return ScoredReply(
        context=item.context.turns,
        reference=item.reference,
        references=[item.reference, *item.other_references] if item.other_references else None,
        hypothesis=hypothesis,
        domain=item.context.domain,
        dialogue=item.dialogue,
        **details,
    )


def _baseline_replies(items: Sequence[Item], overlap: TrainingOverlap | None) -> RepliesByName:
    references = [item.reference for item in items]
    # The items are in hash order, so a distant item is a random one. A neighbour could be a duplicate.
    distance = 1 + len(references) // 3
    texts_by_name = {
        "echo": [item.context.turns[-1] for item in items],
        "random": references[distance:] + references[:distance],
        **({"retrieval": overlap.retrieved} if overlap else {}),
        "human": references,
    }
    return {name: list(map(reply_record, items, texts)) for name, texts in texts_by_name.items()}


def _score_with_baselines(
    items: Sequence[Item], replies: Sequence[ScoredReply], protocol: Protocol, overlap: TrainingOverlap | None
) -> dict[str, Any]:
    baselines = _baseline_replies(items, overlap)
    baseline_scores = {name: compute_metrics(records, protocol) for name, records in baselines.items()}
    # The human replies are the references themselves, so only their diversity is informative.
    human = baseline_scores["human"]
    baseline_scores["human"] = {key: score for key, score in human.items() if key.startswith("distinct")}
    by_name = {"model": replies, **baselines}
    return {
        **scores_to_json(compute_metrics(replies, protocol)),
        "baselines": {name: values_of(scores) for name, scores in baseline_scores.items()},
        "baseline_intervals": {name: intervals_of(scores) for name, scores in baseline_scores.items()},
        "habits": _statistics(by_name, protocol, overlap),
        "test_items_in_training": 100 * fmean(bool(reply.in_training) for reply in replies) if overlap else None,
        "retrieval_turns": overlap.retrieval_turns if overlap else None,
        "by_domain": _breakdown(_domains(items), by_name, protocol),
        "by_context_turns": _breakdown(list(map(_context_bucket, items)), by_name, protocol, list(_CONTEXT_BUCKETS)),
        "published": published_for(item.context.source for item in items),
    }


def _statistics(
    by_name: RepliesByName, protocol: Protocol, overlap: TrainingOverlap | None
) -> dict[str, dict[str, float]]:
    statistics = {name: reply_statistics(replies, protocol) for name, replies in by_name.items()}
    statistics["model"]["cut_off"] = cut_off_percent(by_name["model"])
    for source, count in Counter(reply.source for reply in by_name["model"]).items():
        if source not in (None, "generated"):
            statistics["model"][source] = 100 * count / len(by_name["model"])
    if overlap:
        for name, replies in by_name.items():
            is_copied = (name == "retrieval" or match_key(reply.hypothesis) in overlap.turns for reply in replies)
            statistics[name]["copies_training"] = 100 * fmean(is_copied)
    return statistics


def _domains(items: Sequence[Item]) -> list[str]:
    domains = [item.context.domain or item.context.source for item in items]
    commonest = dict(Counter(domains).most_common(_MAX_DOMAINS))
    return [domain if domain in commonest else "other" for domain in domains]


def _context_bucket(item: Item) -> str:
    return next(name for name, max_turns in _CONTEXT_BUCKETS.items() if len(item.context.messages) <= max_turns)


def _breakdown(
    subset_of_item: Sequence[str], by_name: RepliesByName, protocol: Protocol, order: Sequence[str] = ()
) -> dict[str, Any]:
    """Score the model and the echo baseline on each subset of the items."""
    breakdown = {}
    for subset in [name for name in order if name in subset_of_item] or sorted(set(subset_of_item)):
        indices = [index for index, name in enumerate(subset_of_item) if name == subset]
        model, echo = (
            compute_metrics([by_name[name][index] for index in indices], protocol) for name in ("model", "echo")
        )
        breakdown[subset] = {"samples": len(indices), **scores_to_json(model), "baselines": {"echo": values_of(echo)}}
    return breakdown
