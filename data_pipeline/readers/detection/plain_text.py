"""Detect the layout of a text file that is not JSON. If the content fits two, the error names the flag to pass."""

import io
import re
from functools import partial
from itertools import islice, zip_longest
from statistics import fmean

from pangu_dialogue.console import warn
from pangu_dialogue.data_pipeline.readers.columns import Columns, by_number
from pangu_dialogue.data_pipeline.readers.containers.delimited import (
    escapes_with_backslash,
    find_delimiter,
    first_rows,
    unquoted_line_frames,
)
from pangu_dialogue.data_pipeline.readers.containers.headers import COLUMNS_ADVICE, is_header, is_unknown_header
from pangu_dialogue.data_pipeline.readers.containers.lines import Framer, TextContainer, block_frames, line_frames
from pangu_dialogue.data_pipeline.readers.containers.text import numbered_lines
from pangu_dialogue.data_pipeline.readers.detection.candidates import SAMPLE_RECORDS, Candidate, take_sample, try_layout
from pangu_dialogue.data_pipeline.readers.layouts import registry
from pangu_dialogue.data_pipeline.readers.layouts.base import Layout, cells_of
from pangu_dialogue.data_pipeline.readers.layouts.roles import PERSON_NAME
from pangu_dialogue.data_pipeline.readers.layouts.speaker_labels import labelled_turns
from pangu_dialogue.data_pipeline.readers.sources import SourceFile
from pangu_dialogue.errors import CorpusError

# Lines that are longer than this on average are prose. Turns of chat average under half of it.
_PARAGRAPH_CHARS = 50
_CATEGORY_CHARS = 8
_OPENING_QUOTE = re.compile(r'(?<![^\t\n])"')
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]|""){0,5000}+)"(?![^\t\n])')
_LABEL = re.compile(r'"?(?:[A-Za-z_-]*\d[\w.:/ -]*|true|false)"?', re.ASCII | re.IGNORECASE)


def table_delimiter(source: SourceFile, head: str, columns: Columns | None) -> str | None:
    """The delimiter, if the file is a table: it has a header, or `columns` are numbers and most rows have several."""
    lines = list(islice(numbered_lines(io.StringIO(head), source), SAMPLE_RECORDS))
    if by_number(columns):
        return find_delimiter(lines, lambda rows: sum(len(cells) > 1 for cells in rows) > len(rows) / 2)
    if delimiter := find_delimiter(lines, lambda rows: any(is_header(cells, columns) for cells in rows)):
        rows = first_rows(lines, delimiter)
        header = next(cells for cells in rows if is_header(cells, columns))
        if full_rows := sum(all(cells) and len(cells) == len(header) for cells in rows[: rows.index(header)]):
            warn(
                f"{source}: {full_rows} rows above the header {delimiter.join(header)} are taken for its "
                "title. If they are dialogues, remove that line or pass `data clean` --format tsv."
            )
    return delimiter


def read_as(source: SourceFile, encoding: str, layout: Layout) -> Candidate:
    def try_framer(framer: Framer) -> Candidate:
        container = TextContainer(encoding, framer)
        return try_layout(container, layout, take_sample(container.frames(source)))

    candidate = try_framer(block_frames if layout is registry.BLOCKS else line_frames)
    if layout in (registry.TSV, registry.DOUBAN):
        backslashes = escapes_with_backslash(candidate.texts, "\t")
        text = "\n".join(text for _, text in candidate.texts)
        if _has_spreadsheet_quotes(text.replace('\\"', '""') if backslashes else text):
            return try_framer(partial(unquoted_line_frames, backslashes=backslashes))
    return candidate


def _has_spreadsheet_quotes(text: str) -> bool:
    """Whether a program put the quotes around cells. A person may also start a turn with a quote."""
    quoted = _QUOTED_CELL.findall(text)
    if len(quoted) < len(_OPENING_QUOTE.findall(_QUOTED_CELL.sub("", text))) + 1:
        return False
    return len(quoted) > text.count("\t") or any(re.search('[\t\n"]', cell) for cell in quoted)


