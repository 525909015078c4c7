"""Small tables that are no corpus, such as prompts and knowledge."""

from collections.abc import Iterable, Iterator

from pangu_dialogue.console import warn_once
from pangu_dialogue.data_pipeline.readers.containers.delimited import DELIMITERS, Row, file_rows
from pangu_dialogue.data_pipeline.readers.containers.headers import HEADER_WITHIN_ROWS
from pangu_dialogue.data_pipeline.readers.containers.text import detect_encoding
from pangu_dialogue.data_pipeline.readers.containers.xlsx import open_workbook
from pangu_dialogue.data_pipeline.readers.sources import ZIP_MAGIC, Source

__all__ = ["HEADER_WITHIN_ROWS", "Row", "is_workbook", "readings_as_table"]


def is_workbook(source: Source) -> bool:
    with source.open() as stream:
        return stream.read(len(ZIP_MAGIC)) == ZIP_MAGIC


def readings_as_table(source: Source) -> Iterator[tuple[str | None, Iterable[Row]]]:
    """Each visible sheet of a workbook with its title, or a text under each delimiter."""
    if not is_workbook(source):
        yield from ((None, file_rows(source, detect_encoding(source), delimiter)) for delimiter in DELIMITERS)
        return
    tables, hidden = [], 0
    with open_workbook(source) as (sheets, allowance):
        for sheet in sheets:
            rows: list[Row] = []
            for row in sheet.rows():
                if sheet.is_hidden or row.is_hidden:
                    hidden += 1
                    continue
                # A merged cell counts for each of its rows, but only for its first column.
                is_own = [not cell.merged_from or cell.merged_from[1] == at for at, cell in enumerate(row.cells)]
                texts = [cell.shown if own else "" for cell, own in zip(row.cells, is_own, strict=True)]
                allowance.spend("".join(texts), row.number)
                fault = next(filter(None, (sheet.fault_at(row, at) for at in range(len(texts)))), None)
                if fault or any(texts):
                    rows.append((row.number, fault or texts))
            if rows:
                tables.append((sheet.title, rows))
    if hidden:
        warn_once(f"{source}: hidden rows, and those of hidden sheets, were left out: {hidden:,}.")
    yield from tables
