"""This process's rank, as the launcher set it, and what it sets up before DeepSpeed is imported."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pangu_dialogue.console import user_errors_exit
from pangu_dialogue.errors import ConfigError, PanguDialogueError

_WAIT_FOR_LEADER_S = 10


@dataclass(frozen=True)
class Rank:
    index: int
    count: int
    count_on_host: int
    node: int = 0

    @property
    def is_leader(self) -> bool:
        return self.index == 0

    @classmethod
    def from_environment(cls) -> "Rank":
        if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
            raise ConfigError(
                "Training needs DeepSpeed's launcher. Run `deepspeed train/main.py` or `pangu-dialogue train`."
            )
        on_host = os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1
        node = os.environ.get("CROSS_RANK", 0)
        return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(on_host), int(node))


def settle_on_cpu_without_cuda() -> None:
    """Call before DeepSpeed is imported. Left alone, it would warn at every import, or pick a Mac's GPU."""
    import torch

    if not torch.cuda.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")


@contextmanager
def one_message_for_user_errors() -> Iterator[None]:
    """Print a user error once. The other ranks wait, and the launcher ends them when rank 0 has exited."""
    with user_errors_exit():
        try:
            yield
        except PanguDialogueError:
            if os.environ.get("RANK", "0") != "0":
                time.sleep(_WAIT_FOR_LEADER_S)
            raise
