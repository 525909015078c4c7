"""report.json and report.html of a clean corpus."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pangu_dialogue.data_pipeline.cleaning.config import InputFile
from pangu_dialogue.data_pipeline.cleaning.counts import RuleCounts
from pangu_dialogue.data_pipeline.cleaning.normalizers.masking import Transform, report_masker
from pangu_dialogue.data_pipeline.cleaning.report.card import dataset_card
from pangu_dialogue.data_pipeline.cleaning.report.removals import CUT_FILE, DROPPED_FILE
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Usage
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
class RunTotals:
    """The sums over all shards. `published` counts the test records of published corpora, which are left unchanged."""

    counts: RuleCounts = field(default_factory=RuleCounts)
    read_by_file: Counter[int] = field(default_factory=Counter)
    published: int = 0
    written: Counter[str] = field(default_factory=Counter)
    stats: CorpusStats = field(default_factory=CorpusStats)
    bad_records: list[BadRecords] = field(default_factory=list)


def write_report(
    folder: Path, files: Sequence[InputFile], passed_over: Sequence[str], totals: RunTotals
) -> dict[str, Any]:
    rule_sets = dict(file.rule_set for file in files if file.usage is not Usage.EXCLUDED)
    rules = files[0].rule_set.rules
    mask = report_masker(rules)
    by_file: defaultdict[tuple[int, str], dict[str, int]] = defaultdict(dict)
    for key, count in totals.counts.by_file.most_common():
        index, loss, rule = key.split(" ", 2)
        by_file[int(index), loss][rule] = count
    counts = totals.counts
    report: dict[str, Any] = {
        "read": counts.read,
        "kept": counts.kept,
        "dropped": dict(counts.dropped.most_common()),
        "split_off": totals.written.total() - counts.kept,
        "written": {split: count for split, count in totals.written.items() if count},
        "removed_turns": dict(counts.removed_turns.most_common()),
        "changed_turns": dict(counts.changed_turns.most_common()),
        "bad_records": [
            {"file": bad.place, "line": line, "cause": mask(cause)}
            for bad in totals.bad_records
            for line, cause in bad.located
        ],
        "files": [
            {
                "file": str(file.source),
                "format": file.layout.name,
                "spacing": file.spacing.value,
                "split": file.source.split,
                "rule_set": rule_set.name,
                "read": totals.read_by_file[index],
                **{loss: by_file[index, loss] for loss in _LOSSES},
            }
            for index, (file, rule_set, _, usage) in enumerate(files)
            if usage is not Usage.EXCLUDED
        ],
        "passed_over": list(passed_over),
        "published_test": 0 < totals.published == totals.written[TEST],
        "stats": totals.stats.summary(),
        "rule_sets": {name: used.model_dump(mode="json") for name, used in rule_sets.items()},
        "rules": rules.model_dump(mode="json"),
    }
    CLEAN_CORPUS.write_manifest(folder, report)
    write_text(folder / "README.md", dataset_card(report["written"]))
    whole = totals.stats.overall()
    write_page(
        folder / "report.html",
        Path(__file__).with_name("report.html"),
        report=report,
        examples=_safe_examples(counts, mask),
        histograms={
            "Characters per turn": histogram(whole.turn_chars),
            "Turns per dialogue": histogram(whole.turn_counts),
        },
    )
    return report


def _safe_examples(counts: RuleCounts, mask: Transform) -> dict[str, list[dict[str, Any]]]:
    """The examples with personal data masked and long texts shortened."""

    def safe(text: str) -> str:
        text = mask(text)
        return text if len(text) <= _EXAMPLE_CHARS else text[:_EXAMPLE_CHARS] + "…"

    return {
        rule: [
            {
                "place": example["place"],
                "before": list(map(safe, example["before"])),
                "after": example["after"] and safe(example["after"]),
            }
            for example in examples
        ]
        for rule, examples in counts.examples.items()
    }


def heavy_loss_warnings(report: dict[str, Any], folder: Path) -> list[str]:
    """A warning for example rule that dropped or cut a fifth of a file's records or more, the largest losses first."""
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
