"""report.json and report.html of a clean corpus."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pangu_dialogue.data_pipeline.cleaning.counts import Tally
from pangu_dialogue.data_pipeline.cleaning.normalizers.text import Change, report_masker
from pangu_dialogue.data_pipeline.cleaning.passes.prepare import Assignment
from pangu_dialogue.data_pipeline.cleaning.report.card import dataset_card
from pangu_dialogue.data_pipeline.cleaning.report.removals import CUT_FILE, DROPPED_FILE
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Role
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecords
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, TEST
from pangu_dialogue.data_pipeline.stats import CorpusStats, histogram
from pangu_dialogue.folders import write_text
from pangu_dialogue.pages import write_page

_EXAMPLE_CHARS = 240
_HEAVY_SHARE = 1 / 5
_MAX_WARNINGS = 10
_LOSSES = {"dropped": ("dropped", DROPPED_FILE), "cut": ("cut turns from", CUT_FILE)}


@dataclass
class Outcome:
    """`published` counts the test records that were written as they were published."""

    tally: Tally = field(default_factory=Tally)
    read_by_file: Counter[int] = field(default_factory=Counter)
    published: int = 0
    written: Counter[str] = field(default_factory=Counter)
    stats: CorpusStats = field(default_factory=CorpusStats)
    bad_records: list[BadRecords] = field(default_factory=list)


def write_report(
    folder: Path, assignments: Sequence[Assignment], passed_over: Sequence[str], outcome: Outcome
) -> dict[str, Any]:
    rule_sets = dict(each.rule_set for each in assignments if each.role is not Role.GUARD)
    rules = assignments[0].rule_set.rules
    mask = report_masker(rules)
    by_file: defaultdict[tuple[int, str], dict[str, int]] = defaultdict(dict)
    for key, count in outcome.tally.by_file.most_common():
        index, loss, rule = key.split(" ", 2)
        by_file[int(index), loss][rule] = count
    tally = outcome.tally
    report: dict[str, Any] = {
        "read": tally.read,
        "kept": tally.kept,
        "dropped": dict(tally.dropped.most_common()),
        "split_off": outcome.written.total() - tally.kept,
        "written": {split: count for split, count in outcome.written.items() if count},
        "removed_turns": dict(tally.removed_turns.most_common()),
        "changed_turns": dict(tally.changed_turns.most_common()),
        "bad_records": [
            {"file": bad.place, "line": line, "cause": mask(cause)}
            for bad in outcome.bad_records
            for line, cause in bad.located
        ],
        "files": [
            {
                "file": str(file.source),
                "format": file.layout.name,
                "spacing": file.spacing.value,
                "split": file.source.split,
                "rule_set": rule_set.name,
                "read": outcome.read_by_file[index],
                **{loss: by_file[index, loss] for loss in _LOSSES},
            }
            for index, (file, rule_set, _, role) in enumerate(assignments)
            if role is not Role.GUARD
        ],
        "passed_over": list(passed_over),
        "published_test": 0 < outcome.published == outcome.written[TEST],
        "stats": outcome.stats.summary(),
        "rule_sets": {name: own.model_dump(mode="json") for name, own in rule_sets.items()},
        "rules": rules.model_dump(mode="json"),
    }
    CLEAN_CORPUS.write_manifest(folder, report)
    write_text(folder / "README.md", dataset_card(report["written"]))
    whole = outcome.stats.overall()
    write_page(
        folder / "report.html",
        Path(__file__).with_name("report.html"),
        report=report,
        examples=_safe_examples(tally, mask),
        histograms={
            "Characters per turn": histogram(whole.turn_chars),
            "Turns per dialogue": histogram(whole.turn_counts),
        },
    )
    return report


def _safe_examples(tally: Tally, mask: Change) -> dict[str, list[dict[str, Any]]]:
    def safe(text: str) -> str:
        text = mask(text)
        return text if len(text) <= _EXAMPLE_CHARS else text[:_EXAMPLE_CHARS] + "…"

    return {
        rule: [
            {
                "place": each["place"],
                "before": list(map(safe, each["before"])),
                "after": each["after"] and safe(each["after"]),
            }
            for each in examples
        ]
        for rule, examples in tally.examples.items()
    }


def heavy_losses(report: dict[str, Any], folder: Path) -> list[str]:
    """A sentence for each rule that dropped or cut a fifth of a file's records or more, the largest losses first."""
    heavy = [
        (
            count,
            f"{file['file']}: {rule} {verb} {count:,} of its {file['read']:,} records ({count / file['read']:.0%}). "
            f"See {folder / listing}",
        )
        for file in report["files"]
        for loss, (verb, listing) in _LOSSES.items()
        for rule, count in file[loss].items()
        if count >= _HEAVY_SHARE * file["read"]
    ]
    sentences = [sentence for _, sentence in sorted(heavy, reverse=True)[:_MAX_WARNINGS]]
    rest = len(heavy) - len(sentences)
    return [*sentences, f"{rest:,} more such losses are listed under `files` in report.json."] if rest else sentences


def summary_line(report: dict[str, Any]) -> str:
    written = ", ".join(f"{split} {count:,}" for split, count in report["written"].items())
    dropped = ", ".join(f"{reason} {count:,}" for reason, count in report["dropped"].items())
    split_off = f" Splitting added {report['split_off']:,}." if report["split_off"] else ""
    return f"Read {report['read']:,}, kept {report['kept']:,}, dropped {dropped or 'none'}.{split_off} Wrote {written}."
