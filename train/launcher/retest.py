"""Test one device alone, in a process of its own on its own host."""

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
SLOW_SHARE = 0.75
# The launcher needs ssh on every host, so no firewall hides this port.
_SSH_PORT = 22
_TIMEOUT_S, _CANARIES, _SSH_FAILED = 180, 20, 255


class Retest(NamedTuple):
    is_sound: bool
    finding: str
    whole_host: bool = False


def retest(
    command: Sequence[str], slot: Slot, rank: int, start: Entry | None, for_speed: bool, variables: Mapping[str, str]
) -> Retest:
    """`start` is the event in which the attempt recorded its devices, if it got that far."""
    own = start["devices"][rank] if start else {}
    is_away = start and own["node"] != start["devices"][0]["node"]
    request = {"slot": slot, "first_host": start["first_host"] if start and is_away else None}
    command = on_host(slot.host, [*command, json.dumps(request | {key: own.get(key) for key in ("threads", "dtype")})])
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
        return Retest(False, f"did not finish in {_TIMEOUT_S} s")
    if test.returncode:
        error = (test.stderr.strip().splitlines() or [f"status {test.returncode}"])[-1]
        return Retest(False, f"failed ({error:.200})", whole_host=test.returncode == _SSH_FAILED)
    return judge_retest(json.loads(test.stdout.splitlines()[-1]), start["devices"] if start else [], for_speed)


def judge_retest(measured: Mapping[str, Any], devices: Sequence[Mapping[str, Any]], for_speed: bool) -> Retest:
    if not measured["reaches_first_host"]:
        return Retest(False, "cannot reach the first host", whole_host=True)
    like = [device for device in devices if device["kind"] == measured["kind"]]
    counts = Counter(device["canary"] for device in like)
    accepted = {result for result, count in counts.items() if count == max(counts.values())}
    if len(set(measured["canaries"])) > 1 or (accepted and measured["canaries"][0] not in accepted):
        return Retest(False, "miscalculates")
    if for_speed and devices:
        share = measured["flops_per_s"] / median(device["flops_per_s"] for device in devices)
        if share < SLOW_SHARE:
            return Retest(False, f"has only {share:.0%} of the usual speed")
    return Retest(True, "is sound")


def measure(request: Mapping[str, Any]) -> dict[str, Any]:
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
    canaries = [probes.canary(device, dtype) for _ in range(_CANARIES)]
    return probes.describe_device(device, dtype) | {"reaches_first_host": True, "canaries": canaries}


if __name__ == "__main__":
    print(json.dumps(measure(json.loads(sys.argv[-1]))))
