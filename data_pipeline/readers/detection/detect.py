"""Work out a file's container, encoding, layout and spacing from its content. Extensions mislead."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from pangu_dialogue.console import warn_once
from pangu_dialogue.data_pipeline.readers.containers.delimited import CsvContainer
from pangu_dialogue.data_pipeline.readers.containers.headers import NAME_THE_COLUMNS
from pangu_dialogue.data_pipeline.readers.containers.lines import (
    Frame,
    array_frames,
    id_keyed_frames,
    keyed_frames,
    line_frames,
    value_frames,
)
from pangu_dialogue.data_pipeline.readers.containers.text import SAMPLE_BYTES, detect_encoding, open_text
from pangu_dialogue.data_pipeline.readers.containers.xlsx import ParquetContainer, XlsxContainer
from pangu_dialogue.data_pipeline.readers.corpus_file import (
    Container,
    CorpusFile,
    ListedSplitsContainer,
    PairedContainer,
    TextContainer,
)
from pangu_dialogue.data_pipeline.readers.detection.candidates import (
    SAMPLE_RECORDS,
    Reading,
    fault_of,
    take_sample,
    try_layout,
)
from pangu_dialogue.data_pipeline.readers.detection.plain_text import detect_plain, find_delimiter, read_as
from pangu_dialogue.data_pipeline.readers.detection.provenance import is_published, is_social
from pangu_dialogue.data_pipeline.readers.layouts import registry as formats
from pangu_dialogue.data_pipeline.readers.layouts.base import BadRecord, Layout, Unwanted, decode_json, is_unwanted
from pangu_dialogue.data_pipeline.readers.limits import MAX_RECORD_CHARS
from pangu_dialogue.data_pipeline.readers.options import ReadOptions
from pangu_dialogue.data_pipeline.readers.sources import GZIP_MAGIC, ZIP_MAGIC, Source
from pangu_dialogue.data_pipeline.readers.spacing import Spacing, detect_spacing
from pangu_dialogue.errors import CorpusError

_STARTS_AS_JSON = re.compile(r"""\s*(\{\s*["}']|\[\s*([\[{"'\]]|$))""")
_STC_NAME = re.compile(r"(.*[_.-]|)(post|response)((?:\.\w+)*)")
_KDCONV_DOMAINS = ("film", "music", "travel")
_UNSUPPORTED = {
    re.compile(rb"\xd0\xcf\x11\xe0"): "an old Office file, or one with a password. Save it as plain .xlsx or .csv",
    re.compile(rb"Rar!\x1a|7z\xbc\xaf|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|(?s:.){257}ustar|" + GZIP_MAGIC): (
        "an archive other than a plain .zip or .gz. Unpack it first"
    ),
    re.compile(rb"version https://git-lfs"): "a Git LFS pointer, not the data. Run `git lfs pull`",
    re.compile(
        rb"(?i)\s*<(!doctype|html|\?xml)"
    ): "a web page or XML, perhaps from a failed download. Get the data itself",
}


def detect(source: Source, input_name: str, options: ReadOptions) -> CorpusFile | None:
    """None for a file that holds no records."""
    reading: Reading | None
    if stc := _stc_pair(source, options):
        source, pair = stc
        reading = try_layout(pair, formats.STC, take_sample(pair.frames(source)))
    elif table := _binary_table(source, options):
        reading = _detect_rows(source, table, options)
    else:
        reading = _detect_text(source, options)
    if reading is None:
        return None
    layout, container = reading.layout, reading.container
    if layout.name == "naturalconv":
        id_lists = [found for name in ("train.txt", "dev.txt", "test.txt") if (found := source.sibling(name))]
        container = ListedSplitsContainer(container, id_lists) if id_lists else container
    domain = source.folder_name if layout.name == "kdconv" and source.folder_name in _KDCONV_DOMAINS else None
    spacing = _spacing(reading)
    published = is_published(source, reading, spacing)
    return CorpusFile(
        source,
        container,
        layout,
        corpus=layout.corpus if layout.corpus and published else input_name,
        spacing=options.spacing or spacing,
        domain=domain,
        is_published=published,
        is_social=is_social(source, reading, spacing),
    )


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


def _binary_table(source: Source, options: ReadOptions) -> Container | None:
    start = source.first_bytes(512)
    for magic, what in _UNSUPPORTED.items():
        if magic.match(start):
            raise CorpusError(f"{source}: this is {what}.")
    if start.startswith(ZIP_MAGIC):
        if source.member and not source.name.lower().endswith((".xlsx", ".xlsm")):
            raise CorpusError(f"{source}: this is an archive inside an archive. Unpack the outer one first.")
        return XlsxContainer(options.columns)
    return ParquetContainer(options.columns, options.encoding or "utf-8") if start.startswith(b"PAR1") else None


def _detect_text(source: Source, options: ReadOptions) -> Reading | None:
    encoding = _encoding(source, options)
    with open_text(source, encoding) as text:
        head = text.read(2 * MAX_RECORD_CHARS + 2)
        if not head.strip() and not text.read(1):
            return None
    lines = [line for line in head[:SAMPLE_BYTES].split("\n")[:SAMPLE_RECORDS] if line.strip()]
    is_json = _STARTS_AS_JSON.match(head) or sum(bool(_STARTS_AS_JSON.match(line)) for line in lines) > len(lines) / 2
    if options.format in formats.TEXT_LAYOUTS and not (is_json and options.format == "text"):
        return read_as(source, encoding, formats.TEXT_LAYOUTS[options.format])
    if is_json:
        return _detect_json(source, encoding, head, options)
    if len(lines) > 1 and lines[0].startswith(("```", "//", "#", "/*")) and any(map(_STARTS_AS_JSON.match, lines[1:5])):
        raise CorpusError(f"{source}: a comment or a code fence stands before its JSON. Remove those lines.")
    if delimiter := find_delimiter(source, head, options.columns):
        return _detect_rows(source, CsvContainer(encoding, delimiter, options.columns), options)
    if options.columns or options.format in ("qa", "alpaca"):
        raise CorpusError(f"{source}: it has no such columns. {NAME_THE_COLUMNS}")
    if options.format == "lccc":  # LCCC is also published as tab-separated text.
        return read_as(source, encoding, formats.TSV)
    if options.format:
        raise CorpusError(f"{source}: {options.format} is a JSON layout, and this is not JSON. {formats.NAME_A_FORMAT}")
    return detect_plain(source, encoding)


def _detect_rows(source: Source, table: Container, options: ReadOptions) -> Reading | None:
    sample = list(islice((frame for frame in table.frames(source) if not is_unwanted(frame[2])), SAMPLE_RECORDS))
    if not sample and isinstance(table, XlsxContainer) and any(table.frames(source)):
        warn_once(f"{source}: all of its rows are hidden, so it was not read. Unhide them, or clear the filter.")
    layouts = formats.json_layouts(options.format, options.columns)
    if not layouts:
        raise CorpusError(
            f"{source}: this is a table, and {options.format} is a layout of text files. Leave --format out."
        )
    best = max((try_layout(table, layout, sample) for layout in layouts), key=lambda reading: reading.understood)
    if sample and not best.understood:
        raise _unknown_layout(source, sample[0], layouts)
    return best if sample else None


def _detect_json(source: Source, encoding: str, head: str, options: ReadOptions) -> Reading | None:
    layouts = formats.json_layouts(options.format, options.columns)
    readings = []
    # An array with one record a line reads as lines too, so arrays come first and win the tie.
    for framer in (array_frames, keyed_frames, line_frames, value_frames, id_keyed_frames):
        sample = take_sample(framer(io.StringIO(head), source))
        readings += [try_layout(TextContainer(encoding, framer), layout, sample) for layout in layouts]
    best = max(readings, key=lambda reading: reading.understood)
    if best.understood:
        return best
    # Nothing fits. Read the file in the plainest way, and tell what goes wrong.
    if re.match(r'\s*\{\s*"(train|valid|dev|test|data)"\s*:\s*\[', head):
        plainest = keyed_frames
    else:
        plainest = array_frames if head.lstrip().startswith("[") else value_frames
    if first := next(TextContainer(encoding, plainest).frames(source), None):
        raise _unknown_layout(source, first, layouts)
    return None


def _unknown_layout(source: Source, frame: Frame, layouts: Sequence[Layout]) -> CorpusError:
    line, _, text = frame
    faults = [fault_of(layout, text) or "" for layout in layouts]
    if rivals := next((fault for fault in faults if "--columns" in fault), None):
        return CorpusError(f"{source}:{line}: {rivals}.")
    try:
        record = decode_json(text)
    except BadRecord as error:
        return CorpusError(f"{source}:{line}: {error}. Mend the file.")
    if len(layouts) == 1:
        return CorpusError(f"{source}:{line}: {faults[0]}. Check --format and --columns, or leave them out.")
    if isinstance(record, dict):
        return CorpusError(
            f"{source}:{line}: no known layout fits a record with the keys {', '.join(record)[:200]}. "
            f"Name its question and answer with `data clean --columns Q,A`. Or: {formats.NAME_A_FORMAT}"
        )
    return CorpusError(f"{source}:{line}: no known layout has records like {record!r:.80}. {formats.NAME_A_FORMAT}")


def _spacing(reading: Reading) -> Spacing:
    def texts() -> Iterator[str]:
        for _, _, text in reading.sample:
            with suppress(BadRecord, Unwanted):
                # A record that names its source is from a clean corpus, whose spaces are the writer's own.
                yield from (part for record in reading.layout.read(text) if not record.source for part in record.texts)

    return detect_spacing(texts())
