"""Messages and progress on standard error. Standard output is kept for results."""

import re
import signal
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from pangu_dialogue.errors import PanguDialogueError

T = TypeVar("T")
USER_ERROR_STATUS = 2
_DRAW_EVERY_S, _LOG_EVERY_S = 0.05, 15.0
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_last_progress_time = 0.0

# Markup is off because messages quote the user's text.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
stdout = Console(markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Escape control characters, so that text from a corpus or a reply cannot send commands to the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def notice(message: str, style: str | None = None) -> None:
    stderr.print(printable(message), style=style)


def warn(message: str) -> None:
    notice(f"Warning: {message}", "yellow")


@cache
def warn_once(message: str) -> None:
    """For a problem that would otherwise be reported on every pass over a file."""
    warn(message)


@contextmanager
def user_errors_exit() -> Iterator[None]:
    """Turn a user's mistake or an OSError into one message and exit status 2, without a traceback."""
    try:
        yield
    except BrokenPipeError:
        raise
    except (PanguDialogueError, OSError) as error:
        notice(f"Error: {_error_message(error)}", "red")
        sys.exit(USER_ERROR_STATUS)


def _error_message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"{' -> '.join(map(str, filter(None, (error.filename, error.filename2))))}: {error.strerror}."
    return str(error)


@contextmanager
def naming_path(path: object) -> Iterator[None]:
    """Add `path` to an OSError that has no file name. Errors from `open` have one, but read and write errors do not."""
    try:
        yield
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = str(path)
        raise


@contextmanager
def second_interrupt_kills() -> Iterator[None]:
    """The first Ctrl-C raises KeyboardInterrupt, and the next ends the process.

    A second KeyboardInterrupt could interrupt the clean-up after the first, and leave threads deadlocked.
    """

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def last_progress_time() -> float:
    """When any progress bar of this process last moved, as `time.monotonic()`. Hidden bars count too."""
    return _last_progress_time


class ProgressBar:
    """Draws a bar on a terminal. If standard error is not a terminal, it prints a line every 15 seconds instead."""

    def __init__(self, label: str, total: int | None, unit: str, *, done: int = 0, visible: bool = True) -> None:
        self._label, self._total, self._unit, self._visible = label, total, unit, visible
        self._done = self._done_at_start = done
        self._status = ""
        self._started = self._last_drawn = self._last_logged = time.monotonic()
        self._bar = Progress(
            TextColumn(label, markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(),
            console=stderr,
            disable=not (visible and stderr.is_terminal),
            redirect_stdout=False,
            transient=True,
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    def __enter__(self) -> "ProgressBar":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, amount: int = 1, status: str | None = None) -> None:
        global _last_progress_time
        self._done += amount
        self._status = self._status if status is None else status
        now = time.monotonic()
        # Callers may advance once per record, millions of times, so most calls must return early.
        if now - self._last_drawn < _DRAW_EVERY_S:
            return
        self._last_drawn = _last_progress_time = now
        count = f"{self._done:,}" if self._total is None else f"{self._done:,}/{self._total:,}"
        description = f"{count} {self._unit}  {self._status}".rstrip()
        self._bar.update(self._task, completed=self._done, description=description)
        if self._visible and self._bar.disable and now - self._last_logged >= _LOG_EVERY_S:
            self._last_logged = now
            notice(f"{self._label}: {description}{self._time_left(now)}")

    def counting(self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.advance()

    def _time_left(self, now: float) -> str:
        progressed = self._done - self._done_at_start
        if self._total is None or progressed <= 0:
            return ""
        seconds = (now - self._started) * max(self._total - self._done, 0) / progressed
        return f"  ({timedelta(seconds=round(seconds))} left)"
