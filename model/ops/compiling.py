"""Compile a file of C kernels at first use, and cache the shared library."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from pangu_dialogue.console import warn
from pangu_dialogue.folders import cache_folder

KERNELS_ENV_VAR = "PANGU_DIALOGUE_KERNELS"
_FLAGS = ("-mavx2", "-mfma", "-mf16c", "-fopenmp", "-shared", "-fPIC", "-lm")


def compiled(source: Path, *flags: str) -> ctypes.CDLL | None:
    """None if the kernels are switched off or do not compile here. The caller then uses torch's operations."""
    is_supported = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return _library(source, (*flags, *_FLAGS)) if is_supported and os.environ.get(KERNELS_ENV_VAR) != "off" else None


@cache
def _library(source: Path, flags: tuple[str, ...]) -> ctypes.CDLL | None:
    digest = hashlib.sha256(source.read_bytes() + repr(flags).encode()).hexdigest()[:16]
    with tempfile.TemporaryDirectory() as scratch:
        for folder in (cache_folder(), Path(scratch)):  # The cache folder may be read-only.
            with suppress(OSError, subprocess.CalledProcessError):
                return _load(folder / f"{source.stem}-{digest}.so", source, flags)
    warn(f"The CPU kernels do not compile, so slower ones are used. Install gcc, or set {KERNELS_ENV_VAR}=off.")
    return None


def _load(path: Path, source: Path, flags: tuple[str, ...]) -> ctypes.CDLL:
    with suppress(OSError):
        return ctypes.CDLL(str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        compiler, built = shlex.split(os.environ.get("CC") or "cc"), Path(scratch) / path.name
        subprocess.run([*compiler, source, "-o", built, *flags], check=True, capture_output=True)
        built.replace(path)
    return ctypes.CDLL(str(path))
