"""Start a script under DeepSpeed's launcher, with this interpreter and on a free port, and leave no process behind."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.train.launcher.placement import Placement

MAIN_SCRIPT = Path(__file__).resolve().parents[1] / "main.py"
# The launcher passes a variable on to other hosts only if its name starts like this.
JOB_VARIABLE = "PYTHON_PANGU_DIALOGUE_JOB"
RESULT_MARK = "measured:"
_END_S, _MEASURING_S, _HOSTS_AT_ONCE = 10, 600, 64


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def new_job_mark() -> str:
    return os.urandom(8).hex()


def launcher_command(script: Path, arguments: Sequence[str], placement: Placement) -> list[str]:
    # -P keeps the working directory, with the user's own files, off the launcher's import path.
    launcher = [
        sys.executable,
        "-P",
        "-m",
        "deepspeed.launcher.runner",
        "--log_level=critical",
        f"--master_port={free_port()}",
    ]
    return [*launcher, *placement.launcher_options(), str(script), *arguments]


@contextmanager
def launched(
    script: Path, arguments: Sequence[str], placement: Placement, variables: Mapping[str, str], output: Any = None
) -> Iterator[psutil.Popen]:
    """The job's output goes to standard error, as progress does, unless `output` takes it."""
    mark, environment = variables.get(JOB_VARIABLE) or new_job_mark(), os.environ | variables
    if not (placement.hostfile or placement.names_gpus):
        environment.setdefault("DS_ACCELERATOR", "cpu")  # Otherwise DeepSpeed warns at every import.
    command = launcher_command(script, arguments, placement)
    # In a session of its own, since the launcher would answer Ctrl-C by ending its ranks before they have saved.
    options = {"stdin": subprocess.DEVNULL, "stdout": output or sys.__stderr__, "start_new_session": True}
    with psutil.Popen(command, env=environment | {JOB_VARIABLE: mark}, **options) as job:
        try:
            yield job
        finally:
            _kill_marked(mark)
            run_on_hosts(placement.other_hosts, [sys.executable, "-P", "-m", __name__, mark], variables)


def result_of(script: Path, arguments: Sequence[str], placement: Placement) -> Any:
    """The JSON that one of the script's ranks prints behind RESULT_MARK."""
    with launched(script, arguments, placement, {}, subprocess.PIPE) as job:
        try:
            said = job.communicate(timeout=_MEASURING_S)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise PanguDialogueError(
                f"The ranks did not finish in {_MEASURING_S} s. Check that the hosts reach each other."
            ) from None
    if RESULT_MARK not in said:
        raise PanguDialogueError(
            f"The ranks could not be measured. Mend what the launcher reports above. {said[-500:]}"
        )
    return json.loads(said.partition(RESULT_MARK)[2].partition("\n")[0])


def on_host(host: str | None, command: Sequence[str]) -> list[str]:
    if host in (None, "localhost"):
        return list(command)
    return ["ssh", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={_END_S}", str(host), shlex.join(command)]


def run_on_hosts(hosts: Sequence[str], command: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Returns the hosts on which it has failed."""

    def succeeds(host: str) -> bool:
        with suppress(OSError, subprocess.TimeoutExpired):
            quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 6 * _END_S}
            return not subprocess.run(on_host(host, command), env=os.environ | variables, **quiet).returncode
        return False

    with ThreadPoolExecutor(_HOSTS_AT_ONCE) as pool:
        return [host for host, succeeded in zip(hosts, pool.map(succeeds, hosts), strict=True) if not succeeded]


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
        each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(JOB_VARIABLE) == mark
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


def is_reachable(host: str, port: int) -> bool:
    """A refusal is an answer too, so nothing needs to listen on the port."""
    try:
        socket.create_connection((host, port), timeout=1).close()
    except ConnectionRefusedError:
        return True
    except OSError:
        return False
    return True


if __name__ == "__main__":
    _kill_marked(sys.argv[1])
