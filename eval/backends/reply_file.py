"""A file of replies that were generated elsewhere, looked up by their contexts."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.eval.backends.base import Answer, Backend, Question
from pangu_dialogue.eval.data.json_records import read_records
from pangu_dialogue.folders import json_digest


class _Line(BaseModel):
    context: list[str] | str
    hypothesis: str | None
    reference: Any = None
    cut_off: bool = False


def _lookup_key(turns: Sequence[str]) -> tuple[str, ...]:
    """White space is ignored, because other tools keep the spaces of a word-segmented corpus."""
    return tuple("".join(turn.split()) for turn in ([turns] if isinstance(turns, str) else turns))


class ReplyFile(Backend):
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._lines = read_records(path, _Line, '{"context": ["…"], "hypothesis": "…"}')

    def origin(self) -> Any:
        return Path(self.name)

    def fingerprint(self) -> Any:
        return json_digest([[line.context, line.hypothesis, line.reference, line.cut_off] for line in self._lines])

    def answer(self, questions: Sequence[Question], decoding: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        """If several lines share a context, prefer those with the question's reference, and use them in rotation."""
        lines_by_key = defaultdict[tuple[object, ...], deque[_Line]](deque)
        for line in self._lines:
            lines_by_key[_lookup_key(line.context), None].append(line)
            lines_by_key[_lookup_key(line.context), _lookup_key(str(line.reference))].append(line)
        for index, (context, _, reference) in enumerate(questions):
            turns = _lookup_key(context.turns)
            lines = lines_by_key[turns, _lookup_key(reference or "")] or lines_by_key[turns, None]
            lines.rotate(-1)
            if lines and lines[-1].hypothesis is not None:
                yield index, Answer(lines[-1].hypothesis, is_cut=lines[-1].cut_off).without_reasoning()
            else:
                yield index, Answer(None, "the file has no reply to this context")
