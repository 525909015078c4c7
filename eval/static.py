"""Static evaluation: answer test contexts, and score the replies beside baselines."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pangu_dialogue.console import notice, warn
from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.eval.answering import Answering, resumable
from pangu_dialogue.eval.formats import FAILED_FILE, STATIC_EVALUATION
from pangu_dialogue.eval.items import Item, TestSet, sample_fingerprint
from pangu_dialogue.eval.json_records import write_records
from pangu_dialogue.eval.protocols import Protocol
from pangu_dialogue.eval.replies import REPLIES_FILE, ScoredReply
from pangu_dialogue.eval.report import write_report
from pangu_dialogue.eval.static_scores import static_scores
from pangu_dialogue.eval.systems.local import NO_AIDS
from pangu_dialogue.eval.systems.questions import Question, System
from pangu_dialogue.eval.training_data import training_sources
from pangu_dialogue.folders import write_text
from pangu_dialogue.model.options import DecodingOptions

_SHOWN_REPLIES, _SEEDS = 30, 2**31


class Answered(NamedTuple):
    """The replies are filed under their items' indices."""

    replies: dict[int, ScoredReply]
    failed: list[dict[str, Any]]


def evaluate_static(
    system: System,
    test_set: TestSet,
    out: Path,
    *,
    options: DecodingOptions,
    protocol: Protocol = Protocol.STANDARD,
    samples: int | None = None,
    seed: int = 0,
    train: Sequence[Path] = (),
) -> dict[str, Any]:
    """Write the replies and the reports to `out`, and return what report.json holds."""
    STATIC_EVALUATION.check_writable(out)
    asked, sources = test_set.sample(samples, seed), training_sources(system, train)
    if len({tuple(item.context.turns) for item in asked}) < 0.8 * len(asked):
        notice(
            "Many of these items share a context. --multi-reference would score each context against all its replies."
        )
    with resumable(STATIC_EVALUATION, out) as (staging, answering):
        by_index, failed = answer_items(answering, system, asked, options, seed, "Answering", with_loss=True)
        items, replies = [asked[at] for at in by_index], list(by_index.values())
        report = {
            **describe_run(system, test_set, protocol, seed),
            "samples": len(items),
            "failed": len(failed),
            "sample_fingerprint": sample_fingerprint(items),
            "decoding": system.decoding(options),
            **static_scores(items, replies, protocol, sources),
        }
        write_records(staging / REPLIES_FILE, replies)
        write_failures(staging, failed)
        write_report(STATIC_EVALUATION, staging, "static", report, replies=replies[:_SHOWN_REPLIES], failed=failed[:10])
    return report


def write_failures(folder: Path, failed: Sequence[dict[str, Any]]) -> None:
    if failed:
        write_text(folder / FAILED_FILE, "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in failed))


def describe_run(system: System, test_set: TestSet, protocol: Protocol, seed: int) -> dict[str, Any]:
    local = {"quantize": getattr(system, "quantize", None), **getattr(system, "aids", NO_AIDS)._asdict()}
    return {"model": system.name, **local, **test_set.describe(), "seed": seed, "protocol": protocol.value}


def answer_items(
    answering: Answering,
    system: System,
    items: Sequence[Item],
    options: DecodingOptions,
    seed: int,
    label: str,
    *,
    with_loss: bool = False,
) -> Answered:
    """Each item's seed is its own, whatever the batch."""
    seed = seed if options.seed is None else options.seed
    questions = [
        Question(each.context, each.rank(seed) % _SEEDS, each.reference if with_loss else None) for each in items
    ]
    replies, failed = {}, []
    for at, (item, answer) in enumerate(zip(items, answering.answers(system, questions, options, label), strict=True)):
        if answer.text is None:
            failed.append({"context": item.context.turns, "reference": item.reference, "error": answer.error})
        else:
            loss = {"reference_nats": answer.reference_nats, "reference_tokens": answer.reference_tokens}
            replies[at] = scored(item, answer.text, source=answer.source, facts=answer.facts or None, **loss)
    if not replies:
        raise PanguDialogueError(
            f"{system.name}: no item got a reply ({failed[0]['error']}). Mend that, and run again."
        )
    if failed:
        warn(
            f"{len(failed):,} of {len(items):,} items failed and are not scored ({failed[0]['error']}). "
            "Running again asks only for those."
        )
    return Answered(replies, failed)


def scored(item: Item, hypothesis: str, **details: Any) -> ScoredReply:
    return ScoredReply(
        context=item.context.turns,
        reference=item.reference,
        references=[item.reference, *item.other_references] if item.other_references else None,
        hypothesis=hypothesis,
        domain=item.context.domain,
        dialogue=item.dialogue,
        **details,
    )
