"""How a CPU's memory is taken and given back. Page faults and small pages can cost a tenth of a step."""

import ctypes
import math
import mmap
import platform
from contextlib import suppress

import torch
from torch import Tensor

_ALIGNMENT, _BLOCK_BYTES = 64, 2**28
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Arena:
    """For weights and caches, in huge pages. Its tensors take no memory until they are written."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._rest):
            block = mmap.mmap(-1, max(size, _BLOCK_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # Only Linux has them, and not every Linux.
                block.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(block, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)


def keep_freed_memory() -> None:
    """glibc hands a step's tensors back to the system, and the next step then pays a fault for each of their pages."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 2**26)
        library.mallopt(_M_TRIM_THRESHOLD, 2**30)


def give_back_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
