"""The layout of a text file that is not JSON. Where the content fits two, the user is asked."""

import io
import re
from functools import partial
from itertools import islice, zip_longest
from statistics import fmean

from pangu_dialogue.console import warn
from pangu_dialogue.data_pipeline.readers.containers.delimited import (
    DELIMITERS,
    csv_rows,
    escapes_with_backslash,
    unquoted_line_frames,
)
from pangu_dialogue.data_pipeline.readers.containers.headers import (
    HEADER_WITHIN_ROWS,
    NAME_THE_COLUMNS,
    by_number,
    is_header,
    is_unknown_header,
)
from pangu_dialogue.data_pipeline.readers.containers.lines import block_frames, line_frames
from pangu_dialogue.data_pipeline.readers.containers.text import numbered_lines
from pangu_dialogue.data_pipeline.readers.corpus_file import TextContainer
from pangu_dialogue.data_pipeline.readers.detection.candidates import SAMPLE_RECORDS, Reading, take_sample, try_layout
from pangu_dialogue.data_pipeline.readers.layouts import registry as formats
from pangu_dialogue.data_pipeline.readers.layouts.base import Layout, cells_of
from pangu_dialogue.data_pipeline.readers.layouts.common import Columns
from pangu_dialogue.data_pipeline.readers.layouts.roles import PERSON
from pangu_dialogue.data_pipeline.readers.layouts.speaker_labels import labelled_turns
from pangu_dialogue.data_pipeline.readers.sources import Source
from pangu_dialogue.errors import CorpusError

# Turns of chat average under half of this, and paragraphs of prose over it.
_PARAGRAPH_CHARS = 50
_CATEGORY_CHARS = 8
_OPENING_QUOTE = re.compile(r'(?<![^\t\n])"')
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]|""){0,5000}+)"(?![^\t\n])')
_LABEL = re.compile(r'"?(?:[A-Za-z_-]*\d[\w.:/ -]*|true|false)"?', re.ASCII | re.IGNORECASE)


def find_delimiter(source: Source, head: str, columns: Columns | None) -> str | None:
    """The delimiter under which one of the first rows is a header; with numbered columns, the one most rows have."""
    lines = list(islice(numbered_lines(io.StringIO(head), source), SAMPLE_RECORDS))
    for delimiter in DELIMITERS:
        rows = [cells for _, cells in islice(csv_rows(lines, delimiter), HEADER_WITHIN_ROWS) if isinstance(cells, list)]
        if by_number(columns):
            if sum(len(cells) > 1 for cells in rows) > len(rows) / 2:
                return delimiter
            continue
        header = next((index for index, cells in enumerate(rows) if is_header(cells, columns)), None)
        if header is not None:
            if full_rows := sum(all(cells) and len(cells) == len(rows[header]) for cells in rows[:header]):
                warn(
                    f"{source}: {full_rows} rows above the header {delimiter.join(rows[header])} are taken for its "
                    "title. If they are dialogues, remove that line or pass `data clean` --format tsv."
                )
            return delimiter
    return None


def read_as(source: Source, encoding: str, layout: Layout) -> Reading:
    container = TextContainer(encoding, block_frames if layout is formats.BLOCKS else line_frames)
    sample = take_sample(container.frames(source))
    if layout in (formats.TSV, formats.DOUBAN):
        backslashes = escapes_with_backslash(((line, text) for line, _, text in sample), "\t")
        text = "\n".join(text for _, _, text in sample)
        if _has_spreadsheet_quotes(text.replace('\\"', '""') if backslashes else text):
            container = TextContainer(encoding, partial(unquoted_line_frames, backslashes=backslashes))
            sample = take_sample(container.frames(source))
    return try_layout(container, layout, sample)


def _has_spreadsheet_quotes(text: str) -> bool:
    """A turn may well start with a quote of its own, so it takes the signs that only a program leaves."""
    quoted = _QUOTED_CELL.findall(text)
    if len(quoted) < len(_OPENING_QUOTE.findall(_QUOTED_CELL.sub("", text))) + 1:
        return False
    return len(quoted) > text.count("\t") or any(re.search('[\t\n"]', cell) for cell in quoted)


