"""How an evaluation ends on the terminal."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich.table import Table
from typer import Exit

from pangu_dialogue.console import notice, stdout


def show(report: Mapping[str, Any], tables: Iterable[Table], as_json: bool, folder: Path | None = None) -> None:
    """A run with failures exits with 1."""
    print(json.dumps(report)) if as_json else stdout.print(*tables)
    if folder:
        notice(f"The report is {folder / 'report.html'}")
    if report.get("failed"):
        raise Exit(1)
