"""Two hosts on one Linux machine: network namespaces, a cable between them, and an `ssh` that enters them."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.watchdogs.injection import CABLE

ADDRESSES = ("10.213.0.1", "10.213.0.2")
# Like ssh, this hands its words to a shell on the named host, in a new session with an environment of its own.
_SSH = """#!/bin/sh
until [ "${1#pangu-}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec "$host" setsid --wait env -i HOME="$HOME" PATH="$PATH" \\
  ${HF_DATASETS_CACHE:+"HF_DATASETS_CACHE=$HF_DATASETS_CACHE"} \\
  OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= DS_ACCELERATOR=cpu sh -c "$*"
"""


class PretendHosts(NamedTuple):
    """A launcher reaches them if it has `variables` in its environment."""

    names: list[str]
    hostfile: Path
    variables: dict[str, str]


def _ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextmanager
def pretend_hosts(folder: Path) -> Iterator[PretendHosts]:
    names = [f"pangu-{os.getpid()}-{index}" for index in range(len(ADDRESSES))]
    refusal = ConfigError(
        "Hosts on one machine need Linux, root, iproute2 and pdsh. Install those, or leave cut_link out."
    )
    if not (shutil.which("ip") and shutil.which("pdsh")):
        raise refusal
    try:
        try:
            for name in names:
                _ip("netns", "add", name)
            _ip("link", "add", CABLE, "netns", names[0], "type", "veth", "peer", CABLE, "netns", names[1])
        except subprocess.CalledProcessError:
            raise refusal from None
        for name, address in zip(names, ADDRESSES, strict=True):
            _ip("-n", name, "address", "add", f"{address}/24", "dev", CABLE)
            for device in ("lo", CABLE):
                _ip("-n", name, "link", "set", device, "up")
        (folder / "bin").mkdir(parents=True)
        (folder / "bin/ssh").write_text(_SSH)
        (folder / "bin/ssh").chmod(0o755)
        (folder / "hostfile").write_text("".join(f"{name} slots=1\n" for name in names))
        path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        yield PretendHosts(names, folder / "hostfile", {"PATH": path, "DS_ACCELERATOR": "cpu"})
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)
