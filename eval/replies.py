"""replies.jsonl: a system's replies beside the true ones, and the scores of such a file."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, model_validator

from pangu_dialogue.eval.intervals import Estimate, Interval, groups_of
from pangu_dialogue.eval.json_records import read_records
from pangu_dialogue.eval.metrics import estimates, perplexity
from pangu_dialogue.eval.protocols import Protocol

REPLIES_FILE = "replies.jsonl"


class ScoredReply(BaseModel):
    """`references` lists them all, if there are several. The last two fields are the model's loss on `reference`."""

    context: Any = None
    reference: str
    references: Annotated[list[str], Field(min_length=1)] | None = None
    hypothesis: str
    source: Any = None
    facts: Any = None
    domain: Any = None
    dialogue: Any = None
    reference_nats: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    reference_tokens: int | None = Field(default=None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _take_a_list_under_either_name(cls, record: Any) -> Any:
        if isinstance(record, dict):
            listed = record.get("references") or record.get("reference")
            if listed and isinstance(listed, list):
                own = record.get("reference")
                own = own if isinstance(own, str) else listed[0]
                return record | {"reference": own, "references": listed if own in listed else [own, *listed]}
        return record


def read_replies(path: Path) -> list[ScoredReply]:
    file = path / REPLIES_FILE if path.is_dir() else path
    return read_records(file, ScoredReply, '{"reference": "…", "hypothesis": "…"}')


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
    return {name: each.interval(0, math.inf if "perplexity" in name else 100) for name, each in found.items()}