def detect_plain(source: Source, encoding: str) -> Reading:
    as_blocks, tsv = read_as(source, encoding, formats.BLOCKS), read_as(source, encoding, formats.TSV)
    blocks = [text.split("\n") for _, _, text in as_blocks.sample]
    # A label may be followed by a tab, but a line with more tabs than that is a whole dialogue.
    one_turn_a_line = all(text.strip().count("\t") <= 1 for _, _, text in tsv.sample)
    if one_turn_a_line and sum(bool(labelled_turns(block)) for block in blocks) > len(blocks) / 2:
        return as_blocks
    if tsv.fits_most:
        douban = read_as(source, encoding, formats.DOUBAN)
        if douban.understood > 0.8 * tsv.understood:
            return douban
        _refuse_unknown_header(source, tsv)
        _refuse_label_column(source, tsv)
        return tsv
    if ".csv" in source.name.lower():
        raise CorpusError(f"{source}: it has no question and answer columns. {NAME_THE_COLUMNS}")
    rgc = read_as(source, encoding, formats.RGC)
    return rgc if rgc.fits_most else _blocks_or_prose(source, encoding, as_blocks, [text for _, _, text in tsv.sample])


def _refuse_unknown_header(source: Source, tsv: Reading) -> None:
    (line, first), *below = [(line, cells) for line, _, text in tsv.sample if len(cells := cells_of(text)) > 1]
    if is_unknown_header(first, [cells for _, cells in below]):
        raise CorpusError(
            f"{source}:{line}: {', '.join(first)[:200]} looks like a header, and names no question and answer that we "
            "know. Name those two with `data clean --columns Q,A`, or pass --format tsv if this line is a dialogue."
        )


def _refuse_label_column(source: Source, tsv: Reading) -> None:
    # The first row is left out, since it may be a header.
    rows = [cells for _, _, text in tsv.sample[1:] if len(cells := cells_of(text)) > 1]
    # A label or a name may be missing from some rows.
    filled = ([cell for cell in cells if cell] for cells in zip_longest(*rows))
    columns = {f"column {at}": cells for at, cells in enumerate(filled, start=1) if len(cells) > len(rows) / 2}
    for name, column in (columns | {"last column": [row[-1] for row in rows]}).items() if rows else ():
        is_numeric = sum(bool(_LABEL.fullmatch(cell)) for cell in column) >= 0.9 * len(column)
        is_category = (
            len(columns) > 2 and len(set(column)) <= len(column) / 5 and max(map(len, column)) <= _CATEGORY_CHARS
        )
        # Only the commonest surnames are known.
        people = sum(bool(PERSON.fullmatch(cell)) for cell in column)
        is_staff = len(columns) > 2 and people >= max(2, len(column) / 3) and max(map(len, column)) <= _CATEGORY_CHARS
        if is_numeric or is_category or is_staff:
            raise CorpusError(
                f"{source}: its {name} holds values like {column[0][:20]}, which may be ids, names or labels and not "
                "turns. Pass `data clean` the two columns to use (--columns 2,3), or --format tsv if all are turns."
            )


def _blocks_or_prose(source: Source, encoding: str, as_blocks: Reading, lines: list[str]) -> Reading:
    blocks = [text.split("\n") for _, _, text in as_blocks.sample]
    if not lines:  # The first line is over the size limit, and reading it says so.
        return read_as(source, encoding, formats.TEXT)
    is_grouped = len(blocks) > 1 and sum(len(block) > 1 for block in blocks) >= 0.6 * len(blocks)
    is_long = fmean(len(line.replace(" ", "")) for line in lines) > _PARAGRAPH_CHARS
    has_headings = sum(line.startswith(("# ", "## ", "### ")) for line in lines) > 0.03 * len(lines)
    if is_grouped and not is_long and not has_headings:
        return as_blocks
    if has_headings or (is_long and not is_grouped):
        return read_as(source, encoding, formats.TEXT)
    raise CorpusError(
        f"{source}: its lines could be turns or prose. Pass `data clean` --format blocks if each line is a turn and "
        "blank lines part the dialogues, --format text if it is plain text for pretraining, "
        "or --columns 1,2 if each line holds a question and its answer."
    )
