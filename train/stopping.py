"""SIGTERM and Ctrl-C stop a run at the end of a step."""

import signal
from types import FrameType

import torch
from torch import distributed


class StopRequest:
    """The launcher signals ranks one at a time, and a save needs all of them. So the handler only takes a note."""

    def __init__(self) -> None:
        self._signal = 0
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)

    def _note(self, number: int, _: FrameType | None) -> None:
        self._signal = number

    def agreed_signal(self, device: torch.device) -> int:
        """The signal that any rank has had, or 0. Every rank must call this."""
        number = torch.tensor(self._signal, device=device)
        distributed.all_reduce(number, distributed.ReduceOp.MAX)
        return int(number)
