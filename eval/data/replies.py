"""Read replies.jsonl, which holds a model's replies next to the references."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, model_validator

from pangu_dialogue.console import warn
from pangu_dialogue.eval.data.json_records import read_records
from pangu_dialogue.eval.data.outputs import REPLIES_FILE, STATIC_EVALUATION, read_complete_report
from pangu_dialogue.eval.data.reasoning import ONLY_REASONING, clean_reference, without_reasoning
from pangu_dialogue.folders import Manifest


class ScoredReply(BaseModel):
    """One line of replies.jsonl."""

    context: Any = None
    reference: str
    references: list[str] | None = None  # All of them, if there are several.
    hypothesis: str
    cut_off: bool | None = None  # A token limit ended the hypothesis.
    source: Any = None
    facts: Any = None
    domain: Any = None
    dialogue: Any = None
    in_training: bool | None = None  # The model was trained on this item.
    # The model's summed loss on `reference`, and the number of tokens that it covers.
    reference_nats: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    reference_tokens: int | None = Field(default=None, ge=1)


class _Line(ScoredReply):
    """A line that another tool may have written, and that needs cleaning first."""

    @model_validator(mode="before")
    @classmethod
    def _normalize(cls, record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        if "predict" in record and "hypothesis" not in record:  # LLaMA-Factory's format. Its labels end in a newline.
            label = record.get("label")
            record = {"hypothesis": record["predict"], "reference": label.strip() if isinstance(label, str) else label}
        if record.get("hypothesis") is None and record.get("error"):
            raise ValueError(f"this item got no reply ({record['error']}), so there is no score")
        if isinstance(hypothesis := record.get("hypothesis"), str):
            if (reply := without_reasoning(hypothesis)) is None:
                raise ValueError(f"hypothesis: {ONLY_REASONING}")
            record = record | {"hypothesis": reply}
        return record | _references_of(record)


def _references_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """Blank references are dropped. BLEU would pick one as closest in length, and lose its brevity penalty."""
    primary, listed = _reference_texts(record.get("reference")), _reference_texts(record.get("references"))
    if not (references := [text for text in primary if text not in listed] + listed):
        raise ValueError("reference: it is missing or blank, so there is nothing to score against")
    return {"reference": (primary or listed)[0], "references": references if len(references) > 1 else None}


def _reference_texts(field: Any) -> list[str]:
    values = field if isinstance(field, list) else [field]
    if not all(value is None or isinstance(value, str) for value in values):
        raise ValueError("reference: it should be a string, or a list of strings")
    return [text for value in values if (text := clean_reference(value or ""))]


def report_beside(path: Path) -> Manifest | None:
    """The report of the static evaluation that wrote these replies, if any. An incomplete run is an error."""
    folder = path.parent if path.name == REPLIES_FILE else path
    return read_complete_report(STATIC_EVALUATION, folder)


def read_replies(path: Path) -> Sequence[ScoredReply]:
    report_beside(path)
    file = path / REPLIES_FILE if path.is_dir() else path
    return read_records(file, _Line, '{"reference": "…", "hypothesis": "…"}')


def count_cut_off(replies: Sequence[ScoredReply]) -> int:
    return sum(bool(reply.cut_off) for reply in replies)


def warn_of_cut_off(count: int, replies: int) -> None:
    if count:
        warn(
            f"{count:,} of {replies:,} replies had not ended at the token limit, or at the end of the model's context. "
            "They are scored as far as they go, and marked cut_off."
        )
