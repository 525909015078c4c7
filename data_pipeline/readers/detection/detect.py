"""Detect a file's encoding, container, layout and spacing from its content, since extensions are often wrong."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from pangu_dialogue.console import warn_once
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.containers.base import Container
from pangu_dialogue.data_pipeline.readers.containers.delimited import CsvContainer
from pangu_dialogue.data_pipeline.readers.containers.headers import COLUMNS_ADVICE
from pangu_dialogue.data_pipeline.readers.containers.json_files import (
    JsonContainer,
    ListedSplitsContainer,
    array_frames,
    id_keyed_frames,
    keyed_frames,
    starts_as_json,
    value_frames,
)
from pangu_dialogue.data_pipeline.readers.containers.lines import Framer, PairedContainer, TextContainer, line_frames
from pangu_dialogue.data_pipeline.readers.containers.parquet import PARQUET_MAGIC, ParquetContainer
from pangu_dialogue.data_pipeline.readers.containers.text import SAMPLE_BYTES, detect_encoding, open_text
from pangu_dialogue.data_pipeline.readers.containers.xlsx import XlsxContainer
from pangu_dialogue.data_pipeline.readers.corpus_file import CorpusFile
from pangu_dialogue.data_pipeline.readers.detection.candidates import (
    SAMPLE_RECORDS,
    Candidate,
    best_of,
    parse_error,
    take_sample,
    try_layout,
)
from pangu_dialogue.data_pipeline.readers.detection.plain_text import detect_plain, read_as, table_delimiter
from pangu_dialogue.data_pipeline.readers.detection.provenance import is_published, is_social
from pangu_dialogue.data_pipeline.readers.frames import Frame, decode
from pangu_dialogue.data_pipeline.readers.layouts import registry
from pangu_dialogue.data_pipeline.readers.layouts.base import Layout
from pangu_dialogue.data_pipeline.readers.limits import MAX_RECORD_CHARS
from pangu_dialogue.data_pipeline.readers.options import ReadOptions
from pangu_dialogue.data_pipeline.readers.sources import GZIP_MAGIC, ZIP_MAGIC, SourceFile
from pangu_dialogue.data_pipeline.readers.spacing import Spacing, detect_spacing
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, TEST
from pangu_dialogue.errors import CorpusError

# An array with one record a line can also be read as JSON Lines. Arrays come first, so that they win that tie.
_JSON_FRAMERS: tuple[Framer, ...] = (array_frames, keyed_frames, line_frames, value_frames, id_keyed_frames)
_CLEAN_PART_NAME = re.compile(r"part-\d+\.jsonl")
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


def detect(source: SourceFile, input_name: str, options: ReadOptions) -> CorpusFile | None:
    """How to read the file, or None if it holds no records."""
    if part := _clean_corpus_part(source, input_name, options):
        return part
    chosen: Candidate | None
    if stc := _stc_pair(source, options):
        source, pair = stc
        chosen = try_layout(pair, registry.STC, take_sample(pair.frames(source)))
    elif table := _binary_table(source, options):
        chosen = _detect_rows(source, table, options)
    else:
        chosen = _detect_text(source, options)
    if chosen is None:
        return None
    layout, container = chosen.layout, chosen.container
    if layout.name == "naturalconv":
        id_lists = [found for name in ("train.txt", "dev.txt", "test.txt") if (found := source.sibling(name))]
        container = ListedSplitsContainer(container, id_lists) if id_lists else container
    domain = source.folder_name if layout.name == "kdconv" and source.folder_name in _KDCONV_DOMAINS else None
    spacing = _spacing(chosen)
    published = is_published(source, chosen, spacing)
    return CorpusFile(
        source,
        container,
        layout,
        corpus=layout.corpus if layout.corpus and published else input_name,
        spacing=options.spacing or spacing,
        domain=domain,
        is_published=published,
        is_social=is_social(source, chosen, spacing),
    )


def _clean_corpus_part(source: SourceFile, input_name: str, options: ReadOptions) -> CorpusFile | None:
    """A file that `data clean` wrote needs no detection: the folder's manifest says what it is."""
    if options.format or options.columns or options.encoding or not _CLEAN_PART_NAME.fullmatch(source.name):
        return None
    report = None if source.member else CLEAN_CORPUS.read_manifest(source.path.absolute().parent.parent)
    # A user may have added or replaced a part since. That one is detected like any other file.
    if not report or not _starts_with_clean_record(source):
        return None
    return CorpusFile(
        source,
        TextContainer("utf-8", line_frames),
        registry.TURNS,
        corpus=input_name,
        spacing=options.spacing or Spacing.NONE,
        is_published=source.split == TEST and report.get("published_test") is True,
    )


def _starts_with_clean_record(source: SourceFile) -> bool:
    with open_text(source, "utf-8") as text, suppress(BadRecord, SkippedRecord):
        return all(record.source for record in registry.TURNS.read(text.readline(MAX_RECORD_CHARS)))
    return False


def _encoding(source: SourceFile, options: ReadOptions) -> str:
    return options.encoding or detect_encoding(source)


def _stc_pair(source: SourceFile, options: ReadOptions) -> tuple[SourceFile, PairedContainer] | None:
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


