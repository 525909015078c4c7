"""Detect a text file's encoding, and read it as lines of bounded length."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from pangu_dialogue.data_pipeline.readers.limits import MAX_RECORD_CHARS, record_size_error
from pangu_dialogue.data_pipeline.readers.sources import SourceFile
from pangu_dialogue.errors import ConfigError, CorpusError

SAMPLE_BYTES = 2**18
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LEGACY_ENCODINGS = ("gb18030", "big5hkscs", "utf-16-le", "utf-16-be")
_BOM = "\ufeff"
# Bytes that do not decode become this lone surrogate. Valid text has none, so just that record can be refused.
UNDECODABLE = "\udcff"
_MARK_UNDECODABLE = "pangu_dialogue.mark"
codecs.register_error(_MARK_UNDECODABLE, lambda error: (UNDECODABLE, getattr(error, "end", 0)))

_NOT_ASCII = re.compile("[^\t\n\r -~]")
_FREQUENT = re.compile(
    "[的一是了我不人在他有这這个個上们們来來到时時大地为為子中你说說生年就那和要她也得好吗嗎么麼啊，。？！]"
)


def detect_encoding(source: SourceFile) -> str:
    """Not a library call: one damaged byte makes charset-normalizer refuse a GB18030 file, and chardet misread it."""
    with source.open() as stream:
        sample = stream.read(SAMPLE_BYTES)
    for bom, encoding in _BOMS:
        if sample.startswith(bom):
            return encoding
    as_utf8 = _decode(sample, "utf-8")
    rare_nul = sample.count(0) <= len(sample) // 200 + 1 and not sample.endswith((b"\n\x00", b"\x00\n"))
    # Allow some invalid bytes, which STC has. In a file of another encoding, most non-ASCII bytes are invalid UTF-8.
    if rare_nul and as_utf8.count(UNDECODABLE) <= 0.2 * len(_NOT_ASCII.findall(as_utf8)):
        return "utf-8"
    # Almost any bytes decode as GB18030 or UTF-16, so the test is whether Chinese comes out.
    scores = {encoding: _chinese_score(_decode(sample, encoding)) for encoding in ("utf-8", *_LEGACY_ENCODINGS)}
    best = max(scores, key=lambda encoding: scores[encoding])
    if scores[best] < 0.04:
        # A word list or a few short lines may hold none of the frequent characters.
        if _is_everyday_gb2312(sample):
            return "gb18030"
        raise CorpusError(
            f"{source}: this is not Chinese text in UTF-8, UTF-16, GB18030 or Big5. "
            "Save it as UTF-8, or pass --encoding to `data clean`."
        )
    return best


def _decode(sample: bytes, encoding: str) -> str:
    return codecs.getincrementaldecoder(encoding)(_MARK_UNDECODABLE).decode(sample)


def _chinese_score(text: str) -> float:
    """The share of very frequent characters: about 0.3 in Chinese, and under 0.01 in misdecoded bytes."""
    beyond_ascii = len(_NOT_ASCII.findall(text))
    if not beyond_ascii:
        return 1.0 if text else 0.0
    return (len(_FREQUENT.findall(text)) - text.count(UNDECODABLE)) / beyond_ascii


def _is_everyday_gb2312(sample: bytes) -> bool:
    """Whether nearly all of it is ASCII, punctuation and the 3,755 characters of GB2312's first level."""
    other = re.sub(rb"[\t\n\r -~]|[\xa1\xa3\xb0-\xd7][\xa1-\xfe]", b"", sample)
    return len(other) <= 0.1 * sum(byte > 127 for byte in sample)


def check_encoding(name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=name)
    except LookupError:
        raise ConfigError(f"--encoding: {name!r} is unknown. Try utf-8, gb18030, big5 or utf-16.") from None


@contextmanager
def open_text(source: SourceFile, encoding: str) -> Iterator[TextIO]:
    """Lines end at LF, or at CR in a file that has no LF. A stray CR inside a line does not end it."""
    try:
        with source.open() as stream:
            sample = _decode(stream.read(SAMPLE_BYTES), encoding)
        newline = None if "\r" in sample and "\n" not in sample else "\n"
        with source.open() as stream:
            text = io.TextIOWrapper(stream, encoding=encoding, errors=_MARK_UNDECODABLE, newline=newline)
            if sample.startswith(_BOM):
                text.read(1)
            yield text
    except UnicodeError as error:
        raise CorpusError(f"{source}: it does not read as {encoding} ({error}). Pass another --encoding.") from None


def numbered_lines(text: TextIO, place: object, max_chars: int = MAX_RECORD_CHARS) -> Iterator[tuple[int, str]]:
    """Each line with its number, without its ending."""
    number = 0
    while line := text.readline(max_chars + 2):
        number += 1
        line = line.rstrip("\r\n")
        if len(line) > max_chars:
            raise record_size_error(place, number, max_chars)
        # Files that were joined end to end have a byte order mark where each one starts.
        yield number, line.removeprefix(_BOM)
