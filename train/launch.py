"""Start a script under DeepSpeed's launcher, with this interpreter and on a free port, and leave no process behind."""

import os
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from pangu_dialogue.train.placement import Placement

MAIN_SCRIPT = Path(__file__).resolve().with_name("main.py")
_JOB_VARIABLE = "PANGU_DIALOGUE_JOB"
_END_S = 10


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launcher_command(script: Path, arguments: Sequence[str], placement: Placement) -> list[str]:
    # -P keeps the working directory, with the user's own files, off the launcher's import path.
    launcher = [sys.executable, "-P", "-m", "deepspeed.launcher.runner", "--quiet", f"--master_port={free_port()}"]
    return [*launcher, *placement.launcher_options(), str(script), *arguments]


@contextmanager
def launched(
    script: Path, arguments: Sequence[str], placement: Placement, variables: Mapping[str, str], output: Any = None
) -> Iterator[psutil.Popen]:
    """The job's output goes to standard error, as progress does, unless `output` takes it."""
    mark, environment = os.urandom(8).hex(), os.environ | variables
    if not (placement.hostfile or placement.names_gpus):
        environment.setdefault("DS_ACCELERATOR", "cpu")  # Otherwise DeepSpeed warns at every import.
    command = launcher_command(script, arguments, placement)
    with psutil.Popen(command, stdout=output or sys.__stderr__, env=environment | {_JOB_VARIABLE: mark}) as job:
        try:
            yield job
        finally:
            _kill_marked(mark)


def signal_ranks(job: psutil.Process, number: int) -> None:
    """Those on this host, and not their launcher, which would give them only 30 seconds to save."""
    with suppress(psutil.NoSuchProcess):
        for process in job.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if any(word.startswith("--local_rank=") for word in process.cmdline()):
                    process.send_signal(number)


def _kill_marked(mark: str) -> None:
    """By a mark that they inherit, since a process whose parent has died is no longer anyone's descendant."""
    processes = [
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(_JOB_VARIABLE) == mark
    ]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    give_up = time.monotonic() + _END_S
    while any(is_alive(each.pid) for each in processes) and time.monotonic() < give_up:
        time.sleep(0.05)


def is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False
