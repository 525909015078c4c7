"""Fast restarts. The process that DeepSpeed's launcher starts stays alive as a parent, and forks the actual rank.

After a fault the parent forks again, so a restart on the same devices does not have to wait for a new launcher.
"""

import importlib
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType

from pangu_dialogue.train.launcher.coordination import FAULT_STATUS, SUPERVISOR_VARIABLE, SharedFolder
from pangu_dialogue.train.launcher.launch import JOB_VARIABLE, is_alive, wait_until

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_REAP_DELAY_S, _HOLD_TIMEOUT_S, _READY_TIMEOUT_S, _RESTART_TIMEOUT_S = 0.3, 5, 3, 600


class RestartHandshake:
    """How the supervisor and the parents agree on a restart. Each of them has an instance.

    After a fault, the supervisor sets the flag `hold`, each parent answers `ready`, and the supervisor sets `go`.
    """

    def __init__(self, run: Path, job_id: str) -> None:
        self._shared, self._attempt = SharedFolder(run / f".restart-{job_id}"), 0

    def hold(self) -> None:
        """Tell the parents to wait. If this does not come soon after a fault, they exit with their ranks' status."""
        with suppress(OSError):
            self._shared.create()
        self._shared.set_flag(f"hold-{self._attempt}")

    def parents_are_ready(self, ranks: int) -> bool:
        """False if any parent is missing, in which case the job needs a new launcher."""
        return f"hold-{self._attempt}" in self._shared.flags() and wait_until(
            lambda: len(self._shared.read_all(f"ready-{self._attempt}", ranks)) == ranks, _READY_TIMEOUT_S
        )

    def restart(self) -> None:
        self._shared.set_flag(f"go-{self._attempt}")
        self._attempt += 1

    def wait_for_restart(self, rank: int) -> bool:
        """The parent's side. Returns whether the supervisor wants another attempt."""
        if not wait_until(lambda: f"hold-{self._attempt}" in self._shared.flags(), _HOLD_TIMEOUT_S):
            return False
        self._shared.write(f"ready-{self._attempt}", rank)
        go, supervisor_pid = f"go-{self._attempt}", os.environ.get(SUPERVISOR_VARIABLE)
        self._attempt += 1
        wait_until(
            lambda: go in self._shared.flags() or bool(supervisor_pid and not is_alive(int(supervisor_pid))),
            _RESTART_TIMEOUT_S,
        )
        return go in self._shared.flags()

    def close(self) -> None:
        shutil.rmtree(self._shared.path, ignore_errors=True)


def fork_per_attempt(run: Path, rank: int, preload: str) -> None:
    """Returns in a new child process for each attempt. The parent never returns: it exits after the last attempt.

    On a CPU, the parent first imports the module `preload`, so that each attempt starts with it already loaded.
    """
    if sys.platform != "linux" or JOB_VARIABLE not in os.environ:
        return
    if os.environ.get("DS_ACCELERATOR") == "cpu":  # With a GPU the import would start CUDA, which breaks on a fork.
        importlib.import_module(preload)
    handshake = RestartHandshake(run, os.environ[JOB_VARIABLE])
    while child := os.fork():
        status = _wait_for_child(child)
        is_fault = status in (1, FAULT_STATUS) or (status < 0 and -status not in _STOP_SIGNALS)
        if not (is_fault and handshake.wait_for_restart(rank)):
            os._exit(status if status >= 0 else 128 - status)


def _wait_for_child(child: int) -> int:
    """Forward stop signals to the child until it exits, and return its exit status."""

    def forward(number: int, _: FrameType | None) -> None:
        os.kill(child, number)

    earlier = {number: signal.signal(number, forward) for number in _STOP_SIGNALS}
    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    time.sleep(_REAP_DELAY_S)  # The rank's monitor reads the status from /proc, where it shows only until it is reaped.
    for number, handler in earlier.items():
        signal.signal(number, handler)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
