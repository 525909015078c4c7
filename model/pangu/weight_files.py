"""Read untrusted weight files without running code from them. Tensors are memory-mapped if the format allows."""

import pickletools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import load_file

from pangu_dialogue.errors import ModelError, first_line

# torch's legacy format starts with four pickles: a magic number, a version, system details and the saved object.
_LEGACY_FORMAT_PICKLES = 4


class Placeholder:
    """Replaces any class or function that a checkpoint's pickle names, such as Megatron's arguments."""

    def __init__(self, *_: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _pickled_globals(pickle: IO[bytes]) -> Iterator[str]:
    return (str(name).replace(" ", ".") for opcode, name, _ in pickletools.genops(pickle) if opcode.name == "GLOBAL")


def _untrusted_globals(path: Path) -> set[str]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = set(
                _pickled_globals(archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl"))))
            )
    else:
        with path.open("rb") as file:
            names = {name for _ in range(_LEGACY_FORMAT_PICKLES) for name in _pickled_globals(file)}
    return {
        name for name in names if not name.startswith(("torch.", "collections.OrderedDict", "_codecs.", "__builtin__."))
    }


def read_weight_file(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([(Placeholder, name) for name in _untrusted_globals(path)]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged or hostile file raises many kinds of error.
        cause = "it holds more than tensors and plain data" if "Weights only" in str(error) else first_line(error)
        raise ModelError(f"{path}: it does not load ({cause}). Download it again from its publisher.") from None
