"""Replies that were made elsewhere, found by their contexts."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pangu_dialogue.decoding import PRESETS, DecodingOptions
from pangu_dialogue.eval.backends.base import Answer, Question
from pangu_dialogue.eval.backends.token_limit import reply_only
from pangu_dialogue.eval.data.json_records import read_records
from pangu_dialogue.folders import json_digest


class _Line(BaseModel):
    context: list[str] | str
    hypothesis: str | None
    reference: Any = None
    cut_off: bool = False


def _key(turns: Sequence[str]) -> tuple[str, ...]:
    """Other tools keep a corpus's spacing."""
    return tuple("".join(turn.split()) for turn in ([turns] if isinstance(turns, str) else turns))


class ReplyFile:
    presets = PRESETS

    def __init__(self, path: Path) -> None:
        self.name, self._lines = str(path), read_records(path, _Line, '{"context": ["…"], "hypothesis": "…"}')

    def origin(self) -> Any:
        return Path(self.name)

    def fingerprint(self) -> Any:
        return json_digest([[line.context, line.hypothesis, line.reference, line.cut_off] for line in self._lines])

    def decoding(self, options: DecodingOptions) -> dict[str, Any]:
        return {}

    def answer(self, questions: Sequence[Question], options: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        """Of several lines for one context, an item takes those with its reference, and then each in turn."""
        found = defaultdict[tuple[object, ...], deque[_Line]](deque)
        for line in self._lines:
            found[_key(line.context), None].append(line)
            found[_key(line.context), _key(str(line.reference))].append(line)
        for index, (context, _, reference) in enumerate(questions):
            turns = _key(context.turns)
            lines = found[turns, _key(reference or "")] or found[turns, None]
            lines.rotate(-1)
            if lines and lines[-1].hypothesis is not None:
                yield index, reply_only(Answer(lines[-1].hypothesis, is_cut=lines[-1].cut_off))
            else:
                yield index, Answer(None, "the file has no reply to this context")
