"""The watchdogs on real DeepSpeed ranks: what they name and survive, their false alarms, and their cost."""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from itertools import cycle
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import psutil
from runs import lines, train_command
from turns import Contender

from pangu_dialogue.train.launcher.placement import Placement
from pangu_dialogue.train.watchdogs.straggler.verdict import JITTER, WINDOW_STEPS, Timings, find_stragglers
from pangu_dialogue.train.watchdogs.tools.drill import DEADLINE_S, run_drills
from pangu_dialogue.train.watchdogs.tools.injection import FAULTS

TWELVE = [name for name in FAULTS if name not in ("bad_device", "slow_device", "slow_link")]
FAULT_EVERY_S, CLEAN_STEPS, NEVER = 300, 2000, 10**9
# A watched job has four more processes to stop and wake at each turn, which short turns would count against it.
TURN_S = 0.5
ALARMS = ("hang", "crash", "straggler", "corruption")
ENDLESS = {"train.max_steps": NEVER, "train.valid_every_steps": NEVER}


def drills(folder: Path, _: argparse.Namespace) -> dict[str, Any]:
    results = run_drills(TWELVE, Placement.of(2, None), folder)
    for result in results:
        if result["named"] and FAULTS[result["fault"]].event == "hang":
            result["named"] = result["seconds"] <= DEADLINE_S + 5
        elif result["named"]:
            result["named"] = result["steps"] <= 50
    ratios = {f"faults_{key}": round(fmean(result[key] for result in results), 3) for key in ("named", "recovered")}
    return {"faults": results, "ratios": ratios}


def replayed(_: Path, __: argparse.Namespace) -> dict[str, Any]:
    """1,024 ranks that differ by 1%, drift by 1% and vary by 3% from step to step. One step in 100 has a spike."""
    named, others, trials, shape = 0, 0, 50, (WINDOW_STEPS, 1024)
    for seed in range(trials):
        rng = np.random.default_rng(seed)
        drift = rng.normal(0, 0.01 / WINDOW_STEPS**0.5, shape).cumsum(0)
        compute = np.exp(rng.normal(0, 0.01, shape[1]) + drift + rng.normal(0, 0.03, shape))
        compute *= 1 + (rng.random(shape) < 0.01) * rng.exponential(1, shape)
        work = rng.normal(1e12, 2e10, shape)
        compute *= work / 1e12
        compute[:, (slow := int(rng.integers(shape[1])))] *= 1.1
        timings = Timings(rng.exponential(0.005, shape), compute, compute.max(1, keepdims=True) - compute, work)
        found = {(each.rank, each.cause) for each in find_stragglers(timings) if each.cause != JITTER}
        named, others = named + ((slow, "compute") in found), others + len(found - {(slow, "compute")})
    return {"replayed": {"trials": trials, "named": named, "wrongly_named": others}}


def cost(folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    shape = {
        "model.width": 256,
        "model.context_tokens": 256,
        "train.batch_tokens": 4096,
        "checkpoint.every_steps": NEVER,
    }
    with ExitStack() as stack:
        contenders = []
        for enabled in (True, False):
            run = folder / f"watchdog-{enabled}"
            command = train_command(run, "tiny", ENDLESS | shape | {"watchdog.enabled": enabled}, ranks=2)
            contenders.append(stack.enter_context(closing(Contender(command, run))))
            contenders[-1].warm_up()
        for _ in range(round(arguments.cost_s / (2 * TURN_S))):
            for contender in contenders:
                contender.take_turn(TURN_S)
        watched, unwatched = (each.rates([1] * len(each.steps), 5) for each in contenders)
    rounds = [round(plain / own, 3) for own, plain in zip(watched, unwatched, strict=True)]
    return {"cost_by_round": rounds, "ratios": {"step_time_watched": median(rounds)}}


def endurance(folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """Rank 1 is killed and stopped in turn, from outside. Any other alarm is false."""
    run, settings = folder / "run", ENDLESS | {"checkpoint.every_steps": 75, "watchdog.timeout_s": DEADLINE_S}
    with psutil.Popen(train_command(run, "tiny", settings, ranks=2)) as job:
        try:
            while not lines(run / "metrics.jsonl") and job.poll() is None:
                time.sleep(0.1)
            started = time.time()
            for period, number in zip(range(arguments.periods), cycle((signal.SIGKILL, signal.SIGSTOP)), strict=False):
                time.sleep(started + (period + 0.5) * FAULT_EVERY_S - time.time())
                *_, rank = (each for each in job.children(recursive=True) if "--local_rank=1" in each.cmdline())
                rank.send_signal(number)
            time.sleep(started + arguments.periods * FAULT_EVERY_S - time.time())
            steps, seconds = lines(run / "metrics.jsonl"), time.time() - started
        finally:
            job.terminate()
    alarms = [each for each in lines(run / "events.jsonl") if each["kind"] in ALARMS]
    injected = [each for each in alarms if (each["kind"], each["rank"]) in (("crash", 1), ("hang", 1))][
        : arguments.periods
    ]
    useful_s = sum(step["tokens"] / step["tokens_per_s"] for step in steps[1:])
    return {
        "steps": len(steps),
        "spikes_traced_to_data": sum(each["kind"] == "spike" for each in lines(run / "events.jsonl")),
        "injected_and_named": len(injected),
        "false_alarms": [each["message"] for each in alarms if each not in injected],
        "ratios": {"effective_time": round(useful_s / seconds, 3)},
    }


def clean(folder: Path, _: argparse.Namespace) -> dict[str, Any]:
    """With the default settings, so the deadlines are learned."""
    run = folder / "run"
    subprocess.run(train_command(run, "tiny", {"train.max_steps": CLEAN_STEPS}, ranks=2), check=True)
    alarms = [each["message"] for each in lines(run / "events.jsonl") if each["kind"] in ALARMS]
    return {"clean": {"steps": len(lines(run / "metrics.jsonl")), "false_alarms": alarms}}


def main() -> None:
    parts = {part.__name__: part for part in (drills, replayed, cost, endurance, clean)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--periods", type=int, default=2, help="of five minutes, each with one fault")
    parser.add_argument("--cost-s", type=float, default=360, help="how long to compare step times")
    parser.add_argument("--out", type=Path, help="a new folder that keeps the runs")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    arguments = parser.parse_args()

    result, ratios = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts:
            (folder := (arguments.out or Path(scratch)) / name).mkdir(parents=True)
            print(figures := parts[name](folder, arguments), file=sys.stderr)
            ratios |= figures.pop("ratios", {})
            result |= figures
    print(json.dumps(result | {"ratios": ratios}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
