"""The part of the hang watchdog that runs inside a rank: it starts the rank's monitor and reports to it."""

import errno
import faulthandler
import json
import os
import secrets
import selectors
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

from pangu_dialogue.console import last_progress_time
from pangu_dialogue.errors import ConfigError, PanguDialogueError, first_line
from pangu_dialogue.train.backend import internals
from pangu_dialogue.train.backend.process_group import DistributedJob
from pangu_dialogue.train.config import WatchdogConfig
from pangu_dialogue.train.launcher.coordination import FAULT_STATUS, SUPERVISOR_VARIABLE, WATCH_FOLDER, SharedFolder
from pangu_dialogue.train.watchdogs.hang import rank_monitor
from pangu_dialogue.train.watchdogs.hang.deadlines import STEP
from pangu_dialogue.train.watchdogs.hang.verdict import find_pending_collective

_PROGRESS_POLL_S, _MONITOR_EXIT_TIMEOUT_S = 0.2, 15
# A network file system can recover from these, so they count as crashes that a restart may fix.
_TRANSIENT_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)


class Halt(SystemExit):
    """An exit that all ranks take together. The watchdog reports any other exit during a run as a crash."""


class Heartbeat:
    """Sends messages to this rank's `RankMonitor`, whose docstring lists them. Without a pipe, it does nothing."""

    def __init__(self, pipe: IO[bytes] | None = None) -> None:
        self._pipe, self._phase = pipe, ""

    def enter(self, phase: str, step: int) -> None:
        """Begin a phase, which restarts the deadline. The phase lasts until the next call."""
        self._phase = phase
        if self._pipe:
            self.send(phase=phase, step=step, sequence=internals.collective_sequence(), time=time.monotonic())

    def send(self, **message: Any) -> None:
        # Errors are ignored, so that a dead or blocked monitor cannot crash its rank.
        with suppress(OSError, ValueError):
            if self._pipe:
                os.write(self._pipe.fileno(), json.dumps(message).encode() + b"\n")

    def serve(self, requests: IO[bytes]) -> None:
        """Report progress bars that move, and answer the monitor's requests, until the monitor exits.

        This runs on a background thread, because the main thread is blocked by the time a request arrives.
        """
        reported_time = last_progress_time()
        with selectors.DefaultSelector() as selector:
            selector.register(requests, selectors.EVENT_READ)
            while True:
                if selector.select(_PROGRESS_POLL_S):
                    if not requests.read(1):
                        return
                    collective, is_usual = find_pending_collective(internals.flight_records())
                    self.send(pending_collective=collective, is_usual_call=is_usual)
                progress_time = last_progress_time()
                if progress_time != reported_time and self._phase != STEP:
                    self.send(progress=True)
                reported_time = progress_time


@contextmanager
def hang_watchdog(run: Path, config: WatchdogConfig, job: DistributedJob) -> Iterator[Heartbeat]:
    """Watch the block for hangs and crashes. Every rank must call this."""
    if not config.enabled:
        yield Heartbeat()
        return
    shared = _create_shared_folder(run, job)
    with tempfile.NamedTemporaryFile(prefix="pangu-dialogue-stack-", delete=False) as stack_file:
        faulthandler.enable(stack_file)
        faulthandler.register(signal.SIGUSR1, stack_file)
        monitor = _start_monitor(run, shared, stack_file.name, config, job)
        heartbeat = Heartbeat(monitor.stdin)
        threading.Thread(target=heartbeat.serve, args=[monitor.stdout], daemon=True).start()
        try:
            with _explaining_out_of_memory():
                yield heartbeat
            job.sum(0)  # A barrier: every rank stays watched until all have finished.
            heartbeat.send(ended={"how": "ok"})
        except BaseException as error:
            _report_error(error, heartbeat)
            if isinstance(error, SystemExit) and not isinstance(error, Halt):
                raise SystemExit(FAULT_STATUS) from None  # The launcher would take status 0 for success.
            raise
        finally:
            with suppress(subprocess.TimeoutExpired):
                monitor.wait(_MONITOR_EXIT_TIMEOUT_S)
            cast(IO[bytes], monitor.stdin).close()
            faulthandler.unregister(signal.SIGUSR1)
            faulthandler.disable()
    job.sum(0)
    if job.rank.is_leader:
        shutil.rmtree(run / WATCH_FOLDER, ignore_errors=True)


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"The GPU's memory is full ({first_line(error)}). Lower train.micro_batch_tokens, or set "
            "train.activation_checkpointing=true, and run again."
        ) from None


def _create_shared_folder(run: Path, job: DistributedJob) -> SharedFolder:
    """Its name is random, so that a monitor left over from an earlier attempt cannot interfere with this one."""
    shared = SharedFolder(run / WATCH_FOLDER / str(int(job.gather(secrets.randbits(32))[0, 0])))
    with job.failing_together():
        if job.rank.is_leader:
            shutil.rmtree(run / WATCH_FOLDER, ignore_errors=True)
            shared.create()
    return shared


def _start_monitor(
    run: Path, shared: SharedFolder, stack_file: str, config: WatchdogConfig, job: DistributedJob
) -> subprocess.Popen[bytes]:
    rank, supervisor_pid = job.rank, os.environ.get(SUPERVISOR_VARIABLE)
    first_host = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    monitor_config = rank_monitor.MonitorConfig(
        run=str(run),
        shared_folder=str(shared.path),
        rank=rank.index,
        ranks=rank.count,
        step_deadline_s=config.timeout_s,
        stack_file=stack_file,
        node=rank.node,
        first_host=first_host if rank.node else None,
        supervisor_pid=int(supervisor_pid) if supervisor_pid else None,
    )
    command = [sys.executable, "-P", "-m", rank_monitor.__name__, json.dumps(asdict(monitor_config))]
    # These signals ask a rank to save and exit. The monitor inherits this mask, so it keeps watching during that save.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT))
    try:
        monitor = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    os.set_blocking(cast(IO[bytes], monitor.stdin).fileno(), False)
    return monitor


def _report_error(error: BaseException, heartbeat: Heartbeat) -> None:
    if isinstance(error, Halt | KeyboardInterrupt):
        heartbeat.send(ended={"how": "ok"})
    elif isinstance(error, PanguDialogueError | OSError) and getattr(error, "errno", None) not in _TRANSIENT_ERRORS:
        heartbeat.send(ended={"how": "user_error", "error": str(error)[:500]})
    elif isinstance(error, SystemExit):
        heartbeat.send(ended={"how": "exit", "error": f"status {error.code or 0}"[:500]})
    elif isinstance(error, distributed.DistError) or "gloo/transport" in str(error):
        # A collective failed because another rank died. The monitor waits for that rank's report, then kills this one.
        heartbeat.send(lost_peer=True)
    else:
        heartbeat.send(ended={"how": "crash", "error": f"{type(error).__name__}: {first_line(error)}"[:500]})
