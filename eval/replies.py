"""replies.jsonl: a system's replies beside the true ones, and the scores of such a file."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from pangu_dialogue.data_pipeline.reading.encoding import detect_encoding, open_text
from pangu_dialogue.data_pipeline.reading.frames import array_frames, line_frames
from pangu_dialogue.data_pipeline.reading.layouts import BadRecord, decode_json
from pangu_dialogue.data_pipeline.reading.sources import Source
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.eval.metrics import Protocol, score

REPLIES_FILE = "replies.jsonl"
_MAX_LOG_PERPLEXITY = 700  # A float holds no more.


class ScoredReply(BaseModel):
    """The last two fields are the model's loss on the reference, where a model was run."""

    context: Any = None
    reference: str
    hypothesis: str
    reference_nats: float | None = Field(default=None, ge=0)
    reference_tokens: int | None = Field(default=None, ge=1)


def write_replies(path: Path, replies: Iterable[ScoredReply]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(reply.model_dump_json(exclude_none=True) + "\n" for reply in replies)


def read_replies(path: Path) -> list[ScoredReply]:
    """Any bad line is an error, since leaving it out would change the scores."""
    source = Source(path / REPLIES_FILE if path.is_dir() else path)
    if not source.path.is_file():
        raise CorpusError(f"{source}: no such file. Give JSON Lines with a reference and a hypothesis on each line.")
    encoding = detect_encoding(source)
    with open_text(source, encoding) as text:
        framer = array_frames if text.read(1024).lstrip().startswith("[") else line_frames
    with open_text(source, encoding) as text:
        replies = [_parse(record, f"{source}:{line}") for line, _, record in framer(text, source)]
    if not replies:
        raise CorpusError(f"{source}: the file is empty. Give one with a reference and a hypothesis on each line.")
    return replies


def _parse(record: str, place: str) -> ScoredReply:
    try:
        return ScoredReply.model_validate(decode_json(record))
    except BadRecord as error:
        cause = str(error)
    except ValidationError as error:
        problem = error.errors()[0]
        cause = f"{problem['loc'][0] if problem['loc'] else 'the record'}: {problem['msg'].lower()}"
    raise CorpusError(f'{place}: {cause}. Each line should be like {{"reference": "…", "hypothesis": "…"}}.')


def score_replies(replies: Sequence[ScoredReply], protocol: Protocol) -> dict[str, float]:
    scores = score(((reply.reference, reply.hypothesis) for reply in replies), protocol)
    if all(reply.reference_nats is not None and reply.reference_tokens for reply in replies):
        nats = sum(reply.reference_nats or 0 for reply in replies)
        tokens = sum(reply.reference_tokens or 0 for reply in replies)
        # Per unit of the protocol, plus one for each reply's end, so that different vocabularies can be compared.
        units = sum(len(protocol.units(reply.reference)) + 1 for reply in replies)
        for name, count in (("perplexity", tokens), ("unit_perplexity", units)):
            scores[name] = math.exp(min(nats / count, _MAX_LOG_PERPLEXITY))
    return scores
