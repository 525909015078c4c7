"""Static evaluation: answer test contexts, and score the replies beside baselines."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pangu_dialogue.console import notice
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.eval.backends.base import Question, System
from pangu_dialogue.eval.backends.local import NO_AIDS
from pangu_dialogue.eval.data.items import Item, TestSet, sample_fingerprint
from pangu_dialogue.eval.data.json_records import write_records
from pangu_dialogue.eval.data.outputs import STATIC_EVALUATION
from pangu_dialogue.eval.data.replies import REPLIES_FILE, ScoredReply, warn_of_cut_off
from pangu_dialogue.eval.data.training_data import training_sources
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.reports.files import Failure, write_incomplete
from pangu_dialogue.eval.reports.tables import write_report
from pangu_dialogue.eval.tasks.answer_cache import Answering, resumable
from pangu_dialogue.eval.tasks.static_scores import static_scores

_SHOWN_REPLIES, _SEEDS = 30, 2**31


class Answered(NamedTuple):
    replies: list[ScoredReply]
    failed: list[Failure]

    def write(self, path: Path) -> None:
        """Failed items are listed too, so that not even a copy of the file can be scored without them."""
        write_records(path, self.replies)
        with path.open("a", encoding="utf-8", errors="replace") as file:
            file.writelines(json.dumps(each | {"hypothesis": None}, ensure_ascii=False) + "\n" for each in self.failed)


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
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the replies and the reports to `out`, and return what report.json holds: no scores if an item failed."""
    settings = [options.model_dump(exclude_defaults=True), protocol.value, samples, seed]
    inputs = [system.origin(), test_set.origin(), list(train), settings]
    with resumable(STATIC_EVALUATION, out, inputs, overwrite=overwrite) as (staging, answering):
        items, sources = test_set.sample(samples, seed), training_sources(system, train)
        if len({tuple(item.context.turns) for item in items}) < 0.8 * len(items):
            notice(
                "Many of these items share a context. "
                "--multi-reference would score each context against all its replies."
            )
        replies, failed = answered = answer_items(answering, system, items, options, seed, "Answering", with_loss=True)
        run = {
            **describe_run(answering, system, test_set, protocol, seed),
            "samples": len(items),
            "failed": len(failed),
            "cut_off": sum(bool(each.cut_off) for each in replies),
            "sample_fingerprint": sample_fingerprint(items),
            "decoding": system.decoding(options),
        }
        if failed:
            answered.write(staging / REPLIES_FILE)
            report = write_incomplete(STATIC_EVALUATION, staging, run, failed, "items")
            notice(
                f"To count items that always fail as empty replies, copy {out / REPLIES_FILE}, "
                'change each "hypothesis": null to "", and evaluate the copy in place of the model.'
            )
            return report
        warn_of_cut_off(run["cut_off"], len(replies))
        figures, in_training = static_scores(items, replies, protocol, sources)
        marked = (each.model_copy(update={"in_training": own}) for each, own in zip(replies, in_training, strict=True))
        write_records(staging / REPLIES_FILE, marked)
        write_report(STATIC_EVALUATION, staging, "static", report := run | figures, replies=replies[:_SHOWN_REPLIES])
    return report


def describe_run(
    answering: Answering, system: System, test_set: TestSet, protocol: Protocol, seed: int
) -> dict[str, Any]:
    local = {"quantize": getattr(system, "quantize", None), **getattr(system, "aids", NO_AIDS)._asdict()}
    model = {"model": system.name, "answered_by": answering.answered_by.get(system)}
    return {**model, **local, **test_set.describe(), "seed": seed, "protocol": protocol.value}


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
    replies, failed = [], []
    for item, answer in zip(items, answering.answers(system, questions, options, label), strict=True):
        if answer.text is None:
            about = scored(item, "").model_dump(exclude={"hypothesis"}, exclude_none=True)
            failed.append(about | {"error": answer.error})
        else:
            loss = {"reference_nats": answer.reference_nats, "reference_tokens": answer.reference_tokens}
            notes = {"source": answer.source, "facts": answer.facts or None, "cut_off": answer.is_cut or None}
            replies.append(scored(item, answer.text, **notes, **loss))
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
