"""Print the result of an `eval` command."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich.table import Table
from typer import Exit

from pangu_dialogue.console import notice, stdout


def show(report: Mapping[str, Any], tables: Iterable[Table], as_json: bool, folder: Path | None = None) -> None:
    """Print the report as JSON or as tables. If the run had failures, exit with status 1."""
    if as_json:
        print(json.dumps(report))
    else:
        stdout.print(*tables)
    if folder:
        notice(f"The report is {folder / 'report.html'}")
    if report.get("failed"):
        raise Exit(1)
