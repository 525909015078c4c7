"""Real DeepSpeed processes, started as a user starts them."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pangu_dialogue import Chatbot
from pangu_dialogue.model.folder import read_lineage
from pangu_dialogue.train.checkpoints import saved_checkpoints
from pangu_dialogue.train.launch import MAIN_SCRIPT, free_port, launcher_command

STEPS = 60
SMALL = [
    *("model.width=32", "model.layers=2", "model.context_tokens=64", "tokenizer.vocab_size=2000"),
    *("train.batch_tokens=320", "train.warmup_steps=5", "train.learning_rate=0.01", "train.valid_every_steps=30"),
    *(f"train.max_steps={STEPS}", "checkpoint.every_steps=10", "model.dropout=0"),
]


def command(run, *overrides, ranks=1):
    launcher = [Path(sys.executable).with_name("deepspeed"), f"--num_gpus={ranks}", f"--master_port={free_port()}"]
    return [*launcher, MAIN_SCRIPT, f"output_dir={run}", *SMALL, *overrides]


def train(run, *overrides, ranks=1, status=0):
    job = subprocess.run(command(run, *overrides, ranks=ranks), capture_output=True, text=True, timeout=300)
    assert job.returncode == status, job.stderr
    assert "Traceback" not in job.stderr
    return job.stderr


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def losses(run, key="loss"):
    return [line[key] for line in lines(run / "metrics.jsonl") if key in line]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "one-rank"
    train(run)
    return run


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_run_learns_and_leaves_a_model_that_talks(finished_run):
    assert [line["step"] for line in lines(finished_run / "metrics.jsonl")] == list(range(1, STEPS + 1))
    assert losses(finished_run)[-1] < losses(finished_run)[0] - 1
    halfway, final = losses(finished_run, "valid_loss")
    assert final < halfway
    assert [event["kind"] for event in lines(finished_run / "events.jsonl")] == ["start", "finish"]
    assert sorted(path.name for path in (finished_run / "checkpoints").iterdir()) == ["step-0000050", "step-0000060"]
    assert len(EventAccumulator(str(finished_run / "tensorboard")).Reload().Scalars("loss")) == STEPS
    assert Chatbot.load(finished_run).reply(["你好"], decoding="greedy")


def test_two_ranks_with_zero_and_uneven_accumulation_follow_the_same_curve(finished_run, tmp_path):
    train(tmp_path / "run", "train.zero_stage=2", "train.micro_batch_tokens=64", "watchdog.timeout_s=120", ranks=2)
    for key in ("loss", "valid_loss"):
        assert losses(tmp_path / "run", key) == pytest.approx(losses(finished_run, key), abs=2e-3)


def test_killed_run_resumes_to_the_losses_of_an_unbroken_one(tmp_path):
    settings = ("model.dropout=0.1", "train.zero_stage=1", "train.max_steps=120")
    train(tmp_path / "unbroken", *settings, ranks=2)

    run = tmp_path / "killed"
    with subprocess.Popen(command(run, *settings, ranks=2), stderr=subprocess.DEVNULL) as job:
        while not (run / "checkpoints/step-0000020").exists():
            assert job.poll() is None
            time.sleep(0.02)
        for process in psutil.Process(job.pid).children(recursive=True)[::-1]:
            process.kill()
    assert not (run / "model").exists()

    assert "Resuming after step" in train(run, *settings, ranks=2)
    assert losses(run) == losses(tmp_path / "unbroken")


def test_new_run_builds_on_an_earlier_model(finished_run, tmp_path):
    train(tmp_path / "run", f"init_from={finished_run}", "train.max_steps=2", "model.width=64")
    assert losses(tmp_path / "run")[0] < losses(finished_run)[0] - 1
    assert [stage["steps"] for stage in read_lineage(str(tmp_path / "run/model"))] == [STEPS, 2]


def test_damaged_checkpoint_falls_back_and_resumes_on_other_ranks_under_zero_3(finished_run, run_copy):
    shutil.rmtree(run_copy / "model")
    (run_copy / "checkpoints/step-0000060/state-00000.safetensors").write_bytes(b"cut short")
    settings = ("train.zero_stage=3", "train.offload_optimizer=true", "train.activation_checkpointing=true")
    assert "falls back to step 50" in train(run_copy, *settings, ranks=2)
    assert losses(run_copy) == pytest.approx(losses(finished_run), abs=1e-4)
    ours, theirs = (load_file(run / "model/model.safetensors") for run in (run_copy, finished_run))
    torch.testing.assert_close(ours["transformer.wte.weight"], theirs["transformer.wte.weight"], atol=1e-3, rtol=0)
    assert ours.keys() == theirs.keys()


def test_changed_model_is_refused_once_however_many_ranks(run_copy):
    before = (run_copy / "config.yaml").read_text()
    message = train(run_copy, "model.layers=3", ranks=2, status=2)
    assert message.count("Error:") == 1 and "model.layers=2" in message
    assert (run_copy / "config.yaml").read_text() == before


def test_finished_run_is_left_as_it_is(run_copy):
    before = {name: (run_copy / name).read_text() for name in ("config.yaml", "events.jsonl")}
    assert "already finished" in train(run_copy, "train.learning_rate=0.5")
    assert {name: (run_copy / name).read_text() for name in before} == before


def test_diverged_weights_are_not_saved(tmp_path):
    assert "diverged" in train(tmp_path / "run", "train.learning_rate=1e30", "checkpoint.every_steps=1", status=2)
    assert not list(tmp_path.glob("run/checkpoints/step-*"))


def test_ending_the_train_command_saves_and_ends_its_ranks(tmp_path):
    run = tmp_path / "run"
    settings = ["train.max_steps=100000", "checkpoint.every_steps=100000", "train.zero_stage=3", "train.precision=bf16"]
    arguments = ["train", "--ranks=2", f"output_dir={run}", *SMALL, *settings]
    with psutil.Popen([sys.executable, "-m", "pangu_dialogue", *arguments]) as job:
        while not ((run / "metrics.jsonl").exists() and (run / "metrics.jsonl").stat().st_size):
            assert job.poll() is None
            time.sleep(0.1)
        descendants = job.children(recursive=True)
        job.terminate()
    assert len(descendants) >= 4
    assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in descendants)
    assert lines(run / "events.jsonl")[-1]["kind"] == "stop"
    assert list(saved_checkpoints(run / "checkpoints")) == [len(losses(run))]


def test_ranks_take_the_gpus_that_are_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,6")
    assert "--include=localhost:3,5" in launcher_command([], ranks=2)


def test_script_without_the_launcher_says_how_to_start_it(tmp_path):
    job = subprocess.run([sys.executable, MAIN_SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert job.returncode == 2 and "deepspeed train/main.py" in job.stderr


PROBE = """
import torch
from pangu_dialogue.train.engine import build_engine, join_job
from pangu_dialogue.train.ranks import Rank
from pangu_dialogue.train.run_config import load_run_config
from deepspeed.comm import comm

join_job(Rank(0, 1, 1))
engine = build_engine(torch.nn.Linear(2, 2), load_run_config("tiny", ["watchdog.timeout_s=7"]), 1)
assert comm.cdb.shm_comm_op is None
assert engine.data_parallel_group._get_backend(engine.device).options._timeout.total_seconds() == 7
"""


def test_private_switches_still_take_effect():
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}
    environment = os.environ | rank | {"MASTER_PORT": str(free_port())}
    job = subprocess.run([sys.executable, "-c", PROBE], env=environment, capture_output=True, text=True, timeout=100)
    assert job.returncode == 0, job.stderr
