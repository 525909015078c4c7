"""Measure a device: its kind, its speed, its temperature, its links, and its result for a fixed computation."""

import platform
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from torch import Tensor, distributed
from torch.nn import functional

from pangu_dialogue.train.backend.matmul import matmul

if TYPE_CHECKING:  # A device is also tested outside any job, without DeepSpeed.
    from pangu_dialogue.train.backend.process_group import DistributedJob

_LONG_ENOUGH_S, _LARGEST_SIDE = 0.005, 8192
_CPU_BYTES, _GPU_BYTES, _REPEATS = 2**20, 2**26, 3


def matmul_flops_per_s(side: int, device: torch.device, dtype: torch.dtype) -> float:
    matrix = torch.empty(side, side, device=device, dtype=dtype).normal_(generator=torch.Generator(device))
    matrix[0, 0].item()  # Reading a value waits for the device.
    started = time.perf_counter()
    matmul(matrix, matrix.T)[0, 0].item()
    return 2 * side**3 / (time.perf_counter() - started)


def peak_flops_per_s(device: torch.device, dtype: torch.dtype) -> float:
    """The best speed of a few large matrix products. It is measured, so that no table of devices is needed."""
    side, smaller = 128, 0.0
    while True:
        best = max(matmul_flops_per_s(side, device, dtype) for _ in range(5))
        # On a busy machine even a small product takes long, so the size also grows until the speed stops rising.
        if side >= _LARGEST_SIDE or (2 * side**3 / best >= _LONG_ENOUGH_S and best < 1.5 * smaller):
            return max(best, smaller)
        side, smaller = 2 * side, best


def canary_result(device: torch.device, dtype: torch.dtype) -> Tensor:
    """A fixed computation through training's main kernels. On a GPU it is large enough to reach every core."""
    side = 4096 if device.type == "cuda" else 128
    matrix = torch.randn(side, side, device=device, generator=torch.Generator(device).manual_seed(0)).to(dtype)
    hidden = functional.layer_norm(functional.gelu(matrix @ matrix.T / side**0.5), (side,))
    return torch.softmax(hidden @ matrix / side**0.5, -1)


def canary(device: torch.device, dtype: torch.dtype) -> int:
    """A hash of `canary_result`. It has 32 bits, so that it fits exactly in the float64 tensors that ranks gather."""
    return xxhash.xxh32_intdigest(canary_result(device, dtype).cpu().view(torch.uint8).numpy().tobytes())


def kind_of(device: torch.device) -> str:
    """Devices of the same kind give bit-identical results, so only they are compared with each other."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    vendor = ""
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        vendor = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    processor = f"{vendor or platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{processor} × {torch.get_num_threads()}, torch {torch.__version__}"


def describe_device(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "host": socket.gethostname(),
        "kind": kind_of(device),
        "threads": torch.get_num_threads(),
        "dtype": str(dtype).removeprefix("torch."),
        "canary": canary(device, dtype),
        "flops_per_s": round(peak_flops_per_s(device, dtype)),
    }


def sensors(device: torch.device) -> dict[str, int]:
    """Clock and temperature, from NVML. Empty on a CPU, or if the driver does not report them."""
    if device.type == "cuda":
        with suppress(Exception):  # NVML has an error class for each of its codes.
            return {"clock_mhz": torch.cuda.clock_rate(device), "temperature_c": torch.cuda.temperature(device)}
    return {}


def link_speeds(job: "DistributedJob") -> list[float]:
    """Bytes per second from each rank to the next, timed on a round trip. Every rank must call this.

    Links that share a rank are timed in separate turns, so that they do not slow each other down.
    """
    rank, count = job.rank.index, job.rank.count
    if count < 2:
        return []
    block = torch.zeros(_GPU_BYTES if job.device.type == "cuda" else _CPU_BYTES, dtype=torch.uint8, device=job.device)
    turn_of = [2 if count % 2 and link == count - 1 else link % 2 for link in range(count)]
    after, before, seconds = (rank + 1) % count, (rank - 1) % count, []
    for turn in sorted(set(turn_of)):
        job.sum(0)
        for _ in range(_REPEATS):
            if turn_of[rank] == turn:
                started = time.perf_counter()
                distributed.send(block, after)
                distributed.recv(block, after)
                block[0].item()
                seconds.append(time.perf_counter() - started)
            elif turn_of[before] == turn:
                distributed.recv(block, before)
                distributed.send(block, before)
    speeds: list[float] = job.gather(2 * len(block) / min(seconds))[:, 0].tolist()
    return speeds
