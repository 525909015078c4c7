"""Time the link from each rank to the next."""

import time

import torch
from torch import distributed

from pangu_dialogue.train.job import Job

_CPU_BYTES, _GPU_BYTES, _REPEATS = 2**20, 2**26, 3


def link_speeds(job: Job) -> list[float]:
    """Bytes a second, there and back. Every rank must call this. Links that share a rank take turns."""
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
