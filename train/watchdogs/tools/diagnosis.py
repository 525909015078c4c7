"""Explain whatever a user has: a run folder or a raw log."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pangu_dialogue.errors import ConfigError, first_line
from pangu_dialogue.train.run.journal import FAULT_KINDS
from pangu_dialogue.train.watchdogs.tools.history import histories_in
from pangu_dialogue.train.watchdogs.tools.nccl_log import Diagnosis, diagnose_log

_LINE_CHARS = 2000
_WHAT_TO_GIVE = "Give a run folder, or a log with NCCL's timeouts."


def diagnose_path(path: Path, ranks: int | None) -> Diagnosis:
    if not path.exists():
        raise ConfigError(f"{path}: no such file or folder. {_WHAT_TO_GIVE}")
    if path.is_dir():
        return _diagnose_run(path)
    try:
        diagnosis = diagnose_log(_lines(path), ranks)
    except (EOFError, OSError, zlib.error) as error:
        raise ConfigError(f"{path}: it cannot be read ({first_line(error)}). Copy it again.") from None
    if diagnosis is None:
        raise ConfigError(
            f"{path}: it has no line with `Watchdog caught collective operation timeout`. {_WHAT_TO_GIVE}"
        )
    return diagnosis


def _lines(path: Path) -> Iterator[str]:
    """In pieces of a bounded length, from a plain or a gzipped file, also as PowerShell's redirection saves it."""
    with path.open("rb") as file:
        start = file.read(2)
    encoding = "utf-16" if start in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
    with (gzip.open if start == b"\x1f\x8b" else open)(path, "rt", encoding=encoding, errors="replace") as text:
        yield from iter(lambda: text.readline(_LINE_CHARS), "")


def _diagnose_run(run: Path) -> Diagnosis:
    histories, rank, findings = histories_in(run), None, []
    if not histories:
        raise ConfigError(f"{run}: no run has left events here. {_WHAT_TO_GIVE}")
    for history in histories:
        if history.folder != run:
            findings.append(f"Stage {history.folder.name}:")
        findings += history.findings()
        for event in history.events:
            rank = event["rank"] if event["kind"] in (*FAULT_KINDS, "straggler") else rank
        with suppress(OSError):  # Someone else's run can be explained, although it cannot be written to.
            findings.append(f"The report is {history.write_report()}")
    return Diagnosis(rank, findings)
