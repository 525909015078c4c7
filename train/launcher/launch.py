"""Start a script under DeepSpeed's launcher, with this interpreter and on a free port, and clean up its processes."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.train.launcher.placement import Placement

MAIN_SCRIPT = Path(__file__).resolve().parents[1] / "main.py"
# Every process of a job inherits its id in this variable. The launcher forwards names that start with PYTHON.
JOB_VARIABLE = "PYTHON_PANGU_DIALOGUE_JOB"
RESULT_PREFIX = "measured:"
_TIMEOUT_S, _MEASUREMENT_TIMEOUT_S, _PARALLEL_HOSTS = 10, 600, 64


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def new_job_id() -> str:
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
    """Yields the launcher, and kills the job on all hosts afterwards. By default its output goes to standard error."""
    job_id, environment = variables.get(JOB_VARIABLE) or new_job_id(), os.environ | variables
    if not (placement.hostfile or placement.names_gpus):
        environment.setdefault("DS_ACCELERATOR", "cpu")  # Otherwise DeepSpeed warns at every import.
    command = launcher_command(script, arguments, placement)
    # A new session keeps Ctrl-C away from the launcher, which would kill its ranks before they have saved.
    options = {"stdin": subprocess.DEVNULL, "stdout": output or sys.__stderr__, "start_new_session": True}
    with psutil.Popen(command, env=environment | {JOB_VARIABLE: job_id}, **options) as job:
        try:
            yield job
        finally:
            _kill_job_processes(job_id)
            run_on_hosts(placement.other_hosts, [sys.executable, "-P", "-m", __name__, job_id], variables)


def run_measurement(script: Path, arguments: Sequence[str], placement: Placement) -> Any:
    """Run the script on all ranks, and return the JSON that one of them prints after RESULT_PREFIX."""
    with launched(script, arguments, placement, {}, subprocess.PIPE) as job:
        try:
            output = job.communicate(timeout=_MEASUREMENT_TIMEOUT_S)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            raise PanguDialogueError(
                f"The ranks did not finish in {_MEASUREMENT_TIMEOUT_S} s. Check that the hosts reach each other."
            ) from None
    if RESULT_PREFIX not in output:
        raise PanguDialogueError(
            f"The ranks could not be measured. Mend what the launcher reports above. {output[-500:]}"
        )
    return json.loads(output.partition(RESULT_PREFIX)[2].partition("\n")[0])


def on_host(host: str | None, command: Sequence[str]) -> list[str]:
    if host in (None, "localhost"):
        return list(command)
    return ["ssh", "-o", "BatchMode=yes", "-o", f"ConnectTimeout={_TIMEOUT_S}", str(host), shlex.join(command)]


def run_on_hosts(hosts: Sequence[str], command: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Run the command on each host through ssh. Returns the hosts on which it failed."""

    def succeeds(host: str) -> bool:
        with suppress(OSError, subprocess.TimeoutExpired):
            quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "timeout": 6 * _TIMEOUT_S}
            return not subprocess.run(on_host(host, command), env=os.environ | variables, **quiet).returncode
        return False

    with ThreadPoolExecutor(_PARALLEL_HOSTS) as pool:
        return [host for host, succeeded in zip(hosts, pool.map(succeeds, hosts), strict=True) if not succeeded]


def signal_ranks(job: psutil.Process, number: int) -> None:
    """Signal this host's ranks directly. Signalling the launcher would give them only 30 seconds to save."""
    with suppress(psutil.NoSuchProcess):
        for process in job.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if any(word.startswith("--local_rank=") for word in process.cmdline()):
                    process.send_signal(number)


def _kill_job_processes(job_id: str) -> None:
    """They are found by their environment, because a process whose parent has died is no longer in the job's tree."""
    processes = [
        process
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get(JOB_VARIABLE) == job_id
    ]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(is_alive(process.pid) for process in processes), _TIMEOUT_S, poll_s=0.05)


def wait_until(condition: Callable[[], bool], timeout_s: float, poll_s: float = 0.1) -> bool:
    """Returns False if the timeout passes first."""
    give_up = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(poll_s)
    return True


def is_alive(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    return False


def is_reachable(host: str, port: int) -> bool:
    """A refused connection also shows that the host is reachable, so nothing needs to listen on the port."""
    try:
        socket.create_connection((host, port), timeout=1).close()
    except ConnectionRefusedError:
        return True
    except OSError:
        return False
    return True


if __name__ == "__main__":
    _kill_job_processes(sys.argv[1])
