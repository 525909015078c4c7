"""Hosts on one Linux machine: network namespaces, each with a cable to one switch, and an `ssh` that enters them."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pangu_dialogue.errors import ConfigError

CABLE = "cable"
# Like ssh, this hands its words to a shell on the named host, in a new session with an environment of its own.
_SSH = """#!/bin/sh
until [ "${1#pangu-}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec "$host" setsid --wait env -i HOME="$HOME" PATH="$PATH" \\
  ${HF_DATASETS_CACHE:+"HF_DATASETS_CACHE=$HF_DATASETS_CACHE"} \\
  OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= DS_ACCELERATOR=cpu sh -c "$*"
"""


class VirtualHosts(NamedTuple):
    """A launcher reaches them if it has `variables` in its environment."""

    names: list[str]
    addresses: list[str]
    switch: str
    hostfile: Path
    variables: dict[str, str]

    def limit(self, host: int, megabits_per_s: float) -> None:
        """In both directions."""
        for namespace, device in ((self.names[host], CABLE), (self.switch, f"port{host}")):
            _run("tc", "-n", namespace, *limit_arguments(device, megabits_per_s))


def limit_arguments(device: str, megabits_per_s: float) -> list[str]:
    """For `tc`. The queue is long enough that TCP loses nothing."""
    return f"qdisc replace dev {device} root tbf rate {megabits_per_s}mbit burst 32kb limit 16mb".split()


def _run(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True)


@contextmanager
def virtual_hosts(folder: Path, count: int = 2) -> Iterator[VirtualHosts]:
    names, switch = [f"pangu-{os.getpid()}-{index}" for index in range(count)], f"pangu-{os.getpid()}-switch"
    addresses = [f"10.213.0.{index + 1}" for index in range(count)]
    refusal = ConfigError("Hosts on one machine need Linux, root, iproute2 and pdsh. Install those, and run as root.")
    if not (shutil.which("ip") and shutil.which("pdsh")):
        raise refusal
    try:
        try:
            _wire(names, addresses, switch)
        except subprocess.CalledProcessError:
            raise refusal from None
        (folder / "bin").mkdir(parents=True)
        (folder / "bin/ssh").write_text(_SSH)
        (folder / "bin/ssh").chmod(0o755)
        (folder / "hostfile").write_text("".join(f"{name} slots=1\n" for name in names))
        path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        yield VirtualHosts(names, addresses, switch, folder / "hostfile", {"PATH": path, "DS_ACCELERATOR": "cpu"})
    finally:
        for name in (*names, switch):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def _wire(names: list[str], addresses: list[str], switch: str) -> None:
    _run("ip", "netns", "add", switch)
    _run("ip", "-n", switch, "link", "add", "fabric", "up", "type", "bridge")
    for index, (name, address) in enumerate(zip(names, addresses, strict=True)):
        _run("ip", "netns", "add", name)
        _run("ip", "link", "add", CABLE, "netns", name, "type", "veth", "peer", f"port{index}", "netns", switch)
        _run("ip", "-n", switch, "link", "set", f"port{index}", "master", "fabric", "up")
        _run("ip", "-n", name, "address", "add", f"{address}/24", "dev", CABLE)
        for device in ("lo", CABLE):
            _run("ip", "-n", name, "link", "set", device, "up")
