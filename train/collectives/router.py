"""Run each large collective with the implementation in the tuning table, or with OptCC, and time it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, distributed

from pangu_dialogue.train.backend.process_group import DistributedJob
from pangu_dialogue.train.collectives.algorithms import ALGORITHMS
from pangu_dialogue.train.collectives.choices import ALL_REDUCE, DEFAULT, Choice, Key
from pangu_dialogue.train.collectives.executor import Program
from pangu_dialogue.train.collectives.optcc import MAX_SEGMENTS, MIN_SEGMENTS, optcc_on_servers
from pangu_dialogue.train.collectives.schedule import in_chunks
from pangu_dialogue.train.collectives.slow_links import SlowLinks
from pangu_dialogue.train.collectives.timing import Links, schedule_seconds

# A smaller collective is dominated by latency, so no implementation would be faster.
MIN_ROUTED_BYTES = 2**16
_MIN_BLOCK_BYTES = {"cpu": 2**14, "cuda": 2**17}


class Call(NamedTuple):
    key: Key
    size_bytes: int
    start: Any
    end: Any


def segments_for(size_bytes: float, healthy: int, device_type: str) -> int | None:
    """The number of OptCC segments, or None if the vector is too small to fill the pipeline."""
    segments = min(MAX_SEGMENTS, int(size_bytes / healthy / _MIN_BLOCK_BYTES[device_type]))
    return segments if segments >= MIN_SEGMENTS else None


class Router:
    """Every rank must make the same calls, with the same table and the same slow links."""

    def __init__(self, job: DistributedJob, servers: Sequence[Sequence[int]]) -> None:
        self._job, self._servers, self._calls = job, servers, list[Call]()
        self.table: dict[Key, Choice] = {}
        self.slow_links: SlowLinks | None = None
        self.optcc_calls = 0
        self.communicators: dict[Choice, Any] = {}
        self._program, self._optcc = lru_cache(64)(self._build_program), lru_cache(64)(self._build_optcc)

    def run(self, collective: str, tensor: Tensor, run_natively: Callable[[Any], Any]) -> None:
        """`tensor` is the whole vector. `run_natively` runs gloo's or NCCL's collective on a group (None: default)."""
        key = Key.of(collective, size_bytes := tensor.nbytes)
        choice = self.table.get(key, DEFAULT)
        program = self._program(choice, tensor.numel(), tensor.itemsize)
        if (
            self.slow_links
            and collective == ALL_REDUCE
            and (optcc_program := self._optcc(self.slow_links, tensor.numel(), tensor.itemsize))
        ):
            program, self.optcc_calls = optcc_program, self.optcc_calls + 1
        # A barrier. It keeps waiting out of the timing, and lets the flight recorder show a rank that never arrives.
        distributed.all_reduce(torch.zeros(1, device=tensor.device))
        start = self._job.stopwatch.mark()
        if program:
            program(tensor.detach().view(-1))
        else:
            run_natively(self.communicators.get(choice))
        self._calls.append(Call(key, size_bytes, start, self._job.stopwatch.mark()))

    def all_reduce(self, tensor: Tensor) -> None:
        self.run(ALL_REDUCE, tensor, lambda group: distributed.all_reduce(tensor, group=group))

    def take_timings(self) -> dict[Key, float]:
        """For each key used since the last call, the slowest rank's seconds at that size. Every rank must call this."""
        calls, self._calls = self._calls, []
        if not calls:
            return {}
        if self._job.device.type == "cuda":
            torch.cuda.synchronize()
        keys, between = sorted({call.key for call in calls}), self._job.stopwatch.between
        by_key = [[call for call in calls if call.key == key] for key in keys]
        local = [
            sum(between(call.start, call.end) for call in group) / sum(call.size_bytes for call in group)
            for group in by_key
        ]
        return {key: key.size * per_byte for key, per_byte in zip(keys, self._job.gather(*local).max(0), strict=True)}

    def prepare(self, choice: Choice) -> bool:
        """Set a choice up, and return whether it gives the right sum on every rank. Every rank must call this."""
        ranks, rank = self._job.rank.count, self._job.rank.index
        pattern = torch.arange(MIN_ROUTED_BYTES // 4, device=self._job.device, dtype=torch.float32) % 251
        probe = pattern + rank
        try:
            if program := self._program(choice, probe.numel(), probe.itemsize):
                program(probe)
            else:
                with _variables(_nccl_variables(choice)):  # A communicator reads them when it is first used.
                    if choice != DEFAULT and choice not in self.communicators:
                        self.communicators[choice] = _communicator(choice)
                    distributed.all_reduce(probe, group=self.communicators.get(choice))
            works = torch.equal(probe, ranks * pattern + ranks * (ranks - 1) // 2)
        except (RuntimeError, ValueError):
            works = False
        return not self._job.sum(not works)[0]

    def switch(self, table: Mapping[Key, Choice]) -> None:
        """Use a new table. Communicators that it does not need are destroyed, because they hold device memory."""
        self.table = dict(table)
        for choice in [built for built in self.communicators if built not in table.values()]:
            distributed.destroy_process_group(self.communicators.pop(choice))

    def _build_program(self, choice: Choice, length: int, itemsize: int) -> Program | None:
        if choice.implementation not in ALGORITHMS:
            return None
        build, (chunk_bytes, concurrency) = ALGORITHMS[choice.implementation], choice.resources
        schedule = in_chunks(partial(build, self._job.rank.count), length, chunk_bytes // itemsize, concurrency)
        return Program(schedule, self._job.rank.index)

    def _build_optcc(self, slow: SlowLinks, length: int, itemsize: int) -> Program | None:
        healthy = sum(len(ranks) for server, ranks in enumerate(self._servers) if server not in slow.servers)
        if not (segments := segments_for(length * itemsize, healthy, self._job.device.type)):
            return None
        schedule, ring = (
            optcc_on_servers(self._servers, avoided, slow.slowdown, length, segments) for avoided in (slow.servers, ())
        )
        speeds = [1 / slow.slowdown if server in slow.servers else 1 for server in range(len(self._servers))]
        links = Links(speeds, devices=len(self._servers[0]))
        if len(set(map(len, self._servers))) > 1:
            links = Links([speed for speed, ranks in zip(speeds, self._servers, strict=True) for _ in ranks])
        # With many slow links, or barely slow ones, the detours cost the healthy ranks more than they save.
        is_quicker = schedule_seconds(schedule, links, 1) < schedule_seconds(ring, links, 1)
        return Program(schedule, self._job.rank.index) if is_quicker else None


def _nccl_variables(choice: Choice) -> dict[str, str]:
    algorithm, _, protocol = choice.implementation.partition("/")
    return {"NCCL_ALGO": algorithm, "NCCL_PROTO": protocol} if protocol else {}


def _communicator(choice: Choice) -> Any:
    """Channels are set in the group's config, because NCCL reads their environment variables only once per process."""
    options = cast(Any, distributed).ProcessGroupNCCL.Options()
    options.config.min_ctas = options.config.max_ctas = choice.resources[0]
    return distributed.new_group(backend="nccl", pg_options=options)


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(earlier)
