"""The ranks as one job: how they meet, take turns, fail together and agree to stop."""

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

# The others wait while rank 0 tokenises, however long that takes. If it dies, the launcher ends them.
START_UP_TIMEOUT = timedelta(days=7)
_MEETING_TIMEOUT = timedelta(minutes=30)
_MESSAGE_BYTES = 4096
# A collective that fails ends its process and leaves a record, instead of waiting for ever.
_BACKEND_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
    "TORCH_FR_BUFFER_SIZE": "2000",
}


class DistributedJob:
    """Every rank must call each of these methods, `say` aside."""

    def __init__(self, rank: Rank, device: torch.device) -> None:
        self.rank, self.device, self.stopwatch = rank, device, Stopwatch(device)
        self._signal = 0

    def say(self, *lines: str) -> None:
        if self.rank.is_leader and lines:
            notice("\n".join(lines))

    def sum(self, *values: float | torch.Tensor) -> list[float]:
        totals = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values])
        with self.stopwatch.communicating():
            distributed.all_reduce(totals)
        return totals.tolist()

    def gather(self, *values: float) -> NDArray[np.float64]:
        """[ranks, values]."""
        table = torch.zeros(self.rank.count, len(values), dtype=torch.float64, device=self.device)
        table[self.rank.index] = torch.tensor(values, dtype=torch.float64)
        with self.stopwatch.communicating():
            distributed.all_reduce(table)
        return table.cpu().numpy()

    def share(self, value: Any) -> list[Any]:
        """Each rank's short JSON value."""
        return [json.loads(text) for text in self._texts(json.dumps(value))]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block meets a user's mistake on any rank, all raise it, and none is left waiting."""
        failure: Exception | None = None
        try:
            yield
        except (PanguDialogueError, OSError) as error:
            failure = error
        messages = self._texts("" if failure is None else str(failure) or repr(failure))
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

    def _texts(self, text: str) -> list[str]:
        """As bytes in a tensor, since torch would unpickle an object."""
        own = torch.tensor(list(text.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")))
        own = own.to(self.device, torch.uint8)
        gathered = [torch.empty_like(own) for _ in range(self.rank.count)]
        distributed.all_gather(gathered, own)
        return [each.cpu().numpy().tobytes().rstrip(b"\0").decode(errors="ignore") for each in gathered]

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """The launcher signals ranks one at a time, and a save needs all of them. So a signal is only noted."""
        earlier = {number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            if not self._signal:
                for number, handler in earlier.items():
                    signal.signal(number, handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        self._signal = number

    def agreed_signal(self) -> int:
        """The signal that any rank has had, or 0."""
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
    _meet(rank, device)
    job = DistributedJob(rank, device)
    job.sum(0)  # NCCL connects at its first collective, which is where it most often hangs.
    internals.set_collective_timeout(None, START_UP_TIMEOUT.total_seconds())
    internals.time_collectives(job.stopwatch.communicating)
    yield job
    # Not after an error: it would wait for collectives that will never end.
    distributed.destroy_process_group()


def _meet(rank: Rank, device: torch.device) -> None:
    """torch would listen on every address of the host. Here it is only the one that leads to the other ranks."""
    master, port, listener = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), None
    address = _own_address_towards(master)
    # Many hosts resolve their own name to loopback, which is of no use to the others.
    if address and rank.count > rank.count_on_host and ip_address(address).is_loopback:
        address = None
    for name, entries in psutil.net_if_addrs().items():
        if any(each.address == address for each in entries):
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
        master, port, rank.count, rank.is_leader, _MEETING_TIMEOUT, master_listen_fd=listener
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(
        backend, store=store, rank=rank.index, world_size=rank.count, timeout=_MEETING_TIMEOUT
    )
    deepspeed.init_distributed(backend, timeout=_MEETING_TIMEOUT, auto_mpi_discovery=False, verbose=False)


def _own_address_towards(master: str) -> str | None:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((master, 1))  # This picks a route and sends nothing.
            return str(probe.getsockname()[0])
    except OSError:
        return None
