"""Start `main.py` under DeepSpeed's launcher, with this interpreter and on a free port."""

import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.ranks import settle_on_cpu_without_cuda
from pangu_dialogue.train.run_config import load_run_config

MAIN_SCRIPT = Path(__file__).resolve().with_name("main.py")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launcher_command(arguments: Sequence[str], *, ranks: int | None = None, hostfile: Path | None = None) -> list[str]:
    # -P keeps the working directory, with the user's own files, off the launcher's import path.
    command = [sys.executable, "-P", "-m", "deepspeed.launcher.runner", "--quiet", f"--master_port={free_port()}"]
    if ranks is not None:
        command.append(f"--num_gpus={ranks}")
    if hostfile is not None:
        if not hostfile.is_file():
            raise ConfigError(f"--hostfile {hostfile}: no such file. Check the path.")
        command.append(f"--hostfile={hostfile}")
    return [*command, str(MAIN_SCRIPT), *arguments]


def launch(recipe: str, overrides: Sequence[str], *, ranks: int | None = None, hostfile: Path | None = None) -> int:
    """Train, and return the job's exit status. Its output goes to standard error, as progress does."""
    load_run_config(recipe, overrides)  # A mistake is reported here, before anything starts.
    if hostfile is None:
        settle_on_cpu_without_cuda()
    command = launcher_command([f"--config={recipe}", *overrides], ranks=ranks, hostfile=hostfile)
    with subprocess.Popen(command, stdout=sys.__stderr__) as job:
        try:
            return job.wait()
        except KeyboardInterrupt:
            job.wait()  # The terminal has interrupted the launcher too, and it is ending its ranks.
            raise
