"""Scores for people: tables in the terminal, and self-contained pages."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from pangu_dialogue.console import printable
from pangu_dialogue.eval.ngrams import ORDERS
from pangu_dialogue.folders import FolderKind
from pangu_dialogue.pages import write_page

LABELS = {
    "f1": "F1",
    "rouge_l": "ROUGE-L",
    **{f"bleu_{order}": f"BLEU-{order}" for order in ORDERS},
    **{f"distinct_{order}": f"Distinct-{order}" for order in ORDERS},
    "perplexity": "Perplexity per token",
    "unit_perplexity": "Perplexity per unit",
    "length": "Length",
    "empty": "Empty, %",
    "copies_context": "Copies its context, %",
    "copies_training": "Copies a training turn, %",
    "retrieved": "Retrieved, %",
    "calculated": "Calculated, %",
    "fallback": "Blocked, %",
    "repetition": "Repeats, %",
    "loops": "Loops, %",
    "keyword_coverage": "Keywords, %",
    "unsafe": "Unsafe, %",
    "coherence": "Coherence",
}


def write_report(kind: FolderKind, folder: Path, page: str, report: Mapping[str, Any], **values: Any) -> None:
    template = Path(__file__).with_name("pages") / f"{page}.html"
    write_page(folder / "report.html", template, report=report, labels=LABELS, **values)
    kind.write_manifest(folder, report)


def table_of(corner: str, columns: Sequence[str], rows: Mapping[str, Sequence[float | str | None]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(corner, overflow="fold")
    for name in columns:
        table.add_column(printable(name), justify="right", overflow="fold")
    for name, values in rows.items():
        cells = ("" if each is None else f"{each:.2f}" if isinstance(each, float) else str(each) for each in values)
        table.add_row(printable(name), *cells)
    return table


def score_table(report: Mapping[str, Any]) -> Table:
    """Of a static report, or of a file's scores."""
    habits = report.get("habits", {})
    systems = {"model": report["scores"], **report.get("baselines", {})}
    model, *baselines = (scores | habits.get(name, {}) for name, scores in systems.items())
    intervals = {key: f"{each[0]:.1f}–{each[1]:.1f}" for key, each in report["intervals"].items() if each}
    rows = {LABELS[key]: [own.get(key) for own in (model, intervals, *baselines)] for key in LABELS if key in model}
    return table_of(f"{report['samples']:,} replies, {report['protocol']}", ["model", "95%", *list(systems)[1:]], rows)


def tuning_table(report: Mapping[str, Any]) -> Table:
    rows = {name: float(weight) for name, weight in report["weights"].items()}
    rows |= {LABELS[key]: (report["scores"] | report)[key] for key in ("f1", "bleu_4", "distinct_4", "retrieved")}
    rows |= {f"True reply from ten by {name}, %": own["accuracy"] for name, own in (report["one_in_ten"] or {}).items()}
    return table_of(f"{report['samples']:,} replies tuned on", ["ranked"], {name: [own] for name, own in rows.items()})


def strategy_table(kind: str, context: Mapping[str, Any]) -> Table:
    keys = ("f1", "rouge_l", "bleu_4", "distinct_4", "length")
    rows = {name: [(row["scores"] | row["habits"])[key] for key in keys] for name, row in context["strategies"].items()}
    return table_of(f"{kind}, {context['samples']:,} replies", [LABELS[key] for key in keys], rows)


def comparison_table(report: Mapping[str, Any]) -> Table:
    def cell(run: Mapping[str, Any], key: str) -> str:
        test = run.get("against_first", {}).get(key)
        chance = f", p = {test['p_value']:.2g}" if test and test["p_value"] is not None else ""
        change = f" ({test['difference']:+.2f}{chance})" if test else ""
        return f"{run['scores'][key]:.2f}{change}" if key in run["scores"] else ""

    runs = report["runs"].values()
    rows = {
        LABELS[key]: [cell(run, key) for run in runs] for key in LABELS if any(key in run["scores"] for run in runs)
    }
    return table_of(f"{report['samples']:,} replies, {report['protocol']}", list(report["runs"]), rows)


def self_chat_table(report: Mapping[str, Any]) -> Table:
    keys = [
        key
        for key in ("repetition", "loops", "distinct_4", "keyword_coverage", "unsafe", "coherence")
        if key in report["scores"]
    ]
    parts = {**report["by_domain"], "all": report}
    rows = {name: [part["scores"].get(key) for key in keys] for name, part in parts.items()}
    return table_of(f"{report['samples']:,} dialogues", [LABELS[key] for key in keys], rows)


def rating_tables(report: Mapping[str, Any]) -> Iterator[Table]:
    judges = {f"Model-labelled, by {printable(name)}": own for name, own in report["model_labelled"].items()}
    for title, panel in (({"By people": report["people"]} if report["people"] else {}) | judges).items():
        if systems := panel["systems"]:
            keys = ("ssa", "sensible", "specific", "hallucination", "safe")
            rows = {name: [own["replies"], *(own["scores"][key] for key in keys)] for name, own in systems.items()}
            yield table_of(title, ["replies", "SSA", *keys[1:]], rows)
        if contests := panel["side_by_side"]:
            rows = {" vs ".join(each["systems"]): [*each["wins"], each["ties"], each["p_value"]] for each in contests}
            yield table_of(title, ["first wins", "second wins", "ties", "p"], rows)
