"""Ctrl-C and a failing disk, with real processes and signals."""

import errno
import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from pangu_dialogue.data_pipeline.readers.sources import SourceFile

STUCK_SHARDS = """
import sys, time
from pathlib import Path
from pangu_dialogue.data_pipeline.cleaning.executors.pools import ExecutorKind, open_executor

def shard(number):
    Path(sys.argv[1], f"{number}.started").touch()
    time.sleep(600)

if __name__ == "__main__":
    with open_executor(ExecutorKind.LOCAL, 2) as executor:
        list(executor.map(shard, [(number,) for number in range(9)]))
"""


@contextmanager
def in_own_terminal(*arguments):
    """Ctrl-C goes to a whole process group, so the job gets one to itself."""
    with subprocess.Popen(
        [sys.executable, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # Tests that run in the background would pass on that they ignore it.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        try:
            yield job
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def interrupt_twice(job, once):
    while not once():
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.01)
    workers = psutil.Process(job.pid).children()
    os.killpg(job.pid, signal.SIGINT)
    assert any("The same command resumes" in line for line in job.stderr)
    os.killpg(job.pid, signal.SIGINT)
    assert job.wait(timeout=60) in (130, -signal.SIGINT)
    # The pipe closes only when every worker has gone.
    job.communicate(timeout=60)
    assert len(workers) >= 2


def test_second_interrupt_does_not_wait_for_the_workers(write, tmp_path):
    with in_own_terminal(write("job.py", STUCK_SHARDS), tmp_path) as job:
        interrupt_twice(job, once=lambda: len(list(tmp_path.glob("*.started"))) == 2)


@pytest.fixture
def clean_command(write, tmp_path, starter_dialogues):
    rng = random.Random(0)
    turns = [turn for dialogue in starter_dialogues[:60] for turn in dialogue.turns]
    corpus = write("large.txt", "".join(f"{rng.choice(turns)}\t{rng.choice(turns)}\n" for _ in range(65_000)))
    return ["data", "clean", corpus, "--out", tmp_path / "out", "--rules", "none", "--workers"]


def test_cleaning_resumes_after_two_interrupts(cli, clean_command, turns, tmp_path):
    with in_own_terminal("-m", "pangu_dialogue", *clean_command, "2") as job:
        interrupt_twice(job, once=lambda: any(tmp_path.glob(".out.shards/*/*.prepared.json")))
    assert not (tmp_path / "out").exists()
    again = cli(*clean_command, 1)
    assert again.status == 0 and "Resuming with" in again.err
    assert turns(tmp_path / "out") == turns(tmp_path / "large.txt")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["large.txt", "out"]


def test_write_that_fails_in_a_worker_names_the_folder(clean_command, tmp_path):
    job = subprocess.run(
        [sys.executable, "-m", "pangu_dialogue", *clean_command, "2"],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16)),
    )
    assert job.returncode == 2 and f"{tmp_path / 'out'}: there is no room" in job.stderr and "Errno" not in job.stderr


def test_other_errors_of_the_system_name_their_path(cli, write, tmp_path):
    corpus = write("a.jsonl", [["你好", "你好呀"]])
    cli("data", "clean", corpus, "--out", write("file", "") / "out").fails_with(f"Error: {tmp_path / 'file'}")
    with pytest.raises(OSError) as failure, SourceFile(corpus).open():
        raise OSError(errno.EIO, "Input/output error")
    assert failure.value.filename == str(corpus)
