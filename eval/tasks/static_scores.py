"""All the figures of a static report: the scores, their baselines, their parts and the signs of copying."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from pangu_dialogue.data_pipeline.similarity import match_key, repeats_any
from pangu_dialogue.eval.data.items import Item
from pangu_dialogue.eval.data.replies import ScoredReply, cut_off_share, estimate_replies, intervals_of, values_of
from pangu_dialogue.eval.data.training_data import Source, overlap_with
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.reports.published import published_for

_MOST_DOMAINS = 30
_CONTEXT_TURNS = {"1": 1, "2-3": 3, "4-7": 7, "8-15": 15, "16+": float("inf")}


def static_scores(
    items: Sequence[Item], replies: Sequence[ScoredReply], protocol: Protocol, sources: Sequence[Source]
) -> tuple[dict[str, Any], list[bool | None]]:
    """Also whether each item is in the training data, if that is known."""
    truths = [item.reference for item in items]
    said = {"model": [reply.hypothesis for reply in replies], "echo": [item.context.turns[-1] for item in items]}
    # The items are in hash order, so a distant one is a random other item. A neighbour could be a duplicate.
    distance = 1 + len(truths) // 3
    said |= {"random": truths[distance:] + truths[:distance]}
    overlap = overlap_with(sources, items, [*said["model"], *said["echo"], *truths])
    said |= ({"retrieval": overlap.retrieved} if overlap else {}) | {"human": truths}
    systems = {name: replies if name == "model" else _instead(replies, texts) for name, texts in said.items()}
    found = {name: estimate_replies(own, protocol) for name, own in systems.items()}
    found["human"] = {key: estimate for key, estimate in found["human"].items() if key.startswith("distinct")}
    habits = {name: reply_habits(items, texts, protocol) for name, texts in said.items()}
    habits["model"]["cut_off"] = cut_off_share(replies)
    for source, count in Counter(each.source for each in replies if each.source not in (None, "generated")).items():
        habits["model"][source] = 100 * count / len(replies)
    if overlap:
        for name, texts in said.items():
            copies = (name == "retrieval" or match_key(text) in overlap.turns for text in texts)
            habits[name]["copies_training"] = 100 * fmean(copies)
    baselines = [name for name in systems if name != "model"]
    in_training = [overlap.holds(item) if overlap else None for item in items]
    figures = {
        "scores": values_of(found["model"]),
        "intervals": intervals_of(found["model"]),
        "baselines": {name: values_of(found[name]) for name in baselines},
        "baseline_intervals": {name: intervals_of(found[name]) for name in baselines},
        "habits": habits,
        "training_data": [str(source.selection) for source in sources],
        "test_items_in_training": 100 * fmean(map(bool, in_training)) if overlap else None,
        "retrieval_turns": overlap.retrieval_turns if overlap else None,
        "by_domain": _by_part(_domains(items), systems, protocol),
        "by_context_turns": _by_part(list(map(_context_length, items)), systems, protocol, list(_CONTEXT_TURNS)),
        "published": published_for(item.context.source for item in items),
    }
    return figures, in_training


def reply_habits(items: Sequence[Item], texts: Sequence[str], protocol: Protocol) -> dict[str, float]:
    return {
        "length": fmean(len(protocol.units(text)) for text in texts),
        "empty": 100 * fmean(not text.strip() for text in texts),
        "copies_context": 100
        * fmean(repeats_any(text, item.context.turns) for item, text in zip(items, texts, strict=True)),
    }


def _instead(replies: Sequence[ScoredReply], texts: Sequence[str]) -> list[ScoredReply]:
    changes = ({"hypothesis": text, "reference_nats": None} for text in texts)
    return [reply.model_copy(update=change) for reply, change in zip(replies, changes, strict=True)]


def _domains(items: Sequence[Item]) -> list[str]:
    domains = [item.context.domain or item.context.source for item in items]
    commonest = dict(Counter(domains).most_common(_MOST_DOMAINS))
    return [domain if domain in commonest else "other" for domain in domains]


def _context_length(item: Item) -> str:
    return next(name for name, most in _CONTEXT_TURNS.items() if len(item.context.messages) <= most)


def _by_part(
    parts: Sequence[str], systems: Mapping[str, Sequence[ScoredReply]], protocol: Protocol, order: Sequence[str] = ()
) -> dict[str, Any]:
    found = {}
    for part in [each for each in order if each in parts] or sorted(set(parts)):
        members = [index for index, own in enumerate(parts) if own == part]
        model, echo = (estimate_replies([systems[name][at] for at in members], protocol) for name in ("model", "echo"))
        found[part] = {
            "samples": len(members),
            "scores": values_of(model),
            "intervals": intervals_of(model),
            "baselines": {"echo": values_of(echo)},
        }
    return found
