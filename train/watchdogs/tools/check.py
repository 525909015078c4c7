"""`cluster check`: compare each rank's speed, link and canary with its peers and with a saved baseline."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from rich.table import Table

from pangu_dialogue.console import warn_once
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.folders import FolderKind
from pangu_dialogue.train.launcher.launch import RESULT_PREFIX, run_measurement
from pangu_dialogue.train.launcher.placement import Placement
from pangu_dialogue.train.launcher.retest import MIN_SPEED_RATIO
from pangu_dialogue.train.watchdogs.corruption.verdict import find_outliers
from pangu_dialogue.train.watchdogs.straggler.verdict import behind_slow_links

CLUSTER_CHECK = FolderKind("cluster check", "report.json")
Device = Mapping[str, Any]


def check_cluster(
    placement: Placement, baseline: Path | None, out: Path | None, *, overwrite: bool = False
) -> list[dict[str, Any]]:
    """Launch this file on all ranks. Returns each rank's measurements, with a list of its `problems`."""
    earlier = CLUSTER_CHECK.read_manifest(baseline) if baseline else {"devices": []}
    if earlier is None:
        raise ConfigError(f"--baseline {baseline}: no cluster check is saved here. Give the --out of an earlier one.")
    slots = list(map(str, placement.slots))
    if out:
        CLUSTER_CHECK.check_replaceable(out, slots, overwrite=overwrite)
    devices = [
        device | {"slot": slot}
        for device, slot in zip(run_measurement(Path(__file__), [], placement), slots, strict=True)
    ]
    by_slot = {device["slot"]: device for device in earlier["devices"]}
    for rank, device in enumerate(devices):
        device["problems"] = list(problems_of(rank, devices, by_slot.get(device["slot"])))
    if out:
        with CLUSTER_CHECK.create(out, slots, overwrite=overwrite) as staging:
            CLUSTER_CHECK.write_manifest(staging, {"devices": devices})
    return devices


def _dtype_of(baseline: Device, tested: Device) -> object:
    """Old baselines have no dtype. They used fp32 on a CPU (whose kind contains ` × `), and today's dtype on a GPU."""
    return baseline.get("dtype", "float32" if " × " in baseline["kind"] else tested.get("dtype"))


def problems_of(rank: int, devices: Sequence[Device], earlier: Device | None) -> Iterator[str]:
    tested = devices[rank]
    peers = [device for other, device in enumerate(devices) if other != rank and device["kind"] == tested["kind"]]
    if peers and (share := tested["flops_per_s"] / median(peer["flops_per_s"] for peer in peers)) < MIN_SPEED_RATIO:
        yield f"{share:.0%} of its peers' speed"
    same_kind = [tested, *peers]
    if {0, None} & set(find_outliers([device["canary"] for device in same_kind], [""] * len(same_kind))):
        yield "its canary differs from its peers'"
    links = [device["link_bytes_per_s"] for device in devices]
    if len(devices) > 1 and rank in behind_slow_links(links, [str(device["node"]) for device in devices]):
        yield "a slow link"
    if earlier and (dtype := _dtype_of(earlier, tested)) != tested.get("dtype"):
        warn_once(f"The baseline is in {dtype} and this check in {tested.get('dtype')}. Save a new baseline.")
    elif earlier and earlier["kind"] == tested["kind"]:
        if (share := tested["flops_per_s"] / earlier["flops_per_s"]) < MIN_SPEED_RATIO:
            yield f"{share:.0%} of its baseline speed"
        if tested["canary"] != earlier["canary"]:
            yield "its canary differs from its baseline"
        if links[rank] and earlier["link_bytes_per_s"] and links[rank] < earlier["link_bytes_per_s"] / 2:
            yield f"{links[rank] / earlier['link_bytes_per_s']:.0%} of its baseline link speed"


def device_table(devices: Sequence[Device]) -> Table:
    table = Table("Rank", "Slot", "GFLOP/s", "MB/s to the next", "Canary", "Finding", box=None)
    for rank, device in enumerate(devices):
        link = f"{device['link_bytes_per_s'] / 1e6:,.0f}" if device["link_bytes_per_s"] else ""
        figures = (f"{device['flops_per_s'] / 1e9:,.0f}", link, f"{device['canary']:08x}")
        table.add_row(str(rank), device["slot"], *figures, "; ".join(device["problems"]) or "sound")
    return table


def _measure_this_rank() -> None:
    from pangu_dialogue.train.backend.ranks import Rank, settle_on_cpu_without_cuda

    settle_on_cpu_without_cuda()
    from pangu_dialogue.train.backend.precision import DTYPES, fastest_precision
    from pangu_dialogue.train.backend.probes import describe_device, link_speeds, sensors
    from pangu_dialogue.train.backend.process_group import joined_job

    with joined_job(Rank.from_environment()) as job:
        # The best of several rounds, so that a brief disturbance does not make a device look slow.
        rounds = [describe_device(job.device, DTYPES[fastest_precision(job.device)]) for _ in range(10)]
        local = (
            max(rounds, key=lambda measured: measured["flops_per_s"]) | {"node": job.rank.node} | sensors(job.device)
        )
        speeds = link_speeds(job)
        devices = job.share(local | {"link_bytes_per_s": round(speeds[job.rank.index]) if speeds else None})
        if job.rank.is_leader:
            print(RESULT_PREFIX + json.dumps(devices), flush=True)


if __name__ == "__main__":
    _measure_this_rank()
