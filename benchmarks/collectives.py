"""OptCC, the tuner and the simulator, on five real ranks in network namespaces with shaped links. It needs root."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from runs import lines, train_command

from pangu_dialogue.console import user_errors_exit
from pangu_dialogue.train.collectives.algorithms import ring
from pangu_dialogue.train.collectives.optcc import MAX_SEGMENTS, lower_bound, optcc
from pangu_dialogue.train.collectives.timing import Links, schedule_seconds
from pangu_dialogue.train.launcher.launch import free_port
from pangu_dialogue.train.launcher.network_namespaces import VirtualHosts, virtual_hosts

RANKS, SLOW_RANK, MEGABITS = 5, 2, 100
PARTS = ("simulated", "optcc", "tuning", "calibration", "training")
# The 2.6B model's gradients in fp32, on links of 200 Gbit/s.
GRADIENTS, BYTES_PER_S, LATENCY_S = 2_625_295_360, 25e9, 2e-6


def simulated() -> dict[str, Any]:
    found = {}
    for ranks in (64, 256):
        healthy, slow = (Links([BYTES_PER_S / own] + [BYTES_PER_S] * (ranks - 1), LATENCY_S) for own in (1, 2))
        healthy_s = schedule_seconds(ring(ranks, 0, GRADIENTS), healthy, 4)
        schedules = {"ring": ring(ranks, 0, GRADIENTS), "optcc": optcc(ranks, [0], 2, 0, GRADIENTS, MAX_SEGMENTS)}
        found[ranks] = {name: schedule_seconds(own, slow, 4) / healthy_s for name, own in schedules.items()}
        found[ranks]["bound"] = lower_bound(ranks, 2)
    return found


def on_ranks(hosts: VirtualHosts, parts: list[str], folder: Path) -> dict[str, Any]:
    shared = {"MASTER_ADDR": hosts.addresses[0], "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(RANKS)}
    shared |= {"LOCAL_RANK": "0", "LOCAL_SIZE": "1", "OMP_NUM_THREADS": "1", **hosts.variables}
    task = json.dumps([parts, str(folder), hosts.names, hosts.switch, SLOW_RANK, MEGABITS])
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, sys.executable, Path(__file__).with_name("collectives_rank.py"), task],
            env=os.environ | shared | {"RANK": str(rank), "CROSS_RANK": str(rank)},
            stdout=sys.stderr,
        )
        for rank, host in enumerate(hosts.names)
    ]
    try:
        if ranks[0].wait():
            sys.exit("The ranks have failed.")
    finally:
        for rank in ranks:
            rank.kill()
    return json.loads((folder / "result.json").read_bytes())


def training(hosts: VirtualHosts, folder: Path) -> dict[str, Any]:
    """One DeepSpeed run, whose link is slowed and healed while it goes on."""
    run, settings = folder / "run", {"train.max_steps": 36, "train.batch_tokens": 640, "model.dropout": 0}
    settings |= {
        "train.warmup_steps": 10,
        "train.sample_replies": 0,
        "train.valid_tokens": 640,
        "train.precision": "fp32",
    }
    command = train_command(run, "tiny", settings | {"collectives.optcc": True, "collectives.probe_every_steps": 8})

    def wait_until(is_true: Callable[[], object]) -> None:
        while not is_true():
            if job.poll() is not None:
                sys.exit("The run has ended too early.")
            time.sleep(0.02)

    def switches() -> list[int]:
        return [event["step"] for event in lines(run / "events.jsonl") if event["kind"] == "collectives"]

    with subprocess.Popen([*command, f"--hostfile={hosts.hostfile}"], env=os.environ | hosts.variables) as job:
        wait_until(lambda: len(lines(run / "metrics.jsonl")) >= 8)
        hosts.limit(SLOW_RANK, MEGABITS / 2)
        wait_until(lambda: switches() and len(lines(run / "metrics.jsonl")) >= switches()[0] + 7)
        hosts.limit(SLOW_RANK, MEGABITS)
    (on, off), metrics = switches(), lines(run / "metrics.jsonl")
    step_s = {line["step"]: line["tokens"] / line["tokens_per_s"] for line in metrics}
    edges = {
        "healthy": (2, 9),
        "slow_link": (9, on + 1),
        "with_optcc": (on + 1, on + 8),
        "healed": (off + 1, len(metrics) + 1),
    }
    subprocess.run(train_command(folder / "plain", "tiny", settings, RANKS), check=True)
    plain = lines(folder / "plain/metrics.jsonl")
    return {
        "step_s": {name: median(step_s[step] for step in range(*own)) for name, own in edges.items()},
        # A step's own time leaves out the link test that follows it.
        "link_test_s": metrics[on + 7]["time"] - metrics[on + 6]["time"] - step_s[on + 8],
        "slowed_after_step": 8,
        "switched_after_steps": [on, off],
        "loss_differences": [float(f"{a['loss'] - b['loss']:.2g}") for a, b in zip(metrics, plain, strict=True)],
    }


def ratios(found: dict[str, Any]) -> dict[str, float]:
    own = {}
    if "simulated" in found:
        own["optcc_simulated"] = max(each["optcc"] for each in found["simulated"].values())
    if times := found.get("optcc"):
        healthy_s = min(times["healthy_back_end_s"], times["healthy_ring_s"])
        own |= {f"{name}_over_healthy": times[f"slow_{name}_s"] / healthy_s for name in ("optcc", "ring", "back_end")}
    if "tuning" in found:
        sizes = [each for links in found["tuning"].values() for each in links["sizes"].values()]
        own |= {
            f"tuned_over_{name}": max(each["tuned_s"] / each[f"{name}_s"] for each in sizes)
            for name in ("best", "default")
        }
    if "calibration" in found:
        own["simulated_over_measured"] = max(found["calibration"].values(), key=lambda ratio: abs(ratio - 1))
    if "training" in found:
        own["optcc_step_over_slow_step"] = (
            found["training"]["step_s"]["with_optcc"] / found["training"]["step_s"]["slow_link"]
        )
    return {name: round(ratio, 3) for name, ratio in own.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()

    found = {"simulated": simulated()} if "simulated" in arguments.only else {}
    if set(arguments.only) - {"simulated"}:
        with user_errors_exit(), tempfile.TemporaryDirectory() as scratch, virtual_hosts(Path(scratch), RANKS) as hosts:
            for host in range(RANKS):
                hosts.limit(host, MEGABITS)
            if parts := [part for part in PARTS[1:-1] if part in arguments.only]:
                found |= on_ranks(hosts, parts, Path(scratch))
            if "training" in arguments.only:
                found["training"] = training(hosts, Path(scratch))
    print(json.dumps(found | {"ratios": ratios(found)}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
