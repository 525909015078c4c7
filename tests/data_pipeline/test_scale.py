"""Real worker processes, a real Ray cluster, and a real kill."""

import os
import random
import resource
import subprocess
import sys
import time

import psutil
import pytest


@pytest.fixture(scope="module")
def corpus(tmp_path_factory, starter_dialogues):
    """Six shards, with duplicates that lie in different ones."""
    rng = random.Random(0)
    turns = [turn for dialogue in starter_dialogues[:60] for turn in dialogue.turns]
    path = tmp_path_factory.mktemp("large") / "large.txt"
    path.write_text("".join(f"{rng.choice(turns)}\t{rng.choice(turns)}[泪]\n" for _ in range(105_000)))
    return path


def command(corpus, out, *options):
    return [
        sys.executable,
        "-m",
        "pangu_dialogue",
        "data",
        "clean",
        corpus,
        "--out",
        out,
        "--rules=social",
        "--holdout",
        "0.01",
        *options,
    ]


def run(corpus, out, *options, **environment):
    job = subprocess.run(command(corpus, out, *options), env=os.environ | environment, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    return job.stderr


def contents(folder):
    """Without the hidden list of checksums, which depends on where the folder is."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture(scope="module")
def by_one_worker(corpus):
    run(corpus, corpus.parent / "one", "--workers", "1")
    return contents(corpus.parent / "one")


def test_ray_writes_the_same_bytes(corpus, by_one_worker, tmp_path):
    run(corpus, tmp_path / "out", "--executor", "ray", "--workers", "2", HOME=str(tmp_path))
    assert contents(tmp_path / "out") == by_one_worker


def test_killed_run_leaves_no_output_or_worker_and_resumes_to_the_same_bytes(corpus, by_one_worker, tmp_path):
    with subprocess.Popen(command(corpus, tmp_path / "out", "--workers", "2")) as job:
        while not (finished := list(tmp_path.glob(".out.shards/*/*.prepared.json"))):
            assert job.poll() is None
            time.sleep(0.01)
        workers = psutil.Process(job.pid).children()
        job.kill()
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert workers and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert not (tmp_path / "out").exists()

    # A link shares the file's identity, so it shows afterwards whether the shard was written again.
    os.link(finished[0], tmp_path / "witness")
    with subprocess.Popen(command(corpus, tmp_path / "out", "--workers", "3")) as job:
        while not list(tmp_path.glob(".out.shards/*/*.counted.json")):
            assert job.poll() is None
            time.sleep(0.01)
        assert finished[0].samefile(tmp_path / "witness")
    assert contents(tmp_path / "out") == by_one_worker
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "witness"]


def test_shards_of_a_changed_input_are_not_reused(clean, cli, write, tmp_path, monkeypatch):
    corpus = write("a.jsonl", [["旧的问题", "旧的回答"]])
    with monkeypatch.context() as patch:
        patch.setattr("pangu_dialogue.data_pipeline.cleaning.pipeline.write_report", lambda *_: open("/", "w"))  # noqa: PTH123, SIM115
        assert cli("data", "clean", corpus, "--out", tmp_path / "clean").status == 2
    assert list(tmp_path.glob(".clean.shards/*/*.prepared.json"))
    assert clean(write("a.jsonl", [["新的问题", "新的回答"]])).turns() == [["新的问题", "新的回答"]]


def test_full_disk_names_the_folder_and_the_same_command_resumes(corpus, by_one_worker, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, 2**23))

    arguments = command(corpus, tmp_path / "out", "--workers", "2")
    job = subprocess.run(arguments, preexec_fn=limit_file_size, capture_output=True, text=True)
    assert job.returncode == 2 and f"{tmp_path / 'out'}: there is no room" in job.stderr and "resumes" in job.stderr
    assert "Resuming with 6 finished shards" in run(corpus, tmp_path / "out")
    assert contents(tmp_path / "out") == by_one_worker
