"""`eval decoding`: run the seven decoding strategies on the same single-turn and multi-turn contexts."""

import base64
import io
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from pangu_dialogue.decoding import PRESETS, DecodingOptions
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.backends.base import Backend
from pangu_dialogue.eval.data.items import Item, TestSet, sample_fingerprint, sample_items
from pangu_dialogue.eval.data.outputs import DECODING_STUDY
from pangu_dialogue.eval.data.replies import ScoredReply, count_cut_off, warn_of_cut_off
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.metrics.registry import compute_metrics, scores_to_json
from pangu_dialogue.eval.metrics.reply_statistics import cut_off_percent, reply_statistics
from pangu_dialogue.eval.reports.files import write_incomplete_report, write_report
from pangu_dialogue.eval.reports.labels import LABELS
from pangu_dialogue.eval.tasks.answer_cache import resumable_output
from pangu_dialogue.eval.tasks.static import ItemResults, answer_items, describe_run, reply_record

PLOT = "quality_diversity.png"


def compare_strategies(
    backend: Backend,
    test_set: TestSet,
    out: Path,
    *,
    strategies: Mapping[str, DecodingOptions],
    protocol: Protocol,
    samples: int,
    seed: int,
    overwrite: bool = False,
) -> dict[str, Any]:
    if "num_beams" not in backend.applied_decoding(PRESETS["beam"]):
        raise ConfigError(f"{backend.name}: it cannot be asked for beams. Give a model, or a pangu-dialogue server.")
    settings = {name: decoding.model_dump(exclude_defaults=True) for name, decoding in strategies.items()}
    inputs = [backend.origin(), test_set.origin(), settings, protocol.value, samples, seed]
    with resumable_output(DECODING_STUDY, out, inputs, overwrite=overwrite) as (staging, cache):
        kinds, runs = _items_by_kind(test_set, samples, seed), dict[tuple[str, str], ItemResults]()
        for (kind, items), (name, decoding) in product(kinds.items(), strategies.items()):
            runs[kind, name] = answer_items(cache, backend, items, decoding, seed, f"{kind}, {name}")
            runs[kind, name].write(staging / f"{kind}-{name}.jsonl")
        failed = [failure | {"strategy": name} for (_, name), results in runs.items() for failure in results.failed]
        run: dict[str, Any] = describe_run(cache, backend, test_set, protocol, seed) | {
            "decoding": {name: backend.applied_decoding(decoding) for name, decoding in strategies.items()},
            "samples": len(strategies) * sum(map(len, kinds.values())),
            "failed": len(failed),
            "cut_off": sum(count_cut_off(results.replies) for results in runs.values()),
        }
        if failed:
            return write_incomplete_report(DECODING_STUDY, staging, run | {"contexts": None}, failed, "replies")
        warn_of_cut_off(run["cut_off"], run["samples"])
        contexts = {
            kind: _score_strategies(items, {name: runs[kind, name].replies for name in strategies}, protocol)
            for kind, items in kinds.items()
        }
        (staging / PLOT).write_bytes(plot := _plot(contexts))
        report = run | {"contexts": contexts}
        write_report(DECODING_STUDY, staging, "strategies", report, plot=base64.b64encode(plot).decode())
    return report


def _items_by_kind(test_set: TestSet, samples: int, seed: int) -> dict[str, list[Item]]:
    kinds = {
        "single_turn": sample_items((item for item in test_set if len(item.context.messages) == 1), samples, seed),
        "multi_turn": sample_items((item for item in test_set if len(item.context.messages) > 1), samples, seed),
    }
    if not any(kinds.values()):
        raise test_set.empty_error()
    return {kind: items for kind, items in kinds.items() if items}


def _score_strategies(
    items: Sequence[Item], replies: Mapping[str, Sequence[ScoredReply]], protocol: Protocol
) -> dict[str, Any]:
    echo = [reply_record(item, item.context.turns[-1]) for item in items]
    rows = {name: _row(records, protocol) for name, records in {**replies, "echo": echo}.items()}
    return {"samples": len(items), "sample_fingerprint": sample_fingerprint(items), "strategies": rows}


def _row(replies: Sequence[ScoredReply], protocol: Protocol) -> dict[str, Any]:
    statistics = reply_statistics(replies, protocol) | {"cut_off": cut_off_percent(replies)}
    return {"samples": len(replies), **scores_to_json(compute_metrics(replies, protocol)), "habits": statistics}


def _plot(contexts: Mapping[str, Any]) -> bytes:
    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure(figsize=(5 * len(contexts) + 2.6, 4.2), layout="constrained")
    panels = figure.subplots(1, len(contexts), squeeze=False)[0]
    for axes, (kind, context) in zip(panels, contexts.items(), strict=True):
        for (name, row), marker in zip(context["strategies"].items(), "os^Dv<>X", strict=True):
            (x, x_range), (y, y_range) = ((row["scores"][key], row["intervals"][key]) for key in ("distinct_4", "f1"))
            (point,) = axes.plot(x, y, marker, markersize=8, label=name, zorder=3)
            if x_range and y_range:
                axes.plot(x_range, [y, y], [x, x], y_range, color=point.get_color(), alpha=0.4, linewidth=1)
        title = f"{kind.replace('_', '-').capitalize()}, {context['samples']:,} replies"
        axes.set(title=title, xlabel=f"Diversity: {LABELS['distinct_4']}", ylabel=f"Quality: {LABELS['f1']}")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(image := io.BytesIO(), dpi=130)
    return image.getvalue()
