"""replies.jsonl: a system's replies beside the true ones, and the scores of such a file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field, model_validator

from pangu_dialogue.console import warn
from pangu_dialogue.eval.data.json_records import read_records
from pangu_dialogue.eval.data.outputs import STATIC_EVALUATION, complete_report
from pangu_dialogue.eval.data.reasoning import ONLY_REASONING, true_reply, without_reasoning
from pangu_dialogue.eval.metrics.intervals import Estimate, Interval, groups_of
from pangu_dialogue.eval.metrics.overlap import estimates, perplexity
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.folders import Manifest

REPLIES_FILE = "replies.jsonl"


class ScoredReply(BaseModel):
    """`references` lists them all, if there are several. The last two fields are the model's loss on `reference`.

    `cut_off` says that a token limit ended the hypothesis, and `in_training` that the model was trained on this item.
    """

    context: Any = None
    reference: str
    references: list[str] | None = None
    hypothesis: str
    cut_off: bool | None = None
    source: Any = None
    facts: Any = None
    domain: Any = None
    dialogue: Any = None
    in_training: bool | None = None
    reference_nats: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    reference_tokens: int | None = Field(default=None, ge=1)


class _Line(ScoredReply):
    """The same in a file that any tool may have written."""

    @model_validator(mode="before")
    @classmethod
    def _keep_what_counts(cls, record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        if "predict" in record and "hypothesis" not in record:  # LLaMA-Factory's, whose labels end with a line break.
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
    """A blank one is padding. As the closest in length to a short reply, it would cancel BLEU's brevity penalty."""
    own, listed = (each if isinstance(each, list) else [each] for each in map(record.get, ("reference", "references")))
    if not all(each is None or isinstance(each, str) for each in (*own, *listed)):
        raise ValueError("reference: it should be a string, or a list of strings")
    own, listed = ([text for each in given if (text := true_reply(each or ""))] for given in (own, listed))
    if not (references := [each for each in own if each not in listed] + listed):
        raise ValueError("reference: it is missing or blank, so there is nothing to score against")
    return {"reference": (own or listed)[0], "references": references if len(references) > 1 else None}


def report_beside(path: Path) -> Manifest | None:
    """That of the static evaluation to which these replies belong, which must be complete."""
    folder = path.parent if path.name == REPLIES_FILE else path
    return complete_report(STATIC_EVALUATION, folder)


def read_replies(path: Path) -> Sequence[ScoredReply]:
    report_beside(path)
    file = path / REPLIES_FILE if path.is_dir() else path
    return read_records(file, _Line, '{"reference": "…", "hypothesis": "…"}')


def warn_of_cut_off(count: int, replies: int) -> None:
    if count:
        warn(
            f"{count:,} of {replies:,} replies had not ended at the token limit, or at the end of the model's context. "
            "They are scored as far as they go, and marked cut_off."
        )


def cut_off_share(replies: Sequence[ScoredReply]) -> float:
    return 100 * fmean(bool(each.cut_off) for each in replies)


def estimate_replies(replies: Sequence[ScoredReply], protocol: Protocol) -> dict[str, Estimate]:
    groups = groups_of([index if each.dialogue is None else str(each.dialogue) for index, each in enumerate(replies)])
    found = estimates([(each.references or each.reference, each.hypothesis) for each in replies], protocol, groups)
    if all(each.reference_nats is not None and each.reference_tokens for each in replies):
        nats = [each.reference_nats or 0 for each in replies]
        found["perplexity"] = perplexity(nats, [each.reference_tokens or 0 for each in replies], groups)
        # Per unit of the protocol, plus one for each reply's end, so that different vocabularies can be compared.
        units = [len(protocol.units(each.reference)) + 1 for each in replies]
        found["unit_perplexity"] = perplexity(nats, units, groups)
    return found


def values_of(found: Mapping[str, Estimate]) -> dict[str, float]:
    return {name: estimate.value for name, estimate in found.items()}


def intervals_of(found: Mapping[str, Estimate]) -> dict[str, Interval]:
    return {name: each.interval(1) if each.is_ratio else each.interval(0, 100) for name, each in found.items()}
