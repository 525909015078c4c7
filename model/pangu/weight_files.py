"""Read other people's weight files as data. Tensors are mapped from disk where the file's format allows."""

import pickletools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from safetensors.torch import load_file

from pangu_dialogue.errors import ModelError, first_line

# torch's old format is a magic number, a version and system details, each a pickle, and then the contents.
_PICKLES_UP_TO_CONTENTS = 4


class Inert:
    """Stands in for any class or function that a checkpoint names, such as Megatron's arguments or a random state."""

    def __init__(self, *_: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _names_in(pickle: IO[bytes]) -> Iterator[str]:
    return (str(name).replace(" ", ".") for opcode, name, _ in pickletools.genops(pickle) if opcode.name == "GLOBAL")


def _foreign_names(path: Path) -> set[str]:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = set(
                _names_in(archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl"))))
            )
    else:
        with path.open("rb") as file:
            names = {name for _ in range(_PICKLES_UP_TO_CONTENTS) for name in _names_in(file)}
    return {
        name for name in names if not name.startswith(("torch.", "collections.OrderedDict", "_codecs.", "__builtin__."))
    }


def read_weight_file(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([(Inert, name) for name in _foreign_names(path)]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged or hostile file raises many kinds of error.
        cause = "it holds more than tensors and plain data" if "Weights only" in str(error) else first_line(error)
        raise ModelError(f"{path}: it does not load ({cause}). Download it again from its publisher.") from None