def detect_plain(source: SourceFile, encoding: str) -> Candidate:
    as_blocks, tsv = read_as(source, encoding, registry.BLOCKS), read_as(source, encoding, registry.TSV)
    blocks = [text.split("\n") for _, text in as_blocks.texts]
    # A label may be followed by a tab, but a line with more tabs than that is a whole dialogue.
    one_turn_a_line = all(text.strip().count("\t") <= 1 for _, text in tsv.texts)
    if one_turn_a_line and sum(bool(labelled_turns(block)) for block in blocks) > len(blocks) / 2:
        return as_blocks
    if tsv.fits_most:
        douban = read_as(source, encoding, registry.DOUBAN)
        if douban.num_parsed > 0.8 * tsv.num_parsed:
            return douban
        _refuse_unknown_header(source, tsv)
        _refuse_label_column(source, tsv)
        return tsv
    if ".csv" in source.name.lower():
        raise CorpusError(f"{source}: it has no question and answer columns. {COLUMNS_ADVICE}")
    rgc = read_as(source, encoding, registry.RGC)
    return rgc if rgc.fits_most else _blocks_or_prose(source, encoding, as_blocks, [text for _, text in tsv.texts])


def _refuse_unknown_header(source: SourceFile, tsv: Candidate) -> None:
    (line, first), *below = [(line, cells) for line, text in tsv.texts if len(cells := cells_of(text)) > 1]
    if is_unknown_header(first, [cells for _, cells in below]):
        raise CorpusError(
            f"{source}:{line}: {', '.join(first)[:200]} looks like a header, and names no question and answer that we "
            "know. Name those two with `data clean --columns Q,A`, or pass --format tsv if this line is a dialogue."
        )


def _refuse_label_column(source: SourceFile, tsv: Candidate) -> None:
    # The first row is left out, since it may be a header.
    rows = [cells for line, text in tsv.texts if line != tsv.sample[0][0] and len(cells := cells_of(text)) > 1]
    # A label or a name may be missing from some rows.
    filled = ([cell for cell in cells if cell] for cells in zip_longest(*rows))
    columns = {f"column {number}": cells for number, cells in enumerate(filled, start=1) if len(cells) > len(rows) / 2}
    for name, column in (columns | {"last column": [row[-1] for row in rows]}).items() if rows else ():
        is_numeric = sum(bool(_LABEL.fullmatch(cell)) for cell in column) >= 0.9 * len(column)
        is_category = (
            len(columns) > 2 and len(set(column)) <= len(column) / 5 and max(map(len, column)) <= _CATEGORY_CHARS
        )
        # A third is enough, since PERSON_NAME knows only the most common surnames.
        people = sum(bool(PERSON_NAME.fullmatch(cell)) for cell in column)
        is_staff = len(columns) > 2 and people >= max(2, len(column) / 3) and max(map(len, column)) <= _CATEGORY_CHARS
        if is_numeric or is_category or is_staff:
            raise CorpusError(
                f"{source}: its {name} holds values like {column[0][:20]}, which may be ids, names or labels and not "
                "turns. Pass `data clean` the two columns to use (--columns 2,3), or --format tsv if all are turns."
            )


def _blocks_or_prose(source: SourceFile, encoding: str, as_blocks: Candidate, lines: list[str]) -> Candidate:
    blocks = [text.split("\n") for _, text in as_blocks.texts]
    if not lines:  # The first line is over the size limit, which reading will report.
        return read_as(source, encoding, registry.TEXT)
    is_grouped = len(blocks) > 1 and sum(len(block) > 1 for block in blocks) >= 0.6 * len(blocks)
    is_long = fmean(len(line.replace(" ", "")) for line in lines) > _PARAGRAPH_CHARS
    has_headings = sum(line.startswith(("# ", "## ", "### ")) for line in lines) > 0.03 * len(lines)
    if is_grouped and not is_long and not has_headings:
        return as_blocks
    if has_headings or (is_long and not is_grouped):
        return read_as(source, encoding, registry.TEXT)
    raise CorpusError(
        f"{source}: its lines could be turns or prose. Pass `data clean` --format blocks if each line is a turn and "
        "blank lines part the dialogues, --format text if it is plain text for pretraining, "
        "or --columns 1,2 if each line holds a question and its answer."
    )
