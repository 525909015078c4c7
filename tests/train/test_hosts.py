"""Two hosts, as network namespaces that the test makes and joins with a cable."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pangu_dialogue.train.launch import MAIN_SCRIPT

ADDRESSES = ("10.213.0.1", "10.213.0.2")
# Like ssh, this hands its words to a shell on the named host.
SSH = """#!/bin/sh
until [ "${1#pangu-}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec "$host" sh -c "$*"
"""


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def hosts():
    names = [f"pangu-{os.getpid()}-{index}" for index in range(2)]
    try:
        ip("netns", "add", names[0])
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("network namespaces need Linux, iproute2 and root")
    try:
        ip("netns", "add", names[1])
        ip("link", "add", "cable", "netns", names[0], "type", "veth", "peer", "cable", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                ip("-n", name, "link", "set", device, "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.fixture
def hostfile(hosts, write):
    return write("hostfile", "".join(f"{name} slots=1\n" for name in hosts))


@pytest.mark.skipif(not shutil.which("pdsh"), reason="DeepSpeed reaches other hosts through pdsh")
def test_hostfile_run_follows_the_curve_of_one_host(hosts, hostfile, finished_run, run, write):
    ssh = write("bin/ssh", SSH)
    ssh.chmod(0o755)
    run.path = run.path.with_name("a run; $(of) 100%n")
    command = [
        sys.executable,
        "-m",
        "pangu_dialogue",
        "train",
        f"--hostfile={hostfile}",
        *run.arguments("train.zero_stage=2"),
    ]
    environment = os.environ | {"PATH": f"{ssh.parent}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    job = subprocess.run(
        ["ip", "netns", "exec", hosts[0], *command], env=environment, capture_output=True, text=True, timeout=300
    )
    assert job.returncode == 0, job.stderr
    assert run.lines("events")[0]["ranks"] == 2
    assert run.losses() == pytest.approx(finished_run.losses(), abs=2e-3)
    assert int(ip("netns", "exec", hosts[1], "cat", "/sys/class/net/cable/statistics/tx_bytes")) > 60 * 100_000


def test_hosts_started_one_by_one_are_told_if_they_share_no_folder(hosts, hostfile, run, tmp_path):
    """As under Slurm. A relative output_dir in two working directories stands for two disks."""
    launcher = [
        Path(sys.executable).with_name("deepspeed"),
        "--no_ssh",
        f"--hostfile={hostfile}",
        f"--master_addr={ADDRESSES[0]}",
    ]
    jobs = []
    for index, host in enumerate(hosts):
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
