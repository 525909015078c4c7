"""`cluster diagnose`: explain a run folder (history.py) or a raw NCCL log (nccl_log.py)."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from charset_normalizer.utils import identify_sig_or_bom

from pangu_dialogue.errors import ConfigError, first_line
from pangu_dialogue.train.run.journal import FAULT_KINDS
from pangu_dialogue.train.watchdogs.tools.history import histories_in
from pangu_dialogue.train.watchdogs.tools.nccl_log import Diagnosis, diagnose_log

_LINE_CHARS, _GZIP_MAGIC = 2000, b"\x1f\x8b"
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
    """The file may be gzipped, or UTF-16 as PowerShell writes it. Very long lines are split."""
    with path.open("rb") as file:
        start = file.read(4)
    encoding = identify_sig_or_bom(start)[0] or "utf-8"
    with (gzip.open if start.startswith(_GZIP_MAGIC) else open)(
        path, "rt", encoding=encoding, errors="replace"
    ) as text:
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
        with suppress(OSError):  # A read-only run is still explained, without a report.
            findings.append(f"The report is {history.write_report()}")
    return Diagnosis(rank, findings)
