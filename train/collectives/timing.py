"""Estimate a schedule's time on links with limited bandwidth. The router and the simulator both use this."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pangu_dialogue.train.collectives.schedule import Schedule


class Links(NamedTuple):
    """Each server has one full-duplex link to a switch. Inside a server, each device has a link of its own."""

    bytes_per_s: Sequence[float]
    latency_s: float = 0.0
    devices: int = 1
    inner_bytes_per_s: float = np.inf


def schedule_seconds(schedule: Schedule, links: Links, itemsize: int) -> float:
    """A transfer starts once both ranks have finished the rounds it may depend on, and both ports are free.

    It lasts as long as the busier of its two ports needs for all of that round.
    """
    servers = len(links.bytes_per_s)
    ranks = servers * links.devices
    speeds = np.concatenate([links.bytes_per_s, np.full(ranks, links.inner_bytes_per_s)])
    out_free, in_free = np.zeros(len(speeds)), np.zeros(len(speeds))
    finished = deque([np.zeros(ranks)] * schedule.overlap, maxlen=schedule.overlap)
    for rows in schedule:
        source, target, size = rows[:, 0], rows[:, 1], (rows[:, 3] - rows[:, 2]) * itemsize
        is_inner = source // links.devices == target // links.devices
        out_port, in_port = (np.where(is_inner, servers + rank, rank // links.devices) for rank in (source, target))
        out_s, in_s = (np.bincount(port, size, len(speeds)) / speeds for port in (out_port, in_port))
        start = np.max([finished[0][source], finished[0][target], out_free[out_port], in_free[in_port]], axis=0)
        end, done = start + np.maximum(out_s[out_port], in_s[in_port]), finished[-1].copy()
        np.maximum.at(out_free, out_port, end)
        np.maximum.at(in_free, in_port, end)
        np.maximum.at(done, source, end + links.latency_s)
        np.maximum.at(done, target, end + links.latency_s)
        finished.append(done)
    return float(finished[-1].max())
