"""CPU memory allocation. Page faults and small pages can otherwise take a tenth of a step's time."""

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
    """Allocates weights and caches in huge pages. A tensor uses no physical memory until it is written."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            block = mmap.mmap(-1, max(size, _BLOCK_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # Huge pages need a Linux kernel that supports them.
                block.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(block, dtype=torch.uint8)
        allocated, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return allocated.view(dtype).view(shape)


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the system. The next step would fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 2**26)
        library.mallopt(_M_TRIM_THRESHOLD, 2**30)


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
