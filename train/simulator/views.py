"""The simulator's results as tables, and a plan as a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.table import Table

from pangu_dialogue.eval.reports.tables import table_of
from pangu_dialogue.folders import FolderKind
from pangu_dialogue.train.simulator.astra_files import CORRECTIONS

PLAN = FolderKind("plan", "report.json")


def simulation_table(result: Mapping[str, Any]) -> Table:
    keys = ("compute_us", "exposed_comm_us", "total_us")
    rows = {f"{at} {layer['name']}": [layer[key] for key in keys] for at, layer in enumerate(result["layers"], start=1)}
    columns = ["Compute, µs", "Exposed communication, µs", "Total, µs"]
    return table_of(f"{result['ranks']:,} ranks, simulated", columns, rows | {"All": [result[key] for key in keys]})


def calibration_table(network: Mapping[str, Any]) -> Table:
    figures = {"send": network, **network[CORRECTIONS]}
    rows = {
        name: [link["link-latency"][0] / 1000, f"{link['link-bandwidth'][0]:.5g}"] for name, link in figures.items()
    }
    return table_of("A link", ["Latency, µs", "GiB/s"], rows)


def plan_table(report: Mapping[str, Any]) -> Table:
    rows = {
        f"{row['gpus']:,}{'*' * bool(row['idle_gpus'])}": [
            f"{row['step_s']:.3g}",
            f"{row['tokens_per_s']:,.0f}",
            f"{row['efficiency']:.0%}",
            f"{row['memory_gib']:.1f}{'' if row['fits'] else ' (too much)'}",
            *(f"{row[key] / row['step_s'] - 1:+.0%}" for key in ("slow_link_step_s", "optcc_step_s")),
        ]
        for row in report["rows"]
    }
    table = table_of("GPUs", ["Step, s", "Tokens/s", "Scaling", "GiB", "Slow link", "OptCC"], rows)
    given = report["assumptions"]
    table.caption = (
        f"Simulated, at {given['tflops']:g} TFLOP/s a GPU. The slow link takes {given['slowdown']:g} times as long."
    )
    if any(row["idle_gpus"] for row in report["rows"]):
        table.caption += " * Some GPUs get no row of the batch. Raise train.batch_tokens."
    return table


def write_plan(report: Mapping[str, Any], out: Path, inputs: object = (), *, overwrite: bool = False) -> None:
    from matplotlib.figure import Figure

    rows, figure = report["rows"], Figure(figsize=(11, 3.6), layout="constrained")
    gpus, (steps, efficiency, memory) = [row["gpus"] for row in rows], figure.subplots(1, 3)
    curves = {"step_s": "Healthy links", "slow_link_step_s": "One slow link", "optcc_step_s": "One slow link, OptCC"}
    for (key, label), style in zip(curves.items(), ("o-", "s-", "^--"), strict=True):
        steps.plot(gpus, [row[key] for row in rows], style, label=label, markersize=4)
        efficiency.plot(gpus, [100 * row["efficiency"] * row["step_s"] / row[key] for row in rows], style, markersize=4)
    memory.plot(gpus, [row["memory_gib"] for row in rows], "o-", markersize=4)
    memory.axhline(report["assumptions"]["memory_gib"], color="0.5", linestyle=":", label="What a GPU has")
    steps.set(title="Seconds a step", yscale="log")
    efficiency.set(title="Scaling efficiency, %", ylim=(0, 102))
    memory.set(title="Memory a GPU, GiB", ylim=(0, None))
    for axes in (steps, efficiency, memory):
        axes.set_xscale("log", base=2)
        axes.set_xticks(gpus, [f"{count:,}" for count in gpus])
        axes.set_xlabel("GPUs")
        axes.grid(alpha=0.3)
    steps.legend()
    memory.legend(loc="center right")
    figure.suptitle(f"{report['parameters']:,} parameters under ZeRO-{report['zero_stage']}: simulated, not measured")
    with PLAN.create(out, inputs, overwrite=overwrite) as staging:
        figure.savefig(staging / "plan.png", dpi=110)
        PLAN.write_manifest(staging, report)
