"""A rank's side of the hang watchdog: it starts its sentinel and keeps it informed."""

import errno
import faulthandler
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any, cast

import torch
from torch import distributed

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.errors import ConfigError, PanguDialogueError, first_line
from pangu_dialogue.train.backend import internals
from pangu_dialogue.train.backend.process_group import DistributedJob
from pangu_dialogue.train.config import WatchdogConfig
from pangu_dialogue.train.launcher.coordination import BOARDS, FAULT_STATUS, SUPERVISOR_VARIABLE
from pangu_dialogue.train.watchdogs.hang import rank_monitor
from pangu_dialogue.train.watchdogs.hang.deadlines import STEP
from pangu_dialogue.train.watchdogs.hang.verdict import waiting_in

_TICK_EVERY_S, _FAREWELL_S = 0.2, 15
# A shared disk recovers from these, so they count as faults that a restart may mend.
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)


class Halt(SystemExit):
    """An exit that all ranks have agreed on. Any other exit in mid-run is a fault."""


class Heartbeat:
    """Without a sentinel, it tells no one."""

    def __init__(self, pipe: IO[bytes] | None = None) -> None:
        self._pipe, self._phase, self._last_tick = pipe, "", 0.0

    def enter(self, phase: str, step: int) -> None:
        """The phase lasts until the next one is entered."""
        self._phase = phase
        if self._pipe:
            self.send(phase=phase, step=step, sequence=internals.collective_sequence(), time=time.monotonic())

    def tick(self) -> None:
        """Slow work is making progress."""
        if self._phase != STEP and time.monotonic() - self._last_tick > _TICK_EVERY_S:
            self._last_tick = time.monotonic()
            self.send(progress=True)

    def send(self, **message: Any) -> None:
        # A sentinel that has died or stands still must not take the rank with it.
        with suppress(OSError, ValueError):
            if self._pipe:
                os.write(self._pipe.fileno(), json.dumps(message).encode() + b"\n")

    def answer_questions(self, questions: IO[bytes]) -> None:
        """Runs on a thread, since the main one is stuck by the time that the sentinel asks."""
        while questions.read(1):
            collective, usual = waiting_in(internals.flight_records())
            self.send(waits_in=collective, usual=usual)


@contextmanager
def hang_watchdog(run: Path, config: WatchdogConfig, job: DistributedJob) -> Iterator[Heartbeat]:
    if not config.enabled:
        yield Heartbeat()
        return
    board = _new_board(run, job)
    with tempfile.NamedTemporaryFile(prefix="pangu-dialogue-stack-", delete=False) as stacks:
        faulthandler.enable(stacks)
        faulthandler.register(signal.SIGUSR1, stacks)
        process = _start_sentinel(run, board, stacks.name, config, job)
        heartbeat = Heartbeat(process.stdin)
        threading.Thread(target=heartbeat.answer_questions, args=[process.stdout], daemon=True).start()
        ProgressBar.on_advance = heartbeat.tick
        try:
            with _explaining_lack_of_memory():
                yield heartbeat
            job.sum(0)  # No rank is let off while another may still need it.
            heartbeat.send(ended={"how": "well"})
        except BaseException as error:
            _report(error, heartbeat)
            if isinstance(error, SystemExit) and not isinstance(error, Halt):
                raise SystemExit(FAULT_STATUS) from None  # The launcher would take status 0 for success.
            raise
        finally:
            ProgressBar.on_advance = None
            with suppress(subprocess.TimeoutExpired):
                process.wait(_FAREWELL_S)
            cast(IO[bytes], process.stdin).close()
            faulthandler.unregister(signal.SIGUSR1)
            faulthandler.disable()
    job.sum(0)
    if job.rank.is_leader:
        shutil.rmtree(run / BOARDS, ignore_errors=True)


@contextmanager
def _explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"The GPU's memory is full ({first_line(error)}). Lower train.micro_batch_tokens, or set "
            "train.activation_checkpointing=true, and run again."
        ) from None


def _new_board(run: Path, job: DistributedJob) -> Path:
    """Named afresh, so that a sentinel left over from an earlier attempt cannot meddle."""
    board = run / BOARDS / str(int(job.gather(secrets.randbits(32))[0, 0]))
    with job.failing_together():
        if job.rank.is_leader:
            shutil.rmtree(run / BOARDS, ignore_errors=True)
            (board / "notices").mkdir(parents=True)
    return board


def _start_sentinel(
    run: Path, board: Path, stacks: str, config: WatchdogConfig, job: DistributedJob
) -> subprocess.Popen[bytes]:
    rank, supervisor = job.rank, os.environ.get(SUPERVISOR_VARIABLE)
    first_host = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    assignment = rank_monitor.Assignment(
        run=str(run),
        board=str(board),
        rank=rank.index,
        ranks=rank.count,
        step_deadline_s=config.timeout_s,
        stack_file=stacks,
        node=rank.node,
        first_host=first_host if rank.node else None,
        supervisor=int(supervisor) if supervisor else None,
    )
    command = [sys.executable, "-P", "-m", rank_monitor.__name__, json.dumps(asdict(assignment))]
    # The sentinel inherits the block: it must see its rank through the save that these signals ask for.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
    try:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.set_blocking(cast(IO[bytes], process.stdin).fileno(), False)
    return process


def _report(error: BaseException, heartbeat: Heartbeat) -> None:
    if isinstance(error, Halt | KeyboardInterrupt):
        heartbeat.send(ended={"how": "well"})
    elif isinstance(error, PanguDialogueError | OSError) and getattr(error, "errno", None) not in _PASSING_ERRORS:
        heartbeat.send(ended={"how": "refusal", "error": str(error)[:500]})
    elif isinstance(error, SystemExit):
        heartbeat.send(ended={"how": "exit", "error": f"status {error.code or 0}"[:500]})
    elif isinstance(error, distributed.DistError) or "gloo/transport" in str(error):
        # This is how another rank's death looks from here. The sentinel waits to hear whose, and then ends this one.
        heartbeat.send(lost_peer=True)
    else:
        heartbeat.send(ended={"how": "crash", "error": f"{type(error).__name__}: {first_line(error)}"[:500]})
