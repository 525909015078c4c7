"""Scores for people: a table in the terminal, and a self-contained page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from pangu_dialogue.eval.metrics import ORDERS
from pangu_dialogue.eval.replies import ScoredReply
from pangu_dialogue.pages import write_page

LABELS = {
    "f1": "F1",
    "rouge_l": "ROUGE-L",
    **{f"bleu_{order}": f"BLEU-{order}" for order in ORDERS},
    **{f"distinct_{order}": f"Distinct-{order}" for order in ORDERS},
    "perplexity": "Perplexity per token",
    "unit_perplexity": "Perplexity per unit",
}
_SHOWN_REPLIES = 30


def systems_of(report: Mapping[str, Any]) -> dict[str, Mapping[str, float]]:
    return {"model": report["scores"], **report["baselines"]}


def score_table(systems: Mapping[str, Mapping[str, float]], samples: int, protocol: str) -> Table:
    table = Table(f"{samples:,} replies, {protocol} protocol", box=box.SIMPLE_HEAD)
    for name in systems:
        table.add_column(name, justify="right")
    for key, label in LABELS.items():
        if any(key in scores for scores in systems.values()):
            table.add_row(label, *(f"{scores[key]:.2f}" if key in scores else "" for scores in systems.values()))
    return table


def write_html(path: Path, report: Mapping[str, Any], replies: Sequence[ScoredReply]) -> None:
    template = Path(__file__).with_name("static_report.html")
    write_page(
        path, template, report=report, systems=systems_of(report), labels=LABELS, replies=replies[:_SHOWN_REPLIES]
    )
