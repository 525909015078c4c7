"""Write records as JSON Lines, and read a user's JSON Lines or JSON array into validated records."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord
from pangu_dialogue.data_pipeline.readers.entry_file import EntryFile, parse_entries
from pangu_dialogue.data_pipeline.readers.frames import checked_utf8
from pangu_dialogue.errors import CorpusError

RecordT = TypeVar("RecordT", bound=BaseModel)


def write_records(path: Path, records: Iterable[BaseModel]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(record.model_dump_json(exclude_none=True) + "\n" for record in records)


def read_records(path: Path, kind: type[RecordT], example: str) -> list[RecordT]:
    """Any bad line is an error, since leaving it out would change the scores."""

    def validate(value: Any) -> RecordT:
        checked_utf8(json.dumps(value, ensure_ascii=False))  # JSON can spell half an emoji as an escape.
        try:
            return kind.model_validate(value)
        except ValidationError as error:
            problem = error.errors()[0]
            field = problem["loc"][0] if problem["loc"] else "the record"
            raise BadRecord(problem.get("ctx", {}).get("error") or f"{field}: {problem['msg'].lower()}") from None

    advice = f"Each line should be like {example}."
    if not path.is_file():
        raise CorpusError(f"{path}: no such file. Give JSON Lines. {advice}")
    if not (records := list(parse_entries(EntryFile(path).json_entries(), validate, advice))):
        raise CorpusError(f"{path}: the file is empty. {advice}")
    return records
