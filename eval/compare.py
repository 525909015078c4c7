"""Runs side by side, on the items that they all have, each tested against the first."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.formats import STATIC_EVALUATION
from pangu_dialogue.eval.protocols import Protocol
from pangu_dialogue.eval.replies import ScoredReply, estimate_replies, intervals_of, read_replies, values_of
from pangu_dialogue.eval.report import write_report
from pangu_dialogue.folders import FolderKind

COMPARISON = FolderKind("comparison", "report.json")
_SHOWN_REPLIES = 20


def compare_runs(runs: Sequence[Path], protocol: Protocol | None, out: Path | None) -> dict[str, Any]:
    if len(runs) < 2 or len(set(runs)) < len(runs):
        raise ConfigError("A comparison needs two different runs or more. Give folders of `eval static`, or files.")
    by_item = [_by_item(read_replies(run)) for run in runs]
    shared = [key for key in by_item[0] if all(key in own for own in by_item)]
    if not shared:
        raise ConfigError("These runs have no item in common. Evaluate them on the same data, --samples and --seed.")
    if len(shared) < max(map(len, by_item)):
        warn(f"Only the {len(shared):,} items that every run has are compared.")
    protocol = protocol or _protocol_of(runs)
    # All are grouped by the first run's dialogues, which is what makes the test a paired one.
    replies = [
        [own[key].model_copy(update={"dialogue": by_item[0][key].dialogue}) for key in shared] for own in by_item
    ]
    found, rows = [estimate_replies(own, protocol) for own in replies], {}
    for run, own in zip(runs, found, strict=True):
        rows[str(run)] = {"scores": values_of(own), "intervals": intervals_of(own)}
        # Perplexity per token depends on the tokenizer, so its difference means nothing.
        changes = {key: own[key].minus(found[0][key]) for key in own if key in found[0] and key != "perplexity"}
        if own is not found[0]:
            rows[str(run)]["against_first"] = {
                key: {"difference": each.value, "interval": each.interval(), "p_value": each.p_value()}
                for key, each in changes.items()
            }
    report = {"samples": len(shared), "protocol": protocol.value, "runs": rows}
    if out:
        with COMPARISON.create(out) as staging:
            write_report(
                COMPARISON, staging, "compare", report, replies=list(zip(*replies, strict=True))[:_SHOWN_REPLIES]
            )
    return report


def _by_item(replies: Sequence[ScoredReply]) -> dict[tuple[str, int], ScoredReply]:
    found, seen = {}, Counter[str]()
    for reply in replies:
        seen[item := json.dumps([reply.context, reply.references or [reply.reference]])] += 1
        found[item, seen[item]] = reply
    return found


def _protocol_of(runs: Sequence[Path]) -> Protocol:
    named = {manifest["protocol"] for run in runs if (manifest := STATIC_EVALUATION.read_manifest(run))}
    if len(named) > 1:
        raise ConfigError(f"These runs use the protocols {' and '.join(sorted(named))}. Choose one with --protocol.")
    return Protocol(next(iter(named), Protocol.STANDARD))
