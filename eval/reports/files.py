"""A run in which some requests failed. It has no score, since the items that fail are seldom a random few."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pangu_dialogue.console import notice
from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.eval.data.outputs import FAILED_FILE
from pangu_dialogue.eval.reports.tables import write_report
from pangu_dialogue.folders import FolderKind, write_text

Failure = dict[str, Any]
_SHOWN_FAILURES = 30


def write_incomplete(
    kind: FolderKind, folder: Path, run: Mapping[str, Any], failed: Sequence[Failure], things: str
) -> dict[str, Any]:
    """`run` says what was run, and on how many `samples`. Returns what report.json holds."""
    if len(failed) == run["samples"]:
        raise PanguDialogueError(
            f"{run['model']}: all {things} failed ({failed[0]['error']}). Mend that, and run again."
        )
    report = {**run, "failed": len(failed), "scores": None}
    write_text(folder / FAILED_FILE, "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in failed))
    write_report(kind, folder, "incomplete", report, kind=kind.name, things=things, failed=failed[:_SHOWN_FAILURES])
    notice(
        f"There is no score, since {len(failed):,} of the {run['samples']:,} {things} failed ({failed[0]['error']}). "
        "Running again asks only for those.",
        "red",
    )
    return report
