"""Compile kernels.c at first use. Where that cannot be done, the engine uses torch's own operations."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from contextlib import suppress
from ctypes import c_float, c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch

from pangu_dialogue.console import warn

SWITCH = "PANGU_DIALOGUE_KERNELS"
_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-O2", "-mavx2", "-mfma", "-mf16c", "-fopenmp", "-shared", "-fPIC", "-lm")


def compiled_kernels() -> ctypes.CDLL | None:
    fits = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return _library() if fits and os.environ.get(SWITCH) != "off" else None


@cache
def _library() -> ctypes.CDLL | None:
    digest = hashlib.sha256(_SOURCE.read_bytes() + repr(_FLAGS).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pangu-dialogue"
    with tempfile.TemporaryDirectory() as scratch:
        for place in (folder, Path(scratch)):  # A home folder may be read-only.
            with suppress(OSError, subprocess.CalledProcessError):
                return _declared(_load(place / f"kernels-{digest}.so"))
    warn(f"The CPU kernels do not compile, so replies are slower. Install gcc, or set {SWITCH}=off.")
    return None


def _load(path: Path) -> ctypes.CDLL:
    with suppress(OSError):
        return ctypes.CDLL(str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        compiler, built = shlex.split(os.environ.get("CC") or "cc"), Path(scratch) / path.name
        subprocess.run([*compiler, _SOURCE, "-o", built, *_FLAGS], check=True, capture_output=True)
        built.replace(path)
    return ctypes.CDLL(str(path))


def _declared(library: ctypes.CDLL) -> ctypes.CDLL:
    library.linear.argtypes = [*[c_void_p] * 3, c_int64, c_int]
    library.layer_norm.argtypes = [c_void_p, c_void_p, c_int64, c_float, c_void_p, c_void_p, c_int64, c_int]
    library.tanh_gelu.argtypes = [c_void_p, c_void_p, c_int64, c_int]
    library.attend.argtypes = [*[c_void_p] * 7, *[c_int64] * 8, c_float, c_int]
    return library
