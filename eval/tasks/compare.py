"""`eval compare`: score several runs on the items that they share, and test each against the first."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.data.replies import ScoredReply, count_cut_off, read_replies, report_beside
from pangu_dialogue.eval.metrics.intervals import Estimate, holm
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.metrics.registry import compute_metrics, scores_to_json
from pangu_dialogue.eval.metrics.reply_statistics import cut_off_percent
from pangu_dialogue.eval.reports.files import write_report
from pangu_dialogue.folders import FolderKind, unchanged

# In version 2, p-values and the intervals of differences are corrected for the number of tests.
COMPARISON = FolderKind("comparison", "report.json", migrations=[unchanged])
_SHOWN_REPLIES = 20
_NOTABLE_LEAK_PERCENT = 5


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
    scores = [compute_metrics(run_replies, protocol) for run_replies in replies]
    rows = dict(zip(map(str, runs), map(_row, runs, replies, scores), strict=True))
    tests = paired_tests(scores)
    for run, run_tests in zip(runs[1:], tests, strict=True):
        rows[str(run)]["against_first"] = run_tests
    report = {"samples": len(replies[0]), "protocol": protocol.value, "tests": sum(map(len, tests)), "runs": rows}
    if out:
        with COMPARISON.create(out, inputs, overwrite=overwrite) as staging:
            shown = list(zip(*replies, strict=True))[:_SHOWN_REPLIES]
            write_report(COMPARISON, staging, "compare", report, replies=shown)
    return report


def paired_tests(scores_by_run: Sequence[Mapping[str, Estimate]]) -> list[dict[str, Any]]:
    """Test each later run against the first. The correction for multiple tests covers every metric of every run."""
    first, *others = scores_by_run
    # Perplexity per token depends on the tokenizer, so its change means nothing.
    changes = {
        (run, key): estimate.against(first[key])
        for run, scores in enumerate(others)
        for key, estimate in scores.items()
        if key in first and key != "perplexity"
    }
    uncorrected = {test: p_value for test, change in changes.items() if (p_value := change.p_value()) is not None}
    corrected = dict(zip(uncorrected, holm(list(uncorrected.values())), strict=True))
    tests: list[dict[str, Any]] = [{} for _ in others]
    for (run, key), change in changes.items():
        interval = change.interval(among=len(changes))
        tests[run][key] = {
            "difference": others[run][key].value - first[key].value,
            "interval": None if change.is_ratio else interval,
            **({"ratio": change.value, "ratio_interval": interval} if change.is_ratio else {}),
            "p_value": corrected.get((run, key)),
            "uncorrected_p_value": uncorrected.get((run, key)),
        }
    return tests


def _row(run: Path, replies: Sequence[ScoredReply], scores: Mapping[str, Estimate]) -> dict[str, Any]:
    report = report_beside(run) or {}
    marks = [reply.in_training for reply in replies]
    # Version 1 did not mark single replies, so use the percentage that its report gives for the whole sample.
    leaked = report.get("test_items_in_training") if None in marks else 100 * fmean(map(bool, marks))
    if leaked and leaked >= _NOTABLE_LEAK_PERCENT:
        warn(f"{run}: {leaked:.0f}% of the test items were in its training data, which flatters its scores.")
    return {
        "model": report.get("model"),
        "answered_by": report.get("answered_by"),
        **scores_to_json(scores),
        "cut_off": cut_off_percent(replies) if "cut_off" in report or count_cut_off(replies) else None,
        "test_items_in_training": leaked,
    }


def _shared_replies(runs: Sequence[Path]) -> list[list[ScoredReply]]:
    by_item = [_by_item(read_replies(run)) for run in runs]
    shared = [key for key in by_item[0] if all(key in replies for replies in by_item)]
    if not shared:
        raise ConfigError("These runs have no item in common. Evaluate them on the same data, --samples and --seed.")
    if len(shared) < max(map(len, by_item)):
        warn(f"Only the {len(shared):,} items that every run has are compared.")
    # The test is paired because every run's replies are put in the same jackknife groups, those of the first run.
    first = by_item[0]
    return [[run[key].model_copy(update={"dialogue": first[key].dialogue}) for key in shared] for run in by_item]


def _by_item(replies: Sequence[ScoredReply]) -> dict[tuple[str, int], ScoredReply]:
    keyed, seen = {}, Counter[str]()
    for reply in replies:
        seen[item := json.dumps([reply.context, reply.references or [reply.reference]])] += 1
        keyed[item, seen[item]] = reply
    return keyed


def _protocol_of(runs: Sequence[Path]) -> Protocol:
    named = {manifest["protocol"] for run in runs if (manifest := report_beside(run))}
    if len(named) > 1:
        raise ConfigError(f"These runs use the protocols {' and '.join(sorted(named))}. Choose one with --protocol.")
    return Protocol(next(iter(named), Protocol.STANDARD))
