"""Two hosts, as network namespaces that the test makes and joins with a cable."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from pangu_dialogue.train.launcher.launch import MAIN_SCRIPT


def test_hostfile_run_follows_the_curve_of_one_host(hosts, finished_run, run):
    run.path = run.path.with_name("a run; $(of) 100%n")
    command = [sys.executable, "-m", "pangu_dialogue", "train", f"--hostfile={hosts.hostfile}"]
    command += run.arguments("train.zero_stage=2")
    job = subprocess.run(command, env=os.environ | hosts.variables, capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr
    assert [device["node"] for device in run.lines("events")[0]["devices"]] == [0, 1]
    assert run.losses() == pytest.approx(finished_run.losses(), abs=2e-3)


def test_hosts_started_one_by_one_are_told_if_they_share_no_folder(hosts, run, tmp_path):
    """As under Slurm. A relative output_dir in two working directories stands for two disks."""
    launcher = [
        Path(sys.executable).with_name("deepspeed"),
        "--no_ssh",
        f"--hostfile={hosts.hostfile}",
        f"--master_addr={hosts.addresses[0]}",
    ]
    jobs = []
    for index, host in enumerate(hosts.names):
        (disk := tmp_path / host).mkdir()
        command = [
            "ip",
            "netns",
            "exec",
            host,
            *launcher,
            f"--node_rank={index}",
            MAIN_SCRIPT,
            *run.arguments("output_dir=run"),
        ]
        jobs.append(subprocess.Popen(command, cwd=disk, stderr=subprocess.PIPE, text=True))
    said = [job.communicate(timeout=300)[1] for job in jobs]
    assert [job.returncode for job in jobs] == [2, 2], said
    assert "On rank 1:" in said[0] and "a file system that all hosts share" in said[0]
