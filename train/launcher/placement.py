"""Which devices of which hosts a job runs on."""

import os
import re
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from pangu_dialogue.errors import ConfigError

_HOSTFILE_LINE = re.compile(r"(\w[\w.-]*)\s+slots=([1-9]\d{0,3})", re.ASCII)


class Slot(NamedTuple):
    """`host` is None for this machine."""

    host: str | None
    device: int

    def __str__(self) -> str:
        return f"{self.host or 'localhost'}:{self.device}"


@dataclass(frozen=True)
class Placement:
    """`slots` is in rank order. `names_gpus` is True if the slots are this machine's GPUs."""

    slots: tuple[Slot, ...]
    hostfile: Path | None = None
    names_gpus: bool = False

    @classmethod
    def of(cls, ranks: int | None, hostfile: Path | None) -> "Placement":
        """`ranks` is the number of ranks per host."""
        if hostfile is not None:
            hosts = _read_hostfile(hostfile)
            if ranks and ranks > min(hosts.values()):
                raise ConfigError(f"--ranks {ranks}: {hostfile} has a host with fewer slots. Ask for no more.")
            return cls(tuple(Slot(host, at) for host, slots in hosts.items() for at in range(ranks or slots)), hostfile)
        visible = [device for device in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if device]
        gpus = [int(device) for device in visible if device.isdigit()] or list(range(_gpu_count()))
        if gpus and not all(device.isdigit() for device in visible):
            raise ConfigError("CUDA_VISIBLE_DEVICES: DeepSpeed's launcher knows GPUs only by number. List them so.")
        if gpus and ranks and ranks > len(gpus):
            raise ConfigError(f"--ranks {ranks}: there are only {len(gpus)} GPUs to use. Ask for no more.")
        devices = gpus[:ranks] or range(ranks or 1)
        return cls(tuple(Slot(None, device) for device in devices), names_gpus=bool(gpus))

    @property
    def other_hosts(self) -> list[str]:
        return list(dict.fromkeys(slot.host for slot in self.slots if slot.host and slot.host != "localhost"))

    def without(self, excluded: set[Slot]) -> "Placement":
        return replace(self, slots=tuple(slot for slot in self.slots if slot not in excluded))

    def launcher_options(self) -> list[str]:
        by_host = groupby(self.slots, lambda slot: slot.host or "localhost")
        include = "--include=" + "@".join(
            f"{host}:{','.join(str(slot.device) for slot in slots)}" for host, slots in by_host
        )
        if self.other_hosts:
            # Without --force_multi, the launcher would assume that a single remaining host is this machine.
            return [f"--hostfile={self.hostfile}", include, "--force_multi"]
        if self.hostfile is not None:
            return [f"--hostfile={self.hostfile}", include, "--no_ssh_check", "--master_addr=127.0.0.1"]
        # With --num_gpus, the launcher would ignore CUDA_VISIBLE_DEVICES.
        return [include if self.names_gpus else f"--num_gpus={len(self.slots)}"]


def _gpu_count() -> int:
    import torch

    return torch.cuda.device_count()


def _read_hostfile(path: Path) -> dict[str, int]:
    try:
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError as error:
        raise ConfigError(f"--hostfile {path}: {error.strerror}. Check the path.") from None
    hosts: dict[str, int] = {}
    for number, line in enumerate((line.strip() for line in lines), start=1):
        if line and not line.startswith("#"):
            match = _HOSTFILE_LINE.fullmatch(line.partition("#")[0].strip())
            if not match or match[1] in hosts:
                raise ConfigError(
                    f"{path}:{number}: expected a new host such as `gpu-a slots=8`, found {line!r:.80}. "
                    "Mend that line, and save the file as UTF-8 without a byte-order mark."
                )
            hosts[match[1]] = int(match[2])
    if not hosts:
        raise ConfigError(f"{path}: it names no host. Add a line such as `gpu-a slots=8`.")
    return hosts
