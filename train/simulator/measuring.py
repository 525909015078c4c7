"""Time a live process group, for calibration."""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import fmean, median
from typing import TYPE_CHECKING, Any

import torch
from torch import distributed

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.train.launcher.launch import RESULT_PREFIX
from pangu_dialogue.train.simulator.astra_files import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, IMPLEMENTATION_KEYS

if TYPE_CHECKING:
    from pangu_dialogue.train.backend.process_group import DistributedJob

_TINY_RUNS, _LARGE_RUNS, _TINY_FLOATS = 20, 3, 2
_LARGE_MIB = {"cpu": 16, "cuda": 1024}


def _seconds(job: "DistributedJob", action: Callable[[], Any], runs: int) -> list[float]:
    """The slowest rank's time for each run, after a warm-up run that sets up connections and buffers."""
    times = []
    for _ in range(1 + runs):
        job.sum(0)
        started = time.perf_counter()
        action()
        if job.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return list(job.gather(*times[1:]).max(0).tolist())


def time_collective(
    job: "DistributedJob", collective: str, part_floats: int, runs: int = _LARGE_RUNS
) -> tuple[int, list[float]]:
    """The vector has `part_floats` per rank. Returns its size as a workload file would give it, and the times."""
    part, whole = (torch.zeros(part_floats * count, device=job.device) for count in (1, job.rank.count))
    action: Callable[[], Any] = partial(distributed.reduce_scatter_tensor, part, whole)
    if collective == ALL_REDUCE:
        action = partial(distributed.all_reduce, whole)
    elif collective == ALL_GATHER:
        action = partial(distributed.all_gather_into_tensor, whole, part)
    elif collective == ALL_TO_ALL:
        action = partial(distributed.all_to_all_single, torch.empty_like(whole), whole)
    return (part if collective == ALL_GATHER else whole).nbytes, _seconds(job, action, runs)


def _time_send(job: "DistributedJob", floats: int, runs: int) -> list[float]:
    """Half of a round trip to the last rank, which is the farthest. A send alone returns before the data arrives."""
    block, last = torch.zeros(floats, device=job.device), job.rank.count - 1

    def round_trip() -> None:
        if job.rank.is_leader:
            distributed.send(block, last)
            distributed.recv(block, last)
        elif job.rank.index == last:
            distributed.recv(block, 0)
            distributed.send(block, 0)

    return [seconds / 2 for seconds in _seconds(job, round_trip, runs)]


def measure_timings(job: "DistributedJob", large_mib: float | None) -> dict[str, Any]:
    """In the form that `--timings` takes. Every rank must call this."""
    floats = max(job.rank.count, int((large_mib or _LARGE_MIB[job.device.type]) * 2**20 / 4))
    tiny_s, large_s = fmean(_time_send(job, _TINY_FLOATS, _TINY_RUNS)), median(_time_send(job, floats, _LARGE_RUNS))
    collectives = {}
    with ProgressBar("Timing", len(IMPLEMENTATION_KEYS), "collectives", visible=job.rank.is_leader) as progress:
        for name in progress.counting(IMPLEMENTATION_KEYS):
            size_bytes, times = time_collective(job, name, floats // job.rank.count)
            collectives[name] = {
                "algorithm": "direct" if name == ALL_TO_ALL else "ring",
                "tiny_us": 1e6 * median(time_collective(job, name, _TINY_FLOATS, _TINY_RUNS)[1]),
                "large_us": 1e6 * median(times),
                "bytes": size_bytes,
            }
    send = {"tiny_us": 1e6 * tiny_s, "large_us": 1e6 * large_s, "bytes": 4 * floats}
    return {"ranks": job.rank.count, "topology": "Switch", "send": send, "collectives": collectives}


def _measure_this_rank() -> None:
    from pangu_dialogue.train.backend.ranks import Rank, settle_on_cpu_without_cuda

    settle_on_cpu_without_cuda()
    from pangu_dialogue.train.backend.process_group import joined_job

    with joined_job(Rank.from_environment()) as job:
        timings = measure_timings(job, float(sys.argv[-1]))
        if job.rank.is_leader:
            print(RESULT_PREFIX + json.dumps(timings), flush=True)


if __name__ == "__main__":
    _measure_this_rank()
