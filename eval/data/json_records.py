"""Read a user's JSON Lines, or JSON array, into checked records."""

from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from pangu_dialogue.data_pipeline.readers.containers.lines import array_frames, line_frames
from pangu_dialogue.data_pipeline.readers.containers.text import detect_encoding, open_text
from pangu_dialogue.data_pipeline.readers.layouts.base import BadRecord, decode_json
from pangu_dialogue.data_pipeline.readers.sources import Source
from pangu_dialogue.errors import CorpusError

RecordT = TypeVar("RecordT", bound=BaseModel)


def write_records(path: Path, records: Iterable[BaseModel]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(record.model_dump_json(exclude_none=True) + "\n" for record in records)


def read_records(path: Path, kind: type[RecordT], example: str) -> list[RecordT]:
    """Any bad line is an error, since leaving it out would change the scores."""
    source, advice = Source(path), f"Each line should be like {example}."
    if not path.is_file():
        raise CorpusError(f"{source}: no such file. Give JSON Lines. {advice}")
    encoding, records = detect_encoding(source), []
    with open_text(source, encoding) as text:
        framer = array_frames if text.read(1024).lstrip().startswith("[") else line_frames
    with open_text(source, encoding) as text:
        for line, _, record in framer(text, source):
            try:
                records.append(kind.model_validate(decode_json(record)))
            except BadRecord as error:
                raise CorpusError(f"{source}:{line}: {error}. {advice}") from None
            except ValidationError as error:
                problem = error.errors()[0]
                field = problem["loc"][0] if problem["loc"] else "the record"
                cause = problem.get("ctx", {}).get("error") or f"{field}: {problem['msg'].lower()}"
                raise CorpusError(f"{source}:{line}: {cause}. {advice}") from None
    if not records:
        raise CorpusError(f"{source}: the file is empty. {advice}")
    return records
