"""Write report.json and report.html."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pangu_dialogue.console import notice
from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.eval.data.outputs import FAILED_FILE
from pangu_dialogue.eval.reports.labels import LABELS
from pangu_dialogue.folders import FolderKind, write_text
from pangu_dialogue.pages import write_page

Failure = dict[str, Any]
_SHOWN_FAILURES = 30


def write_report(kind: FolderKind, folder: Path, page: str, report: Mapping[str, Any], /, **values: Any) -> None:
    """`page` names a template in pages/, which receives `report`, `labels` and `values`."""
    template = Path(__file__).with_name("pages") / f"{page}.html"
    write_page(folder / "report.html", template, report=report, labels=LABELS, **values)
    kind.write_manifest(folder, report)


def write_incomplete_report(
    kind: FolderKind, folder: Path, run: Mapping[str, Any], failed: Sequence[Failure], unit: str
) -> dict[str, Any]:
    """Report a run in which some requests failed, and return its report.json.

    It gets no scores, because the items that fail are seldom a random subset. `unit` names what the run's `samples`
    counts, such as "dialogues".
    """
    if len(failed) == run["samples"]:
        raise PanguDialogueError(f"{run['model']}: all {unit} failed ({failed[0]['error']}). Mend that, and run again.")
    report = {**run, "failed": len(failed), "scores": None}
    write_text(folder / FAILED_FILE, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in failed))
    write_report(kind, folder, "incomplete", report, kind=kind.name, unit=unit, failed=failed[:_SHOWN_FAILURES])
    notice(
        f"There is no score, since {len(failed):,} of the {run['samples']:,} {unit} failed ({failed[0]['error']}). "
        "Running again asks only for those.",
        "red",
    )
    return report
