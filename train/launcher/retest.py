"""After a fault, test the suspect device alone, in a new process on its host."""

import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

from pangu_dialogue.train.launcher.launch import is_reachable, on_host
from pangu_dialogue.train.launcher.placement import Slot
from pangu_dialogue.train.run.journal import Entry

RETEST_COMMAND = (sys.executable, "-P", "-m", "pangu_dialogue.train.launcher.retest")
# A device that has less than this share of its peers' speed is slow.
MIN_SPEED_RATIO = 0.75
# The launcher needs ssh on every host, so no firewall blocks this port.
_SSH_PORT = 22
_TIMEOUT_S, _CANARY_RUNS, _SSH_FAILED = 180, 20, 255


class RetestResult(NamedTuple):
    is_healthy: bool
    finding: str
    whole_host: bool = False


def retest(
    command: Sequence[str], slot: Slot, rank: int, start: Entry | None, check_speed: bool, variables: Mapping[str, str]
) -> RetestResult:
    """`start` is the `start` or `resume` event that lists the devices, or None if the attempt failed before it."""
    recorded = start["devices"][rank] if start else {}
    is_remote = start and recorded["node"] != start["devices"][0]["node"]
    request = {"slot": slot, "first_host": start["first_host"] if start and is_remote else None}
    command = on_host(
        slot.host, [*command, json.dumps(request | {key: recorded.get(key) for key in ("threads", "dtype")})]
    )
    try:
        test = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_S,
            env=os.environ | variables,
        )
    except subprocess.TimeoutExpired:
        return RetestResult(False, f"did not finish in {_TIMEOUT_S} s")
    if test.returncode:
        error = (test.stderr.strip().splitlines() or [f"status {test.returncode}"])[-1]
        return RetestResult(False, f"failed ({error:.200})", whole_host=test.returncode == _SSH_FAILED)
    return judge_retest(json.loads(test.stdout.splitlines()[-1]), start["devices"] if start else [], check_speed)


def judge_retest(measured: Mapping[str, Any], devices: Sequence[Mapping[str, Any]], check_speed: bool) -> RetestResult:
    """Compare the suspect's new measurements with those that all devices had when the attempt started."""
    if not measured["reaches_first_host"]:
        return RetestResult(False, "cannot reach the first host", whole_host=True)
    same_kind = [device for device in devices if device["kind"] == measured["kind"]]
    counts = Counter(device["canary"] for device in same_kind)
    accepted = {result for result, count in counts.items() if count == max(counts.values())}
    if len(set(measured["canaries"])) > 1 or (accepted and measured["canaries"][0] not in accepted):
        return RetestResult(False, "miscalculates")
    if check_speed and devices:
        share = measured["flops_per_s"] / median(device["flops_per_s"] for device in devices)
        if share < MIN_SPEED_RATIO:
            return RetestResult(False, f"has only {share:.0%} of the usual speed")
    return RetestResult(True, "is sound")


def measure(request: Mapping[str, Any]) -> dict[str, Any]:
    """Runs in the test process, on the suspect's host."""
    if request["first_host"] and not is_reachable(request["first_host"], _SSH_PORT):
        return {"reaches_first_host": False}
    os.environ["CUDA_VISIBLE_DEVICES"] = str(request["slot"][1])
    import torch

    from pangu_dialogue.train.backend import probes

    if request["threads"]:
        torch.set_num_threads(request["threads"])
    device, dtype = (
        torch.device("cuda" if torch.cuda.is_available() else "cpu"),
        getattr(torch, request["dtype"] or "float32"),
    )
    canaries = [probes.canary(device, dtype) for _ in range(_CANARY_RUNS)]
    return probes.describe_device(device, dtype) | {"reaches_first_host": True, "canaries": canaries}


if __name__ == "__main__":
    print(json.dumps(measure(json.loads(sys.argv[-1]))))
