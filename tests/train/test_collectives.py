"""Schedules, tuning and OptCC on real processes."""

import json
import os
import subprocess
import sys
import time

import pytest

from pangu_dialogue.train.launcher.launch import free_port

RANK = """
import sys, torch
from functools import partial
from torch import distributed
from pangu_dialogue.train.collectives.algorithms import ALGORITHMS
from pangu_dialogue.train.collectives.executor import Program
from pangu_dialogue.train.collectives.optcc import optcc, optcc_on_servers
from pangu_dialogue.train.collectives.schedule import in_chunks

def work(rank, ranks=6, length=50_001):
    distributed.init_process_group("gloo", f"tcp://127.0.0.1:{sys.argv[1]}", rank=rank, world_size=ranks)
    schedules = [in_chunks(partial(build, ranks), length, 9000, 4) for build in ALGORITHMS.values()]
    schedules += [optcc(ranks, slow, 1.4, 0, length, 6) for slow in ([3], [0, 4])]
    schedules.append(optcc_on_servers([[0, 1], [2, 3], [4, 5]], [1], 2, length, 6))
    local = torch.randn(length, generator=torch.Generator().manual_seed(rank))
    distributed.all_reduce(true := local.double())
    for program in (Program(schedule, rank) for schedule in schedules):
        for run in (program, program.run_in_groups):
            run(vector := local.clone())
            distributed.broadcast(leaders := vector.clone(), 0)
            assert torch.equal(vector, leaders) and torch.allclose(vector.double(), true, atol=1e-5)

torch.multiprocessing.start_processes(work, nprocs=6, start_method="fork")
"""


def test_real_ranks_end_with_the_same_bits_as_each_other_and_the_back_ends_sum():
    command, variables = [sys.executable, "-c", RANK, str(free_port())], {"GLOO_SOCKET_IFNAME": "lo"}
    job = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=200)
    assert job.returncode == 0, job.stderr


def told(run):
    return [event for event in run.lines("events") if event["kind"] == "collectives"]


def test_tuned_run_has_the_ordinary_losses_and_leaves_its_table_for_the_next(
    two_ranks, finished_run, new_run, tmp_path
):
    tuning = ["collectives.tune=true", "train.zero_stage=2"]
    cache = {"XDG_CACHE_HOME": str(tmp_path)}
    first = two_ranks.train(new_run(), *tuning, environment=cache)
    assert first.losses() == pytest.approx(finished_run.losses(), abs=2e-3)
    (path,) = tmp_path.rglob("table.json")
    table = json.loads(path.read_text())
    (entry,) = table["entries"]  # The gradients, and none of the checkpoints' sums.
    assert (entry["collective"], entry["size"], entry["on_trial"]) == ("all_reduce", 2**19, None)
    entry["settled"] = ["ring", [2**16, 2]]
    path.write_text(json.dumps(table))
    events = told(two_ranks.train(new_run(), *tuning, "train.max_steps=12", environment=cache))
    assert [(event["step"], "settled on" in event["message"]) for event in events] == [(11, True)]


def test_run_says_at_its_start_why_optcc_cannot_be_used(two_ranks, run):
    said = two_ranks.train(run, "collectives.optcc=true", "train.zero_stage=3", "train.max_steps=1").said
    assert "collectives.optcc does nothing here, because ZeRO-3" in said


@pytest.mark.parametrize("hosts", [3], indirect=True)
def test_ranks_switch_to_optcc_and_back_without_a_restart(hosts, finished_run, run, tmp_path):
    def wait_until(is_true):
        deadline = time.monotonic() + 300
        while not is_true():
            assert job.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)

    for host in range(3):
        hosts.limit(host, 200)
    command = [sys.executable, "-m", "pangu_dialogue", "train", f"--hostfile={hosts.hostfile}"]
    command += run.arguments("collectives.optcc=true", "collectives.probe_every_steps=5", "train.zero_stage=1")
    with (log := tmp_path / "log").open("w") as file:
        job = subprocess.Popen(command, env=os.environ | hosts.variables, stderr=file)
    try:
        wait_until(lambda: len(run.losses()) >= 8)
        hosts.limit(1, 50)
        wait_until(lambda: told(run) and len(run.losses()) > told(run)[-1]["step"] + 1)
        hosts.limit(1, 200)
        assert job.wait(300) == 0, log.read_text()
    finally:
        job.terminate()
    assert (told(run)[0]["slow_ranks"], told(run)[-1]["optcc"]) == ([1], False)
    assert any(line.get("optcc_all_reduces") for line in run.lines("metrics"))
    assert "restart" not in {event["kind"] for event in run.lines("events")}
    assert run.losses() == pytest.approx(finished_run.losses(), abs=2e-3)
