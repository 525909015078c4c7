"""Text files whose records are lines, or blocks of lines."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TextIO

from pangu_dialogue.data_pipeline.readers.containers.base import Container
from pangu_dialogue.data_pipeline.readers.containers.text import numbered_lines, open_text
from pangu_dialogue.data_pipeline.readers.frames import Frame
from pangu_dialogue.data_pipeline.readers.limits import MAX_RECORD_CHARS, record_size_error
from pangu_dialogue.data_pipeline.readers.sources import SourceFile
from pangu_dialogue.errors import CorpusError

# Cuts an open text file into frames. Its second argument names the file in error messages.
Framer = Callable[[TextIO, object], Iterator[Frame]]


@dataclass(frozen=True)
class TextContainer(Container):
    encoding: str
    framer: Framer

    def frames(self, source: SourceFile) -> Iterator[Frame]:
        with open_text(source, self.encoding) as text:
            yield from self.framer(text, source)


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
                raise record_size_error(place, first_line)
            block.append(line)
        elif block:
            yield first_line, None, "\n".join(block)
            block = []
    if block:
        yield first_line, None, "\n".join(block)


@dataclass(frozen=True)
class PairedContainer(Container):
    """Two files, as in STC: line N of `replies` answers line N of the file that is read."""

    encoding: str
    replies: SourceFile
    reply_encoding: str

    @property
    def companions(self) -> Sequence[SourceFile]:
        return [self.replies]

    def frames(self, source: SourceFile) -> Iterator[Frame]:
        with open_text(source, self.encoding) as posts, open_text(self.replies, self.reply_encoding) as replies:
            pairs = zip_longest(numbered_lines(posts, source), numbered_lines(replies, self.replies), fillvalue=(0, ""))
            for (post_line, post), (reply_line, reply) in pairs:
                if not (post.strip() or reply.strip()):
                    continue
                if not (post_line and reply_line):
                    shorter, longer = (self.replies, source) if post_line else (source, self.replies)
                    raise CorpusError(
                        f"{shorter}: it has no line {post_line or reply_line}, but {longer} does. One of them is cut "
                        "short or out of step, so posts would get the wrong replies. Download both again."
                    )
                yield post_line, None, f"{post}\n{reply}"
