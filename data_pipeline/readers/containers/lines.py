"""Cut a text file into frames: the raw text of each record, with its line."""

import json
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import TextIO

from pangu_dialogue.data_pipeline.readers.containers.json_files import JsonScanner
from pangu_dialogue.data_pipeline.readers.containers.text import numbered_lines, record_too_large
from pangu_dialogue.data_pipeline.readers.limits import MAX_RECORD_CHARS
from pangu_dialogue.data_pipeline.readers.split_names import SPLIT_NAMES, mentions_split, split_in_name
from pangu_dialogue.errors import CorpusError

# A plain tuple, because millions are made and sent to workers: (line, split named inside the file, text).
Frame = tuple[int, str | None, str]
Framer = Callable[[TextIO, object], Iterator[Frame]]

_WRAPPER_KEYS = ("data", "dialogs", "dialogues", "examples", "records", "instances")


def line_frames(text: TextIO, place: object) -> Iterator[Frame]:
    for number, line in numbered_lines(text, place):
        if line and not line.isspace():
            yield number, None, line


def block_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """Groups of lines between blank lines."""
    block: list[str] = []
    first_line = size = 0
    for number, line in numbered_lines(text, place):
        if line.strip():
            first_line, size = (first_line, size + len(line)) if block else (number, len(line))
            if size > MAX_RECORD_CHARS:
                raise record_too_large(place, first_line)
            block.append(line)
        elif block:
            yield first_line, None, "\n".join(block)
            block = []
    if block:
        yield first_line, None, "\n".join(block)


def paired_frames(posts: TextIO, replies: TextIO, post_place: object, reply_place: object) -> Iterator[Frame]:
    """Line N of one file answered by line N of the other."""
    missing = (0, "")
    for (post_line, post), (reply_line, reply) in zip_longest(
        numbered_lines(posts, post_place), numbered_lines(replies, reply_place), fillvalue=missing
    ):
        if not (post.strip() or reply.strip()):
            continue
        if not (post_line and reply_line):
            shorter, longer = (reply_place, post_place) if post_line else (post_place, reply_place)
            raise CorpusError(
                f"{shorter}: it has no line {post_line or reply_line}, but {longer} does. One of them is cut short "
                "or out of step, so posts would get the wrong replies. Download both again."
            )
        yield post_line, None, f"{post}\n{reply}"


def array_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """The items of one array, or of several in a row."""
    scanner = JsonScanner(text, place)
    while scanner.peek():
        yield from ((line, None, item) for line, item in scanner.items())


def _key(scanner: JsonScanner) -> str:
    """Python writes 测试集 as escapes unless it is told not to."""
    text = scanner.value().text
    try:
        return str(json.loads(text, strict=False))
    except ValueError:
        return text.strip('"')


def keyed_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """The items of `{"train": [...], "test": [...]}` or of `{"version": 1, "data": [...]}`."""
    scanner = JsonScanner(text, place)
    scanner.take("{")
    keys: list[str] = []
    for _ in scanner.until("}"):
        key = _key(scanner)
        scanner.take(":")
        if scanner.peek() == "[":
            if not mentions_split(key) and key.lower() not in _WRAPPER_KEYS:
                raise scanner.broken(f"{key[:40]} is not train, valid, test or data")
            # The later keys are not known yet, and lists under keys are usually splits.
            split = split_in_name(key, f"{place}, key {key}", beside=[*SPLIT_NAMES, *keys])
            keys.append(key)
            yield from ((line, split, item) for line, item in scanner.items())
        elif key in SPLIT_NAMES:
            raise scanner.broken(f"{key} should hold a list of dialogues")
        else:
            scanner.value()
    if scanner.peek():
        raise scanner.broken("more text follows the closing brace")


def id_keyed_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """The values of `{"17": {...}, "18": {...}}`. Each gets its key as `id`, unless it has one of its own."""
    scanner = JsonScanner(text, place)
    scanner.take("{")
    for _ in scanner.until("}"):
        key = scanner.value().text
        scanner.take(":")
        if scanner.peek() != "{":
            raise scanner.broken(f"{key[:40]} should hold a dialogue, as the keys before it do")
        line, record = scanner.value()
        yield line, None, f'{{"id": {key},{record[1:]}'
    if scanner.peek():
        raise scanner.broken("more text follows the closing brace")


def value_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """Records one after another, each spread over any number of lines."""
    for line, value in JsonScanner(text, place).values():
        yield line, None, value
