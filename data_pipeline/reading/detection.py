"""Work out a file's encoding, layout and spacing from its content. Extensions mislead."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from pangu_dialogue.data_pipeline.reading import formats
from pangu_dialogue.data_pipeline.reading.corpus_file import Container, CorpusFile, PairedContainer, TextContainer
from pangu_dialogue.data_pipeline.reading.encoding import SAMPLE_BYTES, detect_encoding, open_text
from pangu_dialogue.data_pipeline.reading.frames import (
    Frame,
    array_frames,
    keyed_frames,
    line_frames,
    value_frames,
)
from pangu_dialogue.data_pipeline.reading.layouts import BadRecord, Layout, Unwanted, decode_json
from pangu_dialogue.data_pipeline.reading.limits import MAX_RECORD_CHARS
from pangu_dialogue.data_pipeline.reading.options import ReadOptions
from pangu_dialogue.data_pipeline.reading.sources import Source
from pangu_dialogue.data_pipeline.reading.spacing import Spacing, detect_spacing
from pangu_dialogue.errors import CorpusError

_SAMPLE_RECORDS = 200
_STARTS_AS_JSON = re.compile(r'\s*(\{\s*["}\']|\[\s*([\[{"\]]|$))')
_STC_NAME = re.compile(r"(.*[_.-]|)(post|response)((?:\.\w+)*)")
_KDCONV_DOMAINS = ("film", "music", "travel")
_NAME_A_FORMAT = f"Name the layout with `data clean --format`: one of {', '.join(formats.FORMAT_NAMES)}."


class _Reading(NamedTuple):
    """One way to read a file, and how many of its first records that way makes sense of."""

    container: Container
    layout: Layout
    sample: list[Frame]
    understood: int


def detect(source: Source, input_name: str, options: ReadOptions) -> CorpusFile | None:
    """None for a file that holds no records."""
    if stc := _stc_pair(source, options):
        source, container = stc
        reading: _Reading | None = _try(container, formats.STC, _sample(container.frames(source)))
    else:
        reading = _detect_text(source, options)
    if reading is None:
        return None
    layout = reading.layout
    in_kdconv_domain = layout.name == "kdconv" and source.folder_name in _KDCONV_DOMAINS
    domain = source.folder_name if in_kdconv_domain else None
    file = CorpusFile(source, reading.container, layout, layout.corpus or input_name, domain=domain)
    return replace(file, spacing=options.spacing or _spacing(reading))


def _encoding(source: Source, options: ReadOptions) -> str:
    return options.encoding or detect_encoding(source)


def _stc_pair(source: Source, options: ReadOptions) -> tuple[Source, PairedContainer] | None:
    """The file of posts and its container, if `source` is either half of a pair."""
    match = _STC_NAME.fullmatch(source.name) if options.format in (None, "stc") else None
    if match:
        posts, replies = (source.sibling(f"{match[1]}{half}{match[3]}") for half in ("post", "response"))
        if posts and replies:
            container = PairedContainer(_encoding(posts, options), replies, _encoding(replies, options))
            return replace(posts, split=source.split), container
    if options.format == "stc" or (match and "stc" in match[1].lower()):
        raise CorpusError(
            f"{source}: STC is a pair of files whose names end in _post and _response. Put both in one folder."
        )
    return None


def _detect_text(source: Source, options: ReadOptions) -> _Reading | None:
    encoding = _encoding(source, options)
    with open_text(source, encoding) as text:
        head = text.read(2 * MAX_RECORD_CHARS + 2)
    lines = [line for line in head[:SAMPLE_BYTES].split("\n")[:_SAMPLE_RECORDS] if line.strip()]
    if not head.strip():
        return None
    if options.format:
        is_json = any(layout.name == options.format for layout in formats.JSON_LAYOUTS)
    else:
        json_lines = sum(bool(_STARTS_AS_JSON.match(line)) for line in lines)
        is_json = bool(_STARTS_AS_JSON.match(head)) or json_lines > len(lines) / 2
    if is_json:
        return _detect_json(source, encoding, head, options)
    return _detect_lines(source, encoding, head, options)


def _detect_json(source: Source, encoding: str, head: str, options: ReadOptions) -> _Reading | None:
    layouts = [layout for layout in formats.JSON_LAYOUTS if options.format in (None, layout.name)]
    readings = []
    for framer in (line_frames, array_frames, keyed_frames, value_frames):
        sample = _sample(framer(io.StringIO(head), source))
        readings += [_try(TextContainer(encoding, framer), layout, sample) for layout in layouts]
    best = max(readings, key=_rank)
    if best.understood:
        return best
    # Nothing fits. Read the file in the plainest way, and tell what goes wrong.
    framer = array_frames if head.lstrip().startswith("[") else value_frames
    first = next(TextContainer(encoding, framer).frames(source), None)
    if first is None:
        return None
    line, _, text = first
    cause = _fault(layouts[0], text) if options.format else _describe_unknown(text)
    raise CorpusError(f"{source}:{line}: {cause}. {_NAME_A_FORMAT}")


def _rank(reading: _Reading) -> tuple[int, int]:
    # An array with one record a line also reads as lines, but then its brackets would count as bad records.
    return reading.understood, -len(reading.sample)


def _describe_unknown(text: str) -> str:
    try:
        decode_json(text)
    except BadRecord as error:
        return str(error)
    return f"no known layout has records like {' '.join(text[:200].split())[:80]}"


def _fault(layout: Layout, text: str) -> str | None:
    try:
        layout.read(text)
    except BadRecord as error:
        return str(error)
    except Unwanted:
        pass
    return None


def _detect_lines(source: Source, encoding: str, head: str, options: ReadOptions) -> _Reading:
    container = TextContainer(encoding, line_frames)
    sample = list(islice(container.frames(source), _SAMPLE_RECORDS))
    douban, tsv = _try(container, formats.DOUBAN, sample), _try(container, formats.TSV, sample)
    if options.format:
        return douban if options.format == "douban" else tsv
    if tsv.understood <= len(sample) / 2:
        raise CorpusError(f"{source}:{sample[0][0]}: this is neither JSON nor turns split by tabs. {_NAME_A_FORMAT}")
    return douban if douban.understood > tsv.understood / 2 else tsv


def _sample(frames: Iterable[Frame]) -> list[Frame]:
    """The first frames, up to the first fault. A fault is reported when the file is read in full."""
    sample: list[Frame] = []
    with suppress(CorpusError):
        sample.extend(islice(frames, _SAMPLE_RECORDS))
    return sample


def _try(container: Container, layout: Layout, sample: list[Frame]) -> _Reading:
    return _Reading(container, layout, sample, sum(_fault(layout, text) is None for _, _, text in sample))


def _spacing(reading: _Reading) -> Spacing:
    def texts(sample: Sequence[Frame]) -> Iterator[str]:
        for _, _, text in sample:
            with suppress(BadRecord, Unwanted):
                # A record that names its source is from a clean corpus, whose spaces are the writer's own.
                yield from (part for record in reading.layout.read(text) if not record.source for part in record.texts)

    return detect_spacing(texts(reading.sample))
