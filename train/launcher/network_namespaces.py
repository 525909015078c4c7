"""Virtual hosts on one Linux machine, for drills, tests and benchmarks.

Each is a network namespace, connected to a bridge by a veth pair. A stand-in for `ssh` runs commands inside them.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pangu_dialogue.errors import ConfigError

INTERFACE = "cable"
# Like ssh, this runs its arguments in a shell on the named host, in a new session and with a fresh environment.
_SSH = """#!/bin/sh
until [ "${1#pangu-}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec "$host" setsid --wait env -i HOME="$HOME" PATH="$PATH" \\
  ${HF_DATASETS_CACHE:+"HF_DATASETS_CACHE=$HF_DATASETS_CACHE"} \\
  OMP_NUM_THREADS=1 CUDA_VISIBLE_DEVICES= DS_ACCELERATOR=cpu sh -c "$*"
"""


class VirtualHosts(NamedTuple):
    """`variables` must be in the launcher's environment. They put the stand-in for `ssh` on its PATH."""

    names: list[str]
    addresses: list[str]
    switch: str
    hostfile: Path
    variables: dict[str, str]

    def limit(self, host: int, megabits_per_s: float) -> None:
        """Limit a host's bandwidth, in both directions."""
        for namespace, device in ((self.names[host], INTERFACE), (self.switch, f"port{host}")):
            _run("tc", "-n", namespace, *limit_arguments(device, megabits_per_s))


def limit_arguments(device: str, megabits_per_s: float) -> list[str]:
    """The arguments that make `tc` limit a device's bandwidth. The queue is long enough that no packet is dropped."""
    return f"qdisc replace dev {device} root tbf rate {megabits_per_s}mbit burst 32kb limit 16mb".split()


def _run(*command: str) -> None:
    subprocess.run(command, check=True, capture_output=True)


@contextmanager
def virtual_hosts(folder: Path, count: int = 2) -> Iterator[VirtualHosts]:
    names, switch = [f"pangu-{os.getpid()}-{index}" for index in range(count)], f"pangu-{os.getpid()}-switch"
    addresses = [f"10.213.0.{index + 1}" for index in range(count)]
    unsupported = ConfigError(
        "Hosts on one machine need Linux, root, iproute2 and pdsh. Install those, and run as root."
    )
    if not (shutil.which("ip") and shutil.which("pdsh")):
        raise unsupported
    try:
        try:
            _create_network(names, addresses, switch)
        except subprocess.CalledProcessError:
            raise unsupported from None
        (folder / "bin").mkdir(parents=True)
        (folder / "bin/ssh").write_text(_SSH)
        (folder / "bin/ssh").chmod(0o755)
        (folder / "hostfile").write_text("".join(f"{name} slots=1\n" for name in names))
        path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        yield VirtualHosts(names, addresses, switch, folder / "hostfile", {"PATH": path, "DS_ACCELERATOR": "cpu"})
    finally:
        for name in (*names, switch):
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def _create_network(names: list[str], addresses: list[str], switch: str) -> None:
    _run("ip", "netns", "add", switch)
    _run("ip", "-n", switch, "link", "add", "fabric", "up", "type", "bridge")
    for index, (name, address) in enumerate(zip(names, addresses, strict=True)):
        _run("ip", "netns", "add", name)
        _run("ip", "link", "add", INTERFACE, "netns", name, "type", "veth", "peer", f"port{index}", "netns", switch)
        _run("ip", "-n", switch, "link", "set", f"port{index}", "master", "fabric", "up")
        _run("ip", "-n", name, "address", "add", f"{address}/24", "dev", INTERFACE)
        for device in ("lo", INTERFACE):
            _run("ip", "-n", name, "link", "set", device, "up")
