"""Start `main.py` under DeepSpeed's launcher, with this interpreter and on a free port."""

import os
import signal
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.ranks import settle_on_cpu_without_cuda
from pangu_dialogue.train.recipes import encode_config, load_run_config

MAIN_SCRIPT = Path(__file__).resolve().with_name("main.py")
# Ranks finish their step and save when they are told to end.
_GRACE_S, _LAUNCHER_GRACE_S = 1800, 60


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launcher_command(arguments: Sequence[str], *, ranks: int | None = None, hostfile: Path | None = None) -> list[str]:
    # -P keeps the working directory, with the user's own files, off the launcher's import path.
    command = [sys.executable, "-P", "-m", "deepspeed.launcher.runner", "--quiet", f"--master_port={free_port()}"]
    visible = (
        []
        if hostfile
        else [device for device in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device.isdigit()]
    )
    if ranks is not None and 0 < len(visible) < ranks:
        raise ConfigError(f"--ranks {ranks}: CUDA_VISIBLE_DEVICES names only {len(visible)} GPUs. Ask for no more.")
    if ranks is not None:
        # --num_gpus would make the launcher forget which GPUs are the user's.
        command.append(
            f"--include=localhost:{','.join(visible[:ranks])}" if ranks <= len(visible) else f"--num_gpus={ranks}"
        )
    if hostfile is not None:
        if not hostfile.is_file():
            raise ConfigError(f"--hostfile {hostfile}: no such file. Check the path.")
        command.append(f"--hostfile={hostfile}")
    return [*command, str(MAIN_SCRIPT), *arguments]


def launch(recipe: str, overrides: Sequence[str], *, ranks: int | None = None, hostfile: Path | None = None) -> int:
    """Train, and return the job's exit status. Its output goes to standard error, as progress does."""
    config = load_run_config(recipe, overrides)  # A mistake is reported here, before anything starts.
    if hostfile is None:
        settle_on_cpu_without_cuda()
    command = launcher_command([f"--encoded-config={encode_config(config)}"], ranks=ranks, hostfile=hostfile)
    earlier_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with psutil.Popen(command, stdout=sys.__stderr__) as job:
        try:
            return int(job.wait())
        finally:
            signal.signal(signal.SIGTERM, earlier_handler)
            if job.is_running():
                _end_with_descendants(job)


def _end_with_descendants(job: psutil.Process) -> None:
    """The ranks go first, because a launcher that is told to end gives them only 30 seconds to save."""
    processes, ranks = [job, *job.children(recursive=True)], []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if any(word.startswith("--local_rank=") for word in process.cmdline()):
                ranks.append(process)
                process.terminate()
    psutil.wait_procs(ranks, timeout=_GRACE_S)
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                end(process)
        processes = psutil.wait_procs(processes, timeout=_LAUNCHER_GRACE_S)[1]
