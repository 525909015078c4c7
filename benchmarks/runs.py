"""Start the product as a user does, and read what a run wrote."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

PROGRAM = [sys.executable, "-m", "pangu_dialogue"]


def train_command(run: Path, recipe: str | Path, settings: dict[str, Any], ranks: int = 1) -> list[str]:
    overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in ({"output_dir": run} | settings).items()]
    return [*PROGRAM, "train", f"--ranks={ranks}", f"--config={recipe}", *overrides]


def train(run: Path, recipe: str | Path, settings: dict[str, Any], *overrides: str, ranks: int = 1) -> None:
    if status := subprocess.run([*train_command(run, recipe, settings, ranks), *overrides]).returncode:
        sys.exit(status)


def lines(path: Path) -> list[dict[str, Any]]:
    """Whole lines only, since the run may be in the middle of one."""
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
