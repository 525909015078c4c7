"""Compiles and loads kernels.c."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p
from pathlib import Path

from pangu_dialogue.model.ops.compiling import compiled


def compiled_kernels() -> ctypes.CDLL | None:
    if library := compiled(Path(__file__).with_suffix(".c"), "-O2"):
        library.linear.argtypes = [*[c_void_p] * 3, c_int64, c_int]
        library.layer_norm.argtypes = [c_void_p, c_void_p, c_int64, c_float, c_void_p, c_void_p, c_int64, c_int]
        library.tanh_gelu.argtypes = [c_void_p, c_void_p, c_int64, c_int]
        library.attend.argtypes = [*[c_void_p] * 7, *[c_int64] * 8, c_float, c_int]
    return library
