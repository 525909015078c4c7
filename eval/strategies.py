"""The seven decoding strategies on the same items, with one turn of context and with several."""

import base64
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pangu_dialogue.errors import ConfigError, PanguDialogueError
from pangu_dialogue.eval.answering import resumable
from pangu_dialogue.eval.items import Item, TestSet, sample_fingerprint, sample_items
from pangu_dialogue.eval.json_records import write_records
from pangu_dialogue.eval.protocols import Protocol
from pangu_dialogue.eval.replies import ScoredReply, estimate_replies, intervals_of, values_of
from pangu_dialogue.eval.report import LABELS, write_report
from pangu_dialogue.eval.static import Answered, answer_items, describe_run, scored, write_failures
from pangu_dialogue.eval.static_scores import reply_habits
from pangu_dialogue.eval.systems.questions import System
from pangu_dialogue.folders import FolderKind
from pangu_dialogue.model.options import PRESETS, STRATEGIES

PLOT = "quality_diversity.png"
DECODING_STUDY = FolderKind("decoding study", "report.json")


def compare_strategies(
    system: System, test_set: TestSet, out: Path, *, changes: Sequence[str], protocol: Protocol, samples: int, seed: int
) -> dict[str, Any]:
    strategies = {name: PRESETS[name].with_overrides(changes) for name in STRATEGIES}
    if "num_beams" not in system.decoding(PRESETS["beam"]):
        raise ConfigError(f"{system.name}: it cannot be asked for beams. Give a model, or a pangu-dialogue server.")
    DECODING_STUDY.check_writable(out)
    kinds = {
        "single_turn": sample_items((item for item in test_set if len(item.context.messages) == 1), samples, seed),
        "multi_turn": sample_items((item for item in test_set if len(item.context.messages) > 1), samples, seed),
    }
    if not any(kinds.values()):
        raise test_set.empty_error()
    contexts, failed = {}, list[dict[str, Any]]()
    with resumable(DECODING_STUDY, out) as (staging, answering):
        for kind, asked in ((kind, asked) for kind, asked in kinds.items() if asked):
            runs = {
                name: answer_items(answering, system, asked, options, seed, f"{kind}, {name}")
                for name, options in strategies.items()
            }
            failed += [failure | {"strategy": name} for name, run in runs.items() for failure in run.failed]
            contexts[kind] = _on_shared_items(asked, runs, protocol)
            for name, run in runs.items():
                write_records(staging / f"{kind}-{name}.jsonl", run.replies.values())
        write_failures(staging, failed)
        decoding = {name: system.decoding(options) for name, options in strategies.items()}
        report = describe_run(system, test_set, protocol, seed) | {
            "decoding": decoding,
            "failed": len(failed),
            "contexts": contexts,
        }
        (staging / PLOT).write_bytes(plot := _plot(contexts))
        write_report(DECODING_STUDY, staging, "strategies", report, plot=base64.b64encode(plot).decode())
    return report


def _on_shared_items(asked: Sequence[Item], runs: Mapping[str, Answered], protocol: Protocol) -> dict[str, Any]:
    shared = [at for at in range(len(asked)) if all(at in run.replies for run in runs.values())]
    if not shared:
        raise PanguDialogueError("No item got a reply under every strategy. Mend the failures above, and run again.")
    items = [asked[at] for at in shared]
    replies = {name: [run.replies[at] for at in shared] for name, run in runs.items()}
    replies["echo"] = [scored(item, item.context.turns[-1]) for item in items]
    rows = {name: _row(items, own, protocol) for name, own in replies.items()}
    return {"samples": len(items), "sample_fingerprint": sample_fingerprint(items), "strategies": rows}


def _row(items: Sequence[Item], replies: Sequence[ScoredReply], protocol: Protocol) -> dict[str, Any]:
    found, habits = estimate_replies(replies, protocol), reply_habits(items, [r.hypothesis for r in replies], protocol)
    return {"samples": len(items), "scores": values_of(found), "intervals": intervals_of(found), "habits": habits}


def _plot(contexts: Mapping[str, Any]) -> bytes:
    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure(figsize=(5 * len(contexts) + 2.6, 4.2), layout="constrained")
    panels = figure.subplots(1, len(contexts), squeeze=False)[0]
    for axes, (kind, own) in zip(panels, contexts.items(), strict=True):
        for (name, row), marker in zip(own["strategies"].items(), "os^Dv<>X", strict=True):
            (x, x_range), (y, y_range) = ((row["scores"][key], row["intervals"][key]) for key in ("distinct_4", "f1"))
            (point,) = axes.plot(x, y, marker, markersize=8, label=name, zorder=3)
            if x_range and y_range:
                axes.plot(x_range, [y, y], [x, x], y_range, color=point.get_color(), alpha=0.4, linewidth=1)
        title = f"{kind.replace('_', '-').capitalize()}, {own['samples']:,} replies"
        axes.set(title=title, xlabel=f"Diversity: {LABELS['distinct_4']}", ylabel=f"Quality: {LABELS['f1']}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(image := io.BytesIO(), dpi=130)
    return image.getvalue()
