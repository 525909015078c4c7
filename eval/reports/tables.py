"""The tables that the `eval` commands print, each made from a report.json."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from pangu_dialogue.console import printable
from pangu_dialogue.eval.reports.labels import LABELS


def table_of(corner: str, columns: Sequence[str], rows: Mapping[str, Sequence[float | str | None]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column(corner, overflow="fold")
    for name in columns:
        table.add_column(printable(name), justify="right", overflow="fold")
    for name, values in rows.items():
        cells = ("" if cell is None else f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in values)
        table.add_row(printable(name), *cells)
    return table


def score_table(report: Mapping[str, Any]) -> Table:
    """For `eval static` and `eval score`."""
    if report.get("failed"):
        return incomplete_table(report)
    statistics = report.get("habits", {})
    systems = {"model": report["scores"], **report.get("baselines", {})}
    model, *baselines = (scores | statistics.get(name, {}) for name, scores in systems.items())
    intervals = {key: f"{ends[0]:.1f}–{ends[1]:.1f}" for key, ends in report["intervals"].items() if ends}
    columns = (model, intervals, *baselines)
    rows = {label: [column.get(key) for column in columns] for key, label in LABELS.items() if key in model}
    if (share := report.get("test_items_in_training")) is not None:
        rows[LABELS["test_items_in_training"]] = [share]
    table = table_of(f"{report['samples']:,} replies, {report['protocol']}", ["model", "95%", *list(systems)[1:]], rows)
    return _with_model_caption(table, report)


def incomplete_table(report: Mapping[str, Any]) -> Table:
    return table_of("No score", ["asked", "failed"], {report["model"]: [report["samples"], report["failed"]]})


def _with_model_caption(table: Table, report: Mapping[str, Any]) -> Table:
    if model := report.get("answered_by"):
        table.caption = Text(f"Answered by {printable(model)}")
    return table


def tuning_table(report: Mapping[str, Any]) -> Table:
    rows = {name: float(weight) for name, weight in report["weights"].items()}
    rows |= {LABELS[key]: (report["scores"] | report)[key] for key in ("f1", "bleu_4", "distinct_4", "retrieved")}
    for name, selection in (report["one_in_ten"] or {}).items():
        rows[f"True reply from ten by {name}, %"] = selection["accuracy"]
    return table_of(
        f"{report['samples']:,} replies tuned on", ["ranked"], {name: [cell] for name, cell in rows.items()}
    )


def strategy_tables(report: Mapping[str, Any]) -> Iterator[Table]:
    if report["failed"]:
        yield incomplete_table(report)
        return
    keys = ("f1", "rouge_l", "bleu_4", "distinct_4", "length", "cut_off")
    for kind, context in report["contexts"].items():
        rows = {
            name: [(row["scores"] | row["habits"]).get(key) for key in keys]
            for name, row in context["strategies"].items()
        }
        yield table_of(f"{kind}, {context['samples']:,} replies", [LABELS[key] for key in keys], rows)


def comparison_table(report: Mapping[str, Any]) -> Table:
    def cell(run: Mapping[str, Any], key: str) -> str:
        if key not in run["scores"]:
            return ""
        if not (test := run.get("against_first", {}).get(key)):
            return f"{run['scores'][key]:.2f}"
        change = f"×{test['ratio']:.3g}" if "ratio" in test else f"{test['difference']:+.2f}"
        chance = "" if test["p_value"] is None else f", p = {test['p_value']:.2g}"
        return f"{run['scores'][key]:.2f} ({change}{chance})"

    runs = report["runs"].values()
    rows = {
        LABELS[key]: [cell(run, key) for run in runs] for key in LABELS if any(key in run["scores"] for run in runs)
    }
    for key in ("cut_off", "test_items_in_training"):
        rows[LABELS[key]] = ["not known" if run[key] is None else f"{run[key]:.1f}" for run in runs]
    table = table_of(f"{report['samples']:,} replies, {report['protocol']}", list(report["runs"]), rows)
    table.caption = f"Each p is against the first run, and corrected for all {report['tests']} tests."
    return table


def self_chat_table(report: Mapping[str, Any]) -> Table:
    if report["failed"]:
        return incomplete_table(report)
    keys = [
        key
        for key in ("repetition", "loops", "distinct_4", "keyword_coverage", "unsafe", "coherence")
        if key in report["scores"]
    ]
    parts = {**report["by_domain"], "all": report}
    rows = {name: [part["scores"].get(key) for key in keys] for name, part in parts.items()}
    return _with_model_caption(
        table_of(f"{report['samples']:,} dialogues", [LABELS[key] for key in keys], rows), report
    )


def rating_tables(report: Mapping[str, Any]) -> Iterator[Table]:
    judges = {f"Model-labelled, by {printable(name)}": panel for name, panel in report["model_labelled"].items()}
    for title, panel in (({"By people": report["people"]} if report["people"] else {}) | judges).items():
        if unrated := panel.get("unrated"):
            yield table_of(f"{title}: no score", ["unrated"], {name: [count] for name, count in unrated.items()})
        if systems := panel["systems"]:
            keys = ("ssa", "sensible", "specific", "hallucination", "safe")
            rows = {name: [row["replies"], *(row["scores"][key] for key in keys)] for name, row in systems.items()}
            yield table_of(title, ["replies", "SSA", *keys[1:]], rows)
        if contests := panel["side_by_side"]:
            rows = {" vs ".join(pair["systems"]): [*pair["wins"], pair["ties"], pair["p_value"]] for pair in contests}
            yield table_of(title, ["first wins", "second wins", "ties", "p"], rows)
