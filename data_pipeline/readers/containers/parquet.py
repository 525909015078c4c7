"""Parquet files."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, time
from functools import cached_property
from typing import Any

from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord
from pangu_dialogue.data_pipeline.readers.columns import Columns, is_text_key
from pangu_dialogue.data_pipeline.readers.containers.base import Container, SizeBudget, reporting_damage
from pangu_dialogue.data_pipeline.readers.frames import Frame, LazyRow
from pangu_dialogue.data_pipeline.readers.limits import MAX_RECORD_CHARS, expansion_error
from pangu_dialogue.data_pipeline.readers.sources import SourceFile

PARQUET_MAGIC = b"PAR1"
_BYTES_PER_CHAR = 3  # Of Chinese in UTF-8.
_TURN_KEYS = ("turns", "dialog", "dialogue", "messages", "conversations", "conversation", "items", "history", "content")


@dataclass(frozen=True)
class ParquetContainer(Container):
    """Impala, Hive and older writers store text as binary, which is decoded with `encoding`."""

    columns: Columns | None
    encoding: str

    def frames(self, source: SourceFile) -> Iterator[Frame]:
        from pyarrow.parquet import ParquetFile  # Slow to import.

        with source.open_seekable() as file, reporting_damage(source, "Parquet"):
            budget = SizeBudget(source, file)
            table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            if sum(group.total_byte_size for group in groups) > budget.chars_left:
                raise expansion_error(source)
            to_convert = {column.name for column in table.schema_arrow if not _is_json_type(column.type)}
            has_dictionary = any("dictionary<" in str(column.type) for column in table.schema_arrow)
            number = 0
            for arrow_batch in filter(len, table.iter_batches(batch_size=128)):
                batch = _Batch(arrow_batch, to_convert, self, source)
                # Measuring each row is slow. It is needed only if one could be over the limit, or if values are shared.
                if has_dictionary or (num_bytes := arrow_batch.nbytes) > MAX_RECORD_CHARS:
                    sizes = [len(str(row)) for row in batch.rows]
                else:
                    sizes = [num_bytes // _BYTES_PER_CHAR // len(arrow_batch)] * len(arrow_batch)
                get_row = batch.get_row
                for position, size in enumerate(sizes):
                    number += 1
                    row = LazyRow(get_row, position, size)
                    budget.spend(row, number)
                    yield number, None, row


@dataclass
class _Batch:
    """Consecutive rows, kept in Arrow's form until one is needed. That form is much cheaper to send to a worker."""

    arrow_batch: Any
    to_convert: set[str]
    container: ParquetContainer
    source: SourceFile

    def get_row(self, position: int) -> dict[str, Any]:
        if isinstance(row := self.rows[position], BadRecord):
            raise row
        return row

    @cached_property
    def rows(self) -> list[dict[str, Any] | BadRecord]:
        with reporting_damage(self.source, "Parquet"):
            rows: list[Any] = self.arrow_batch.to_pylist()
        return list(map(self._converted, rows)) if self.to_convert else rows

    def _converted(self, row: dict[str, Any]) -> dict[str, Any] | BadRecord:
        for key in filter(self.to_convert.__contains__, row):
            undecodable: list[bytes] = []
            row[key] = self._json_value(row[key], undecodable)
            # Binary data, such as a picture, is fine in a column that no layout reads.
            if undecodable and (key in _TURN_KEYS or is_text_key(key, self.container.columns)):
                return BadRecord(f"its {key} is not {self.container.encoding} text, and may need --encoding")
        return row

    def _json_value(self, value: Any, undecodable: list[bytes]) -> Any:
        """Layouts expect the types that JSON has, so anything else becomes text."""
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else None
        if isinstance(value, list | tuple):
            return [self._json_value(item, undecodable) for item in value]
        if isinstance(value, dict):
            return {key: self._json_value(item, undecodable) for key, item in value.items()}
        if isinstance(value, bytes):
            try:
                return value.decode(self.container.encoding)
            except UnicodeError:
                undecodable.append(value)
        return value.isoformat() if type(value) in (datetime, date, time) else str(value)


def _is_json_type(arrow_type: Any) -> bool:
    """Whether every value of this type is already one that JSON has."""
    from pyarrow import types

    if types.is_struct(arrow_type) or types.is_list(arrow_type) or types.is_large_list(arrow_type):
        return all(_is_json_type(arrow_type.field(index).type) for index in range(arrow_type.num_fields))
    return any(
        is_a(arrow_type) for is_a in (types.is_string, types.is_large_string, types.is_integer, types.is_boolean)
    )
