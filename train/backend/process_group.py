"""Set up torch.distributed, and the small collectives that keep the ranks in step with each other."""

import errno
import json
import logging
import os
import signal
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from ipaddress import ip_address
from types import FrameType
from typing import Any, cast

import deepspeed
import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import distributed

from pangu_dialogue.console import notice, stderr
from pangu_dialogue.errors import ConfigError, PanguDialogueError
from pangu_dialogue.model.ops.memory import keep_freed_memory
from pangu_dialogue.train.backend import internals
from pangu_dialogue.train.backend.ranks import Rank
from pangu_dialogue.train.backend.stopwatch import Stopwatch

# The other ranks wait while rank 0 tokenizes, however long that takes. If rank 0 dies, the launcher ends them.
SLOW_PHASE_TIMEOUT = timedelta(days=7)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=30)
_MESSAGE_BYTES = 4096
# A collective that fails ends its process and leaves a record, instead of waiting for ever.
_BACKEND_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
    "TORCH_FR_BUFFER_SIZE": "2000",
}


class DistributedJob:
    """This rank's handle on all the ranks of a job. Every rank must call each method, except for `say`."""

    def __init__(self, rank: Rank, device: torch.device) -> None:
        self.rank, self.device, self.stopwatch = rank, device, Stopwatch(device)
        self._signal = 0

    def say(self, *lines: str) -> None:
        """Print once for the whole job, on rank 0."""
        if self.rank.is_leader and lines:
            notice("\n".join(lines))

    def sum(self, *values: float | torch.Tensor) -> list[float]:
        """All-reduce: each value summed over the ranks. `sum(0)` serves as a barrier."""
        totals = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values])
        with self.stopwatch.communicating():
            distributed.all_reduce(totals)
        return totals.tolist()

    def gather(self, *values: float) -> NDArray[np.float64]:
        """All-gather numbers into a table of [ranks, values]."""
        table = torch.zeros(self.rank.count, len(values), dtype=torch.float64, device=self.device)
        table[self.rank.index] = torch.tensor(values, dtype=torch.float64)
        with self.stopwatch.communicating():
            distributed.all_reduce(table)
        return table.cpu().numpy()

    def share(self, value: Any) -> list[Any]:
        """All-gather a small JSON value from each rank."""
        return [json.loads(text) for text in self._gather_text(json.dumps(value))]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises a user error or an OSError on any rank, every rank raises, so that none hangs."""
        failure: Exception | None = None
        try:
            yield
        except (PanguDialogueError, OSError) as error:
            failure = error
        messages = self._gather_text("" if failure is None else str(failure) or repr(failure))
        if failure:
            raise failure
        for index, message in enumerate(messages):
            if message:
                raise PanguDialogueError(f"On rank {index}: {message}")

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """Rank 0 runs the block alone, so that the others find its files ready when they run it."""
        if self.rank.is_leader:
            with self.failing_together():
                yield
            with self.failing_together():
                return
        with self.failing_together():
            pass
        with self.failing_together(), _silenced():  # Rank 0 has already given the block's warnings.
            yield

    def _gather_text(self, text: str) -> list[str]:
        """Sent as bytes in a tensor, because `all_gather_object` would unpickle what other hosts send."""
        local = torch.tensor(list(text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")))
        local = local.to(self.device, torch.uint8)
        gathered = [torch.empty_like(local) for _ in range(self.rank.count)]
        distributed.all_gather(gathered, local)
        return [tensor.cpu().numpy().tobytes().rstrip(b"\0").decode(errors="ignore") for tensor in gathered]

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Only record SIGTERM and SIGINT, for `agreed_signal`. A last checkpoint needs all ranks to stop together."""
        earlier = {number: signal.signal(number, self._record_signal) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            if not self._signal:
                for number, handler in earlier.items():
                    signal.signal(number, handler)

    def _record_signal(self, number: int, _: FrameType | None) -> None:
        self._signal = number

    def agreed_signal(self) -> int:
        """The signal that any rank has received, or 0."""
        number = torch.tensor(self._signal, device=self.device)
        distributed.all_reduce(number, distributed.ReduceOp.MAX)
        return int(number)


@contextmanager
def _silenced() -> Iterator[None]:
    was_quiet, stderr.quiet = stderr.quiet, True
    try:
        yield
    finally:
        stderr.quiet = was_quiet


@contextmanager
def joined_job(rank: Rank) -> Iterator[DistributedJob]:
    """Pick this rank's device, and initialize torch.distributed and DeepSpeed."""
    device = torch.device("cpu")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # These are about DeepSpeed's own calls, and nothing that a user could act on.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    else:
        internals.skip_shared_memory_op()
        internals.allow_fp16_on_cpu()
        keep_freed_memory()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // rank.count_on_host))
    for name, value in _BACKEND_SETTINGS.items():
        os.environ.setdefault(name, value)
    _rendezvous(rank, device)
    job = DistributedJob(rank, device)
    job.sum(0)  # NCCL connects at its first collective, which is where it most often hangs.
    internals.set_collective_timeout(None, SLOW_PHASE_TIMEOUT.total_seconds())
    internals.time_collectives(job.stopwatch.communicating)
    yield job
    # Skipped after an error, when it would wait for collectives that will never end.
    distributed.destroy_process_group()


def _rendezvous(rank: Rank, device: torch.device) -> None:
    """Create the process group. Rank 0 listens only on MASTER_ADDR, where torch would listen on every address."""
    master, port, listener = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), None
    address = _local_address_towards(master)
    # Many hosts resolve their own name to loopback, which is of no use to the others.
    if address and rank.count > rank.count_on_host and ip_address(address).is_loopback:
        address = None
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
    if address and rank.is_leader:
        try:
            listener = socket.create_server((master, port), backlog=socket.SOMAXCONN).detach()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise ConfigError(
                    f"Port {port} is taken, perhaps by another run. Run again, or give deepspeed a --master_port."
                ) from None
    store = cast(Any, distributed).TCPStore(
        master, port, rank.count, rank.is_leader, _RENDEZVOUS_TIMEOUT, master_listen_fd=listener
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=rank.index, world_size=rank.count, timeout=_RENDEZVOUS_TIMEOUT
    )
    deepspeed.init_distributed(backend, timeout=_RENDEZVOUS_TIMEOUT, auto_mpi_discovery=False, verbose=False)


def _local_address_towards(master: str) -> str | None:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((master, 1))  # This picks a route and sends nothing.
            return str(probe.getsockname()[0])
    except OSError:
        return None