def _binary_table(source: SourceFile, options: ReadOptions) -> Container | None:
    start = source.first_bytes(512)
    for magic, what in _UNSUPPORTED.items():
        if magic.match(start):
            raise CorpusError(f"{source}: this is {what}.")
    if start.startswith(ZIP_MAGIC):
        if source.member and not source.name.lower().endswith((".xlsx", ".xlsm")):
            raise CorpusError(f"{source}: this is an archive inside an archive. Unpack the outer one first.")
        return XlsxContainer(options.columns)
    return ParquetContainer(options.columns, options.encoding or "utf-8") if start.startswith(PARQUET_MAGIC) else None


def _detect_text(source: SourceFile, options: ReadOptions) -> Candidate | None:
    encoding = _encoding(source, options)
    with open_text(source, encoding) as text:
        head = text.read(2 * MAX_RECORD_CHARS + 2)
        if not head.strip() and not text.read(1):
            return None
    lines = [line for line in head[:SAMPLE_BYTES].split("\n")[:SAMPLE_RECORDS] if line.strip()]
    is_json = starts_as_json(head) or sum(map(starts_as_json, lines)) > len(lines) / 2
    if options.format in registry.TEXT_LAYOUTS and not (is_json and options.format == "text"):
        return read_as(source, encoding, registry.TEXT_LAYOUTS[options.format])
    if is_json:
        return _detect_json(source, encoding, head, options)
    if len(lines) > 1 and lines[0].startswith(("```", "//", "#", "/*")) and any(map(starts_as_json, lines[1:5])):
        raise CorpusError(f"{source}: a comment or a code fence stands before its JSON. Remove those lines.")
    if delimiter := table_delimiter(source, head, options.columns):
        return _detect_rows(source, CsvContainer(encoding, delimiter, options.columns), options)
    if options.columns or options.format in ("qa", "alpaca"):
        raise CorpusError(f"{source}: it has no such columns. {COLUMNS_ADVICE}")
    if options.format == "lccc":  # LCCC is also published as tab-separated text.
        return read_as(source, encoding, registry.TSV)
    if options.format:
        raise CorpusError(
            f"{source}: {options.format} is a JSON layout, and this is not JSON. {registry.FORMAT_ADVICE}"
        )
    return detect_plain(source, encoding)


def _detect_rows(source: SourceFile, table: Container, options: ReadOptions) -> Candidate | None:
    usable = ((line, split, raw) for line, split, raw in table.frames(source) if not isinstance(raw, SkippedRecord))
    sample = list(islice(usable, SAMPLE_RECORDS))
    if not sample and isinstance(table, XlsxContainer) and any(table.frames(source)):
        warn_once(f"{source}: all of its rows are hidden, so it was not read. Unhide them, or clear the filter.")
    layouts = registry.json_layouts(options.format, options.columns)
    if not layouts:
        raise CorpusError(
            f"{source}: this is a table, and {options.format} is a layout of text files. Leave --format out."
        )
    best = best_of(try_layout(table, layout, sample) for layout in layouts)
    if sample and not best.num_parsed:
        raise _unknown_layout(source, sample[0], layouts)
    return best if sample else None


def _detect_json(source: SourceFile, encoding: str, head: str, options: ReadOptions) -> Candidate | None:
    layouts = registry.json_layouts(options.format, options.columns)
    samples = {framer: take_sample(framer(io.StringIO(head), source)) for framer in _JSON_FRAMERS}
    best = best_of(
        try_layout(JsonContainer(encoding, framer), layout, sample)
        for framer, sample in samples.items()
        for layout in layouts
    )
    if best.num_parsed:
        return best
    # Nothing fits. Read the file in the most likely way, to report what goes wrong.
    framer: Framer
    if re.match(r'\s*\{\s*"(train|valid|dev|test|data)"\s*:\s*\[', head):
        framer = keyed_frames
    else:
        framer = array_frames if head.lstrip().startswith("[") else value_frames
    if first := next(TextContainer(encoding, framer).frames(source), None):
        raise _unknown_layout(source, first, layouts)
    return None


def _unknown_layout(source: SourceFile, frame: Frame, layouts: Sequence[Layout]) -> CorpusError:
    line, _, raw = frame
    errors = [parse_error(layout, raw) or "" for layout in layouts]
    if ambiguous := next((cause for cause in errors if "--columns" in cause), None):
        return CorpusError(f"{source}:{line}: {ambiguous}.")
    try:
        record = decode(raw)
    except BadRecord as error:
        return CorpusError(f"{source}:{line}: {error}. Mend the file.")
    if len(layouts) == 1:
        return CorpusError(f"{source}:{line}: {errors[0]}. Check --format and --columns, or leave them out.")
    if isinstance(record, dict):
        return CorpusError(
            f"{source}:{line}: no known layout fits a record with the keys {', '.join(record)[:200]}. "
            f"Name its question and answer with `data clean --columns Q,A`. Or: {registry.FORMAT_ADVICE}"
        )
    return CorpusError(f"{source}:{line}: no known layout has records like {record!r:.80}. {registry.FORMAT_ADVICE}")


def _spacing(chosen: Candidate) -> Spacing:
    def texts() -> Iterator[str]:
        for _, _, raw in chosen.sample:
            with suppress(BadRecord, SkippedRecord):
                # A record that names its source is from a clean corpus, whose spacing was already undone.
                yield from (part for record in chosen.layout.read(raw) if not record.source for part in record.texts)

    return detect_spacing(texts())
