"""The ranks as one job: how they meet, take turns, fail together and agree to stop."""

import logging
import os
import signal
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import FrameType

import deepspeed
import psutil
import torch
from torch import distributed

from pangu_dialogue.console import notice
from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.train import internals
from pangu_dialogue.train.ranks import Rank, keep_freed_memory

# The others wait while rank 0 tokenises, however long that takes. If it dies, the launcher ends them.
START_UP_TIMEOUT = timedelta(days=7)
_MESSAGE_BYTES = 4096


class Job:
    """Every rank must call each of these methods, `say` aside."""

    def __init__(self, rank: Rank, device: torch.device) -> None:
        self.rank, self.device = rank, device
        self._signal = 0

    def say(self, *lines: str) -> None:
        if self.rank.is_leader and lines:
            notice("\n".join(lines))

    def sum(self, *values: float | torch.Tensor) -> list[float]:
        totals = torch.stack([torch.as_tensor(value, dtype=torch.float64, device=self.device) for value in values])
        distributed.all_reduce(totals)
        return totals.tolist()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block meets a user's mistake on any rank, all raise it, and none is left waiting."""
        failure: Exception | None = None
        try:
            yield
        except (PanguDialogueError, OSError) as error:
            failure = error
        messages = self._gather("" if failure is None else str(failure) or repr(failure))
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
        with self.failing_together():
            yield

    def _gather(self, text: str) -> list[str]:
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
def joined_job(rank: Rank) -> Iterator[Job]:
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
    if interface := _interface_towards(os.environ.get("MASTER_ADDR", "127.0.0.1")):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    deepspeed.init_distributed(timeout=START_UP_TIMEOUT, auto_mpi_discovery=False, verbose=False)
    try:
        yield Job(rank, device)
    finally:
        distributed.destroy_process_group()


def _interface_towards(master: str) -> str | None:
    """gloo would go by the host's name, which is often its public address, or one that other hosts cannot reach."""
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((master, 1))  # This picks a route and sends nothing.
            address = probe.getsockname()[0]
    except OSError:
        return None
    interfaces = psutil.net_if_addrs().items()
    return next((str(name) for name, entries in interfaces if any(each.address == address for each in entries)), None)
