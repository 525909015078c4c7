"""`cluster drill`: inject faults into a small real run, and check that each is detected and recovered from."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.table import Table

from pangu_dialogue.console import USER_ERROR_STATUS, notice
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.folders import FolderKind
from pangu_dialogue.train.config import RunConfig
from pangu_dialogue.train.launcher.launch import MAIN_SCRIPT
from pangu_dialogue.train.launcher.network_namespaces import virtual_hosts
from pangu_dialogue.train.launcher.placement import Placement
from pangu_dialogue.train.launcher.supervisor import Supervisor
from pangu_dialogue.train.recipes import load_run_config
from pangu_dialogue.train.run.journal import EVENTS, METRICS, Entry, read_lines
from pangu_dialogue.train.watchdogs.straggler.verdict import WINDOW_STEPS
from pangu_dialogue.train.watchdogs.tools.injection import FAULTS, RETEST_OPTION, SLOWDOWN_STEPS, FaultPlan

DRILL = FolderKind("drill", "drill.json")
DEADLINE_S = 5
_SCRIPT = MAIN_SCRIPT.with_name("drill_main.py")
_SAVE_EVERY_STEPS, _STEPS_AFTER_A_SAVE = 10, 3
_SETTINGS = (
    *(f"checkpoint.every_steps={_SAVE_EVERY_STEPS}", f"watchdog.timeout_s={DEADLINE_S}"),
    *("train.valid_tokens=1024", "train.sample_replies=0"),
)


def schedule_faults(names: Sequence[str]) -> tuple[dict[str, int], int]:
    """Returns the step of each fault, which is shortly after a checkpoint, and the run's last step."""
    steps, saved = {}, _SAVE_EVERY_STEPS
    for name in names:
        saved += WINDOW_STEPS * (name == "slow_link")  # The link's normal speed has to be measured first.
        steps[name] = saved + _STEPS_AFTER_A_SAVE
        saved += _SAVE_EVERY_STEPS + SLOWDOWN_STEPS * (FAULTS[name].event == "straggler")
    return steps, saved


def run_drills(
    names: Sequence[str], placement: Placement, out: Path, overrides: Sequence[str] = (), rank: int = 1
) -> list[dict[str, Any]]:
    """Transient faults share one run, whose losses must equal those of a run without faults. Others get a run each."""
    if unknown := [name for name in names if name not in FAULTS]:
        raise ConfigError(f"There is no fault {unknown[0]!r}. Use some of {', '.join(FAULTS)}.")
    if len(placement.slots) < 2:
        raise ConfigError("A drill needs two ranks, one to fail and one to wait for it. Pass --ranks 2.")
    if rank >= len(placement.slots):
        raise ConfigError(
            f"--rank {rank}: the drill has {len(placement.slots)} ranks, counted from 0. Name one of them."
        )
    if rank != 1 and any(FAULTS[name].hosts for name in names):
        raise ConfigError("A fault of the network always strikes rank 1. Leave --rank out.")
    if out.exists() and any(out.iterdir()):
        raise ConfigError(f"{out}: a drill needs a new or empty folder. Choose another --out.")
    names, out = list(dict.fromkeys(names)), out.absolute()
    transient = [name for name in names if not (FAULTS[name].lasting or FAULTS[name].hosts)]
    results = _run_drill(transient, placement, out / "passing", overrides, rank) if transient else []
    for name in names:
        if name not in transient:
            results += _run_drill([name], placement, out / name, overrides, rank)
    DRILL.write_manifest(out, {"faults": results})
    return results


def _config(folder: Path, last_step: int, overrides: Sequence[str]) -> RunConfig:
    config = load_run_config("tiny", [*_SETTINGS, *overrides, f"train.max_steps={last_step}"])
    return config.model_copy(update={"output_dir": folder})


def _run_drill(
    names: Sequence[str], placement: Placement, folder: Path, overrides: Sequence[str], rank: int
) -> list[dict[str, Any]]:
    steps, last_step = schedule_faults(names)
    config, injected = _config(folder / "run", last_step, overrides), folder / "injected"
    injected.mkdir(parents=True)
    option = FaultPlan(rank, steps, str(injected)).as_option()
    with ExitStack() as stack:
        variables = {}
        if count := FAULTS[names[0]].hosts:
            hosts = stack.enter_context(virtual_hosts(folder / "hosts", count))
            placement, variables = Placement.of(None, hosts.hostfile), hosts.variables
        notice(f"\nDrill: {', '.join(f'{name} at step {step}' for name, step in steps.items())}", "bold")
        retest = [sys.executable, "-P", str(_SCRIPT), option, RETEST_OPTION]
        _supervise(
            Supervisor(config, script=_SCRIPT, arguments=[option], retest_command=retest, variables=variables),
            placement,
        )
    losses, events = _losses(config.output_dir), read_lines(config.output_dir / EVENTS)
    recovered = len(losses) == last_step and events[-1]["kind"] == "finish"
    if FAULTS[names[0]].lasting:
        recovered = recovered and any(event.get("excluded") for event in events)
    elif recovered and not FAULTS[names[0]].hosts:
        notice("\nThe same run without faults, to compare with", "bold")
        _supervise(Supervisor(unbroken := _config(folder / "unbroken", last_step, overrides)), placement)
        recovered = _same_curve(
            losses, _losses(unbroken.output_dir), exactly=not (placement.names_gpus or placement.hostfile)
        )
    return [
        _detection(name, rank, step, injected / name, events) | {"recovered": recovered} for name, step in steps.items()
    ]


def _supervise(supervisor: Supervisor, placement: Placement) -> None:
    status = supervisor.run(placement)
    if status > 128 or status == USER_ERROR_STATUS:  # Interrupted, or a user error that was already printed.
        sys.exit(status)


def _losses(run: Path) -> list[float]:
    return [line["loss"] for line in read_lines(run / METRICS)]


def _same_curve(losses: Sequence[float], expected: Sequence[float], *, exactly: bool) -> bool:
    """GPU kernels sum in a varying order, so on GPUs even two runs without faults differ a little."""
    margin = 0 if exactly else 0.05
    return len(losses) == len(expected) and all(abs(a - b) <= margin for a, b in zip(losses, expected, strict=True))


def _detection(name: str, rank: int, step: int, time_file: Path, events: Sequence[Entry]) -> dict[str, Any]:
    injected_at, kind = float(time_file.read_text()) if time_file.exists() else float("inf"), FAULTS[name].event
    # A device that miscalculates is found at the latest by the check before the next save.
    last_step = step + (SLOWDOWN_STEPS if kind == "straggler" else _SAVE_EVERY_STEPS - _STEPS_AFTER_A_SAVE)
    alarms = [
        event
        for event in events
        if event["kind"] == kind and event["time"] >= injected_at and event["step"] <= last_step
    ]
    if len(alarms) != 1:
        return {"fault": name, "named": False}
    (event,) = alarms
    found = {"cause": event["cause"], "seconds": round(event["time"] - injected_at, 1), "steps": event["step"] - step}
    return {"fault": name, "named": event["rank"] == rank, **found}


def drill_table(results: Sequence[dict[str, Any]]) -> Table:
    table = Table("Fault", "What was done", "Named", "Recovered", box=None)
    for result in results:
        named = f"{result['cause']}, after {result['seconds']} s" if result["named"] else "NO"
        table.add_row(
            result["fault"], FAULTS[result["fault"]].description, named, "yes" if result["recovered"] else "NO"
        )
    return table
