"""Hold a rank's place under the launcher, so that a restart on the same devices need not wait for a new launcher."""

import importlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType

from pangu_dialogue.train.launcher.coordination import FAULT_STATUS, SUPERVISOR_VARIABLE, Board
from pangu_dialogue.train.launcher.launch import JOB_VARIABLE, is_alive

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_POLL_S, _FOR_SENTINEL_S, _FOR_HOLD_S, _FOR_ORDER_S, _FOR_KEEPERS_S = 0.1, 0.3, 5, 600, 3


class Keepers:
    """The keepers of one launch, as the supervisor and they themselves see them."""

    def __init__(self, run: Path, job_mark: str) -> None:
        self._board, self._attempt = Board(run / f".restart-{job_mark}"), 0

    def hold(self) -> None:
        """Unless they are told this soon after a fault, they exit as their ranks did."""
        with suppress(OSError):
            (self._board.path / "notices").mkdir(parents=True, exist_ok=True)
        self._board.announce(f"hold-{self._attempt}")

    def are_ready(self, ranks: int) -> bool:
        """If one is missing, only a new launcher will do."""
        is_held = f"hold-{self._attempt}" in self._board.notices()
        return is_held and _within(
            _FOR_KEEPERS_S, lambda: len(self._board.of_ranks(f"ready-{self._attempt}", ranks)) == ranks
        )

    def restart(self) -> None:
        self._board.announce(f"go-{self._attempt}")
        self._attempt += 1

    def await_restart(self, rank: int) -> bool:
        if not _within(_FOR_HOLD_S, lambda: f"hold-{self._attempt}" in self._board.notices()):
            return False
        self._board.post(f"ready-{self._attempt}-{rank}")
        order, supervisor = f"go-{self._attempt}", os.environ.get(SUPERVISOR_VARIABLE)
        self._attempt += 1
        _within(
            _FOR_ORDER_S, lambda: order in self._board.notices() or bool(supervisor and not is_alive(int(supervisor)))
        )
        return order in self._board.notices()

    def close(self) -> None:
        shutil.rmtree(self._board.path, ignore_errors=True)


def _within(seconds: float, has_happened: Callable[[], bool]) -> bool:
    give_up = time.monotonic() + seconds
    while not has_happened():
        if time.monotonic() > give_up:
            return False
        time.sleep(_POLL_S)
    return True


def fork_per_attempt(run: Path, rank: int, preload: str) -> None:
    """Returns in a new child for each attempt. The parent exits once no other attempt is wanted."""
    if sys.platform != "linux" or JOB_VARIABLE not in os.environ:
        return
    if os.environ.get("DS_ACCELERATOR") == "cpu":  # With a GPU, these imports start CUDA, which survives no fork.
        importlib.import_module(preload)
    keepers = Keepers(run, os.environ[JOB_VARIABLE])
    while child := os.fork():
        status = _see_through(child)
        is_fault = status in (1, FAULT_STATUS) or (status < 0 and -status not in _SIGNALS)
        if not (is_fault and keepers.await_restart(rank)):
            os._exit(status if status >= 0 else 128 - status)


def _see_through(child: int) -> int:
    def pass_on(number: int, _: FrameType | None) -> None:
        os.kill(child, number)

    earlier = {number: signal.signal(number, pass_on) for number in _SIGNALS}
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    time.sleep(_FOR_SENTINEL_S)  # It reads how the rank has ended, which shows only until that is collected.
    for number, handler in earlier.items():
        signal.signal(number, handler)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
