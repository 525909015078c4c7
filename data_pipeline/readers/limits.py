"""Size limits. Input that exceeds them is refused before it can exhaust memory, disk or time."""

from pangu_dialogue.errors import CorpusError

MAX_RECORD_CHARS = 1_000_000
MAX_NESTING = 100
# Real corpora unpack to about three times their size. Small files can compress far better, so they have a floor.
MAX_EXPANSION_RATIO = 100
EXPANSION_FLOOR_BYTES = 32 * 2**20
MAX_ARCHIVE_MEMBERS = 10_000


def expansion_limit(compressed_bytes: int) -> int:
    return max(EXPANSION_FLOOR_BYTES, compressed_bytes * MAX_EXPANSION_RATIO)


def expansion_error(place: object) -> CorpusError:
    return CorpusError(
        f"{place}: it unpacks to over {MAX_EXPANSION_RATIO} times its size. If you trust it, unpack it yourself."
    )


def record_size_error(place: object, line: int, max_chars: int = MAX_RECORD_CHARS) -> CorpusError:
    return CorpusError(
        f"{place}:{line}: this record is over the limit of {max_chars:,} characters. Split it or remove it."
    )
