"""How the supervisor, the ranks and their monitors exchange messages: through files, so that no port is opened."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pangu_dialogue.folders import write_json

# In the run folder. It holds the rank monitors' SharedFolder.
WATCH_FOLDER = ".watch"
# The environment variable with the supervisor's process id.
SUPERVISOR_VARIABLE = "PANGU_DIALOGUE_SUPERVISOR"
# The exit status after a fault that a restart may fix.
FAULT_STATUS = 3
STOP_REQUESTED = "stop-requested"


@dataclass(frozen=True)
class SharedFolder:
    """JSON values and flags, in a folder that all hosts can see.

    A full or unreachable disk must not crash a monitor, so a value that cannot be written or read counts as missing.
    """

    path: Path

    @property
    def _flag_folder(self) -> Path:
        """Flags are polled often. A subfolder keeps that listing short, however many ranks there are."""
        return self.path / "flags"

    def create(self) -> None:
        self._flag_folder.mkdir(parents=True, exist_ok=True)

    def write(self, name: str, rank: int, value: Any = True) -> None:
        with suppress(OSError):
            write_json(self.path / f"{name}-{rank}", value)

    def read_all(self, name: str, ranks: int) -> dict[int, Any]:
        """What each rank has written under `name`. Ranks that have written nothing are left out."""
        # NFS caches "no such file" for up to a minute, so only files that appear in the listing are opened.
        listed, values = _file_names(self.path), {}
        for rank in range(ranks):
            if f"{name}-{rank}" in listed:
                with suppress(OSError, ValueError):
                    values[rank] = json.loads((self.path / f"{name}-{rank}").read_bytes())
        return values

    def flags(self) -> set[str]:
        return _file_names(self._flag_folder)

    def set_flag(self, flag: str) -> bool:
        """Returns False if another process has already set it."""
        try:
            (self._flag_folder / flag).touch(exist_ok=False)
        except FileExistsError:
            return False
        except OSError:
            pass
        return True


def _file_names(folder: Path) -> set[str]:
    try:
        return {path.name for path in folder.iterdir()}
    except OSError:
        return set()


def request_stop(run: Path) -> None:
    """Ask the ranks on all hosts to save and exit. Each rank's monitor passes the request on as SIGTERM."""
    for path in (run / WATCH_FOLDER).glob("*"):
        SharedFolder(path).set_flag(STOP_REQUESTED)
