"""Runs side by side, on the items that they all have, each tested against the first."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.data.replies import (
    ScoredReply,
    cut_off_share,
    estimate_replies,
    intervals_of,
    read_replies,
    report_beside,
    values_of,
)
from pangu_dialogue.eval.metrics.intervals import Estimate, holm
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.reports.tables import write_report
from pangu_dialogue.folders import FolderKind, unchanged

# In version 2, p-values and the intervals of differences are corrected for the number of tests.
COMPARISON = FolderKind("comparison", "report.json", migrations=[unchanged])
_SHOWN_REPLIES, _NOTABLE_LEAK_PERCENT = 20, 5


def compare_runs(
    runs: Sequence[Path], protocol: Protocol | None, out: Path | None, *, overwrite: bool = False
) -> dict[str, Any]:
    if len(runs) < 2 or len(set(runs)) < len(runs):
        raise ConfigError("A comparison needs two different runs or more. Give folders of `eval static`, or files.")
    protocol = protocol or _protocol_of(runs)
    inputs = [list(runs), protocol.value]
    if out:
        COMPARISON.check_replaceable(out, inputs, overwrite=overwrite)
    replies = _shared_replies(runs)
    found = [estimate_replies(own, protocol) for own in replies]
    rows = {str(run): _row(run, own, scores) for run, own, scores in zip(runs, replies, found, strict=True)}
    tests = paired_tests(found)
    for run, own in zip(runs[1:], tests, strict=True):
        rows[str(run)]["against_first"] = own
    report = {"samples": len(replies[0]), "protocol": protocol.value, "tests": sum(map(len, tests)), "runs": rows}
    if out:
        with COMPARISON.create(out, inputs, overwrite=overwrite) as staging:
            shown = list(zip(*replies, strict=True))[:_SHOWN_REPLIES]
            write_report(COMPARISON, staging, "compare", report, replies=shown)
    return report


def paired_tests(found: Sequence[Mapping[str, Estimate]]) -> list[dict[str, Any]]:
    """Each later run's scores against the first's. All metrics of all runs are one family of tests."""
    first, *others = found
    # Perplexity per token depends on the tokenizer, so its change means nothing.
    changes = {
        (at, key): estimate.against(first[key])
        for at, own in enumerate(others)
        for key, estimate in own.items()
        if key in first and key != "perplexity"
    }
    alone = {test: p_value for test, change in changes.items() if (p_value := change.p_value()) is not None}
    corrected, tests = dict(zip(alone, holm(list(alone.values())), strict=True)), [dict[str, Any]() for _ in others]
    for (at, key), change in changes.items():
        interval = change.interval(among=len(changes))
        tests[at][key] = {
            "difference": others[at][key].value - first[key].value,
            "interval": None if change.is_ratio else interval,
            **({"ratio": change.value, "ratio_interval": interval} if change.is_ratio else {}),
            "p_value": corrected.get((at, key)),
            "uncorrected_p_value": alone.get((at, key)),
        }
    return tests


def _row(run: Path, replies: Sequence[ScoredReply], found: Mapping[str, Estimate]) -> dict[str, Any]:
    report = report_beside(run) or {}
    marks = [each.in_training for each in replies]
    # A report of version 1 has only the share of its whole sample.
    leaked = report.get("test_items_in_training") if None in marks else 100 * fmean(map(bool, marks))
    if leaked and leaked >= _NOTABLE_LEAK_PERCENT:
        warn(f"{run}: {leaked:.0f}% of the test items were in its training data, which flatters its scores.")
    return {
        "model": report.get("model"),
        "answered_by": report.get("answered_by"),
        "scores": values_of(found),
        "intervals": intervals_of(found),
        "cut_off": cut_off_share(replies) if "cut_off" in report or any(each.cut_off for each in replies) else None,
        "test_items_in_training": leaked,
    }


def _shared_replies(runs: Sequence[Path]) -> list[list[ScoredReply]]:
    by_item = [_by_item(read_replies(run)) for run in runs]
    shared = [key for key in by_item[0] if all(key in own for own in by_item)]
    if not shared:
        raise ConfigError("These runs have no item in common. Evaluate them on the same data, --samples and --seed.")
    if len(shared) < max(map(len, by_item)):
        warn(f"Only the {len(shared):,} items that every run has are compared.")
    # All are grouped by the first run's dialogues, which is what makes the test a paired one.
    return [[own[key].model_copy(update={"dialogue": by_item[0][key].dialogue}) for key in shared] for own in by_item]


def _by_item(replies: Sequence[ScoredReply]) -> dict[tuple[str, int], ScoredReply]:
    found, seen = {}, Counter[str]()
    for reply in replies:
        seen[item := json.dumps([reply.context, reply.references or [reply.reference]])] += 1
        found[item, seen[item]] = reply
    return found


def _protocol_of(runs: Sequence[Path]) -> Protocol:
    named = {manifest["protocol"] for run in runs if (manifest := report_beside(run))}
    if len(named) > 1:
        raise ConfigError(f"These runs use the protocols {' and '.join(sorted(named))}. Choose one with --protocol.")
    return Protocol(next(iter(named), Protocol.STANDARD))
