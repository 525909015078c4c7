"""Input past these limits is refused before it can exhaust memory, disk or time."""

MAX_RECORD_CHARS = 1_000_000
MAX_NESTING = 100
# Real corpora expand about threefold. The floor spares small, repetitive files.
MAX_EXPANSION_RATIO = 100
EXPANSION_FLOOR_BYTES = 32 * 2**20
MAX_ARCHIVE_MEMBERS = 10_000


def expansion_limit(compressed_bytes: int) -> int:
    return max(EXPANSION_FLOOR_BYTES, compressed_bytes * MAX_EXPANSION_RATIO)
