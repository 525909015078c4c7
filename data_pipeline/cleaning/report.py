"""report.json and report.html of a clean corpus."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pangu_dialogue.data_pipeline.cleaning.card import dataset_card
from pangu_dialogue.data_pipeline.cleaning.erasers import Eraser, erase_invisible, erase_markup, maskers
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.cleaning.tally import Tally
from pangu_dialogue.data_pipeline.reading.bad_records import BadRecords
from pangu_dialogue.data_pipeline.reading.inputs import Input
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS
from pangu_dialogue.data_pipeline.stats import CorpusStats, histogram
from pangu_dialogue.folders import write_text
from pangu_dialogue.pages import write_page

_EXAMPLE_CHARS = 240


@dataclass
class Outcome:
    tally: Tally = field(default_factory=Tally)
    written: Counter[str] = field(default_factory=Counter)
    stats: CorpusStats = field(default_factory=CorpusStats)
    bad_records: list[BadRecords] = field(default_factory=list)


def write_report(folder: Path, inputs: Sequence[Input], rules: Rules, outcome: Outcome) -> dict[str, Any]:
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
            {"file": bad.place, "line": line, "cause": cause}
            for bad in outcome.bad_records
            for line, cause in bad.located
        ],
        "files": [
            {
                "file": str(file.source),
                "format": file.layout.name,
                "spacing": file.spacing.value,
                "split": file.source.split,
            }
            for source in inputs
            for file in source.files
        ],
        "passed_over": [name for source in inputs for name in source.passed_over],
        "stats": outcome.stats.summary(),
        "rules": rules.model_dump(mode="json"),
    }
    CLEAN_CORPUS.write_manifest(folder, report)
    write_text(folder / "README.md", dataset_card(report["written"]))
    whole = outcome.stats.overall()
    write_page(
        folder / "report.html",
        Path(__file__).with_name("report.html"),
        report=report,
        examples=_safe_examples(tally, rules),
        histograms={
            "Characters per turn": histogram(whole.turn_chars),
            "Turns per dialogue": histogram(whole.turn_counts),
        },
    )
    return report


def _safe_examples(tally: Tally, rules: Rules) -> dict[str, list[dict[str, Any]]]:
    """The report travels with the corpus, so it must not hold what the corpus masks."""
    masks = maskers(rules)

    def safe(text: str) -> str:
        text = erase_invisible(erase_markup(text)) if _hides_personal_data(text, masks) else text
        for mask in masks:
            text = mask.change(text)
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


def _hides_personal_data(text: str, masks: Sequence[Eraser]) -> bool:
    """Markup or an invisible character inside a number would keep the masks from seeing it."""
    plain = erase_invisible(erase_markup(text))
    return any(mask.change(plain) != plain for mask in masks)


def summary_line(report: dict[str, Any]) -> str:
    written = ", ".join(f"{split} {count:,}" for split, count in report["written"].items())
    dropped = ", ".join(f"{reason} {count:,}" for reason, count in report["dropped"].items())
    split_off = f" Splitting added {report['split_off']:,}." if report["split_off"] else ""
    return f"Read {report['read']:,}, kept {report['kept']:,}, dropped {dropped or 'none'}.{split_off} Wrote {written}."
