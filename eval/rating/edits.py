"""Reports are written again and again beside the ratings, where a user may have edited them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from pangu_dialogue.console import warn
from pangu_dialogue.folders import CHECKSUMS, file_checksum


@contextmanager
def keeping_edits(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """For a block that writes these files. One that is not as we last wrote it moves to another name first.

    A refusal would be worse here: it would leave a rating server, as it stops, without its report.
    """
    written = dict((CHECKSUMS.read_manifest(folder) or {}).get("files", {}))
    for path in (folder / name for name in names):
        if path.is_file() and file_checksum(path) != written.get(path.name):
            spares = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
            kept = path.rename(next(spare for spare in spares if not spare.exists()))
            warn(f"{path} {'has' if path.name in written else 'may have'} been edited, so it is kept as {kept.name}.")
    yield
    CHECKSUMS.write_manifest(folder, {"files": written | {name: file_checksum(folder / name) for name in names}})
