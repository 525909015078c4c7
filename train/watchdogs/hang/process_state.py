"""Inspect a rank's process from outside: whether it is stopped, its I/O, its stack and its exit status."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

_SHOWN_FRAMES = 8


class RankProcess:
    """The rank has set up `faulthandler` to write its stacks to `stack_file`, on SIGUSR1 and on a fatal signal."""

    def __init__(self, pid: int, stack_file: Path) -> None:
        self._process, self._stack_file = psutil.Process(pid), stack_file

    def send_signal(self, number: int) -> None:
        with suppress(psutil.Error):
            self._process.send_signal(number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def is_stopped(self) -> bool:
        with suppress(psutil.Error):
            return bool(self._process.status() == psutil.STATUS_STOPPED)
        return False

    def io_bytes(self) -> int:
        with suppress(psutil.Error, AttributeError):  # macOS does not count them.
            counters = self._process.io_counters()
            return int(counters.read_chars + counters.write_chars + counters.read_bytes)
        return 0

    def dump_stack(self) -> list[str]:
        """`faulthandler` works without the GIL. A stopped rank is resumed just long enough to run it."""
        was_stopped = self.is_stopped()
        self.send_signal(signal.SIGUSR1)
        if was_stopped:
            self.send_signal(signal.SIGCONT)
        time.sleep(0.15)
        if was_stopped:
            self.send_signal(signal.SIGSTOP)
        return self.last_stack()

    def last_stack(self) -> list[str]:
        """The main thread's stack in the latest dump. `faulthandler` lists that thread last."""
        with suppress(OSError):
            threads = self._stack_file.read_text(errors="replace").split("(most recent call first):")
            return [line for line in threads[-1].splitlines() if line.startswith("  File")][:_SHOWN_FRAMES]
        return []

    def exit_status(self) -> int | None:
        """Negative for a signal. None if unknown: only Linux shows it, and only until the parent reaps the process."""
        status = None
        for _ in range(20):
            with suppress(OSError, IndexError):
                fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
                if fields[0] != "Z":
                    time.sleep(0.01)
                    continue
                status = os.waitstatus_to_exitcode(int(fields[49]))
            break
        return status


def describe_exit(status: int | None) -> tuple[str, str]:
    """The event's `cause`, and a phrase for its message."""
    if status is None:
        return "died", "has died"
    if status >= 0:
        return "exit", f"has exited early, with status {status},"
    hint = " (by a person, or for lack of memory)" if -status == signal.SIGKILL else ""
    return "signal", f"was ended by signal {-status}, {signal.strsignal(-status)}{hint},"
