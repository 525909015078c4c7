"""Where the sentinels of one attempt meet: small JSON files in the run folder, so that no port is opened."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pangu_dialogue.folders import write_json

BOARDS = ".watch"
SUPERVISOR_VARIABLE = "PANGU_DIALOGUE_SUPERVISOR"
FAULT_STATUS = 3
INQUIRY, VERDICT, STOP = "inquiry", "verdict", "stop"


@dataclass(frozen=True)
class Board:
    """A full or lost disk must not end a sentinel, so a note that cannot be written or read is only absent."""

    path: Path

    def post(self, name: str, note: Any = True) -> None:
        with suppress(OSError):
            write_json(self.path / name, note)

    def read(self, name: str) -> Any:
        try:
            return json.loads((self.path / name).read_bytes())
        except (OSError, ValueError):
            return None

    def of_ranks(self, kind: str, ranks: int) -> dict[int, Any]:
        """Only listed files are opened, because NFS would remember for a minute that one was missing."""
        listed = _names_in(self.path)
        notes = {rank: self.read(f"{kind}-{rank}") for rank in range(ranks) if f"{kind}-{rank}" in listed}
        return {rank: note for rank, note in notes.items() if note is not None}

    def notices(self) -> set[str]:
        """A folder of their own keeps this one short listing, however many ranks there are."""
        return _names_in(self.path / "notices")

    def announce(self, notice: str) -> bool:
        """False if someone else has done so first."""
        try:
            (self.path / "notices" / notice).touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:
            pass
        return True


def _names_in(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir()}
    except OSError:
        return set()


def ask_to_stop(run: Path) -> None:
    """Have the ranks save and exit, on whichever hosts they are."""
    for path in (run / BOARDS).glob("*"):
        Board(path).announce(STOP)
