"""A few faults on real DeepSpeed ranks. benchmarks/faults.py has them all."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest
import torch
import yaml

from pangu_dialogue import PanguDialogueError
from pangu_dialogue.train.backend.precision import DTYPES, fastest_precision
from pangu_dialogue.train.backend.probes import kind_of
from pangu_dialogue.train.launcher import supervisor
from pangu_dialogue.train.launcher.launch import is_alive
from pangu_dialogue.train.launcher.placement import Placement
from pangu_dialogue.train.launcher.rank_parent import RestartHandshake
from pangu_dialogue.train.recipes import decode_config
from pangu_dialogue.train.run.journal import read_lines
from pangu_dialogue.train.watchdogs.tools.drill import run_drills

QUICK = ["model.width=32", "model.layers=2", "tokenizer.vocab_size=2000", "watchdog.timeout_s=4"]
INJECT_PLAN = """
from pangu_dialogue.train.watchdogs.tools import injection
patch.setattr(injection, "setattr", patch.setattr, raising=False)  # So that the faults end with this run.
if job.rank.index == (plan := injection.FaultPlan.from_option({option!r})).rank:
    injection.FaultInjector(plan)
"""
LOG_REPLAYS = """
from pangu_dialogue.train.backend.engine import TrainingEngine
def replay(*arguments, real=TrainingEngine.replay):
    print("<replay>", flush=True)
    return real(*arguments)
patch.setattr(TrainingEngine, "replay", replay)
"""


def test_hang_and_corruption_are_named_and_the_losses_are_those_of_an_unbroken_run(tmp_path, cli):
    before = set(psutil.pids())
    results = run_drills(["mismatch", "nan_gradient"], Placement.of(2, None), tmp_path, QUICK)
    assert [(result["named"], result["recovered"], result["cause"]) for result in results] == [
        (True, True, "mismatch"),
        (True, True, "passing"),
    ]
    left = [process for process in psutil.process_iter(["cmdline"]) if process.pid not in before]
    assert not [process for process in left if str(tmp_path) in " ".join(process.info["cmdline"] or ())]
    run = tmp_path / "passing/run"
    kinds = [event["kind"] for event in read_lines(run / "events.jsonl") if event["kind"] != "spike"]
    assert kinds == ["start", "hang", "restart", "resume", "corruption", "restart", "resume", "finish"]

    with (run / "events.jsonl").open("a") as events:
        print(json.dumps({"time": 2e9, "kind": "error", "rank": 0, "step": 30, "message": "<script>"}), file=events)
    said = cli("cluster", "diagnose", run).out
    assert "Rank 1 called another collective" in said and "Effective training time" in said
    page = (run / "report.html").read_text()
    assert "passing fault" in page and "&lt;script&gt;" in page and "<script>" not in page


def test_restarts_keep_their_launcher_and_are_bounded(run):
    settings = ("train.max_steps=100000", "checkpoint.every_steps=100000", "watchdog.max_restarts=1")
    command, launchers = [sys.executable, "-m", "pangu_dialogue", "train", "--ranks=2", *run.arguments(*settings)], []
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            for starts, number in enumerate((signal.SIGABRT, signal.SIGKILL), start=1):
                while sum(event["kind"] == "start" for event in run.lines("events")) < starts:
                    assert job.poll() is None
                    time.sleep(0.1)
                launchers.append(job.children()[0].pid)
                processes = job.children(recursive=True)
                *_, rank = (process for process in processes if "--local_rank=0" in process.cmdline())
                rank.send_signal(number)
            said = job.communicate(timeout=60)[1]
        finally:
            if job.poll() is None:
                job.terminate()
    assert job.returncode == 3 and "Giving up after 1 restarts" in said
    crashes = [(event["rank"], event["cause"]) for event in run.lines("events") if event["kind"] == "crash"]
    assert crashes == [(0, "aborted"), (0, "signal")] and launchers[0] == launchers[1]
    assert not any(is_alive(process.pid) for process in processes) and not list(run.path.glob(".restart-*"))


def test_host_behind_a_cut_link_is_left_out(tmp_path):
    try:
        (result,) = run_drills(["cut_link"], Placement.of(2, None), tmp_path, QUICK)
    except PanguDialogueError as refusal:
        if "need Linux" not in str(refusal):
            raise
        pytest.skip(str(refusal))
    assert (result["named"], result["recovered"], result["cause"]) == (True, True, "link")
    events = read_lines(tmp_path / "cut_link/run/events.jsonl")
    assert [event["ranks"] for event in events if "ranks" in event] == [2, 1]


@pytest.fixture
def standing_launcher(one_rank, two_ranks, new_run, write, monkeypatch):
    """Has the supervisor run a drill's attempts on the standing ranks, which saves starting DeepSpeed for each."""

    @contextmanager
    def launched(script, arguments, placement, variables):
        encoded_config, plan_option = arguments
        config = decode_config(encoded_config.partition("=")[2])
        run, recipe = new_run(), write("recipe.yaml", yaml.safe_dump(config.model_dump(mode="json")))
        run.path, run.settings = config.output_dir, []
        ranks = {1: one_rank, 2: two_ranks}[len(placement.slots)]
        with ThreadPoolExecutor(1) as pool:
            attempt = pool.submit(ranks.train, run, recipe=recipe, setup=INJECT_PLAN.format(option=plan_option))
            yield SimpleNamespace(poll=lambda: attempt.result().status if attempt.done() else None)

    monkeypatch.setattr(supervisor, "launched", launched)
    monkeypatch.setattr(supervisor, "signal_ranks", lambda *_: None)  # The rank monitors forward a stop request too.
    monkeypatch.setattr(RestartHandshake, "parents_are_ready", lambda *_: False)


@pytest.mark.parametrize(
    ("fault", "cause", "finding"),
    [("bad_device", "canary", "miscalculates"), ("slow_device", "compute", "of the usual speed")],
)
def test_faulty_device_fails_its_retest_and_the_run_finishes_without_it(
    standing_launcher, tmp_path, fault, cause, finding
):
    settings = [*QUICK, "model.context_tokens=64", "train.batch_tokens=256", "train.precision=fp32"]
    settings.append("watchdog.timeout_s=60")
    (result,) = run_drills([fault], Placement.of(2, None), tmp_path / "drill", settings)
    assert (result["named"], result["recovered"], result["cause"]) == (True, True, cause)
    events = read_lines(tmp_path / "drill" / fault / "run/events.jsonl")
    (restart,) = (event for event in events if event["kind"] == "restart")
    assert restart["excluded"] == ["localhost:1"] and finding in restart["message"]
    assert [event["ranks"] for event in events if "ranks" in event] == [2, 1]


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_watching_and_computing_twice_change_no_loss(two_ranks, new_run, stage):
    settings = ("train.max_steps=5", "train.sample_replies=0", "model.dropout=0.1", f"train.zero_stage={stage}")
    settings += ("train.micro_batch_tokens=64",)
    unwatched = two_ranks.train(new_run(), *settings, "watchdog.enabled=false")
    checks = ("watchdog.recompute_every_steps=2", "watchdog.check_every_steps=2")
    watched = two_ranks.train(new_run(), *settings, *checks, setup=LOG_REPLAYS)
    assert watched.said.count("<replay>") == 4  # Steps 2 and 4, on both ranks.
    assert len(watched.losses()) == 5 and watched.losses() == unwatched.losses()
    assert [0 < ratio < 1 for ratio in watched.losses("update_ratio")] == [True] * 5
    assert [line["step"] for line in watched.lines("ranks")] == [1, 2, 3, 4, 5]
    for line in watched.lines("ranks"):
        for key in ("data_s", "compute_s", "communication_s", "work", "gradient_norm"):
            assert len(line[key]) == 2 and min(line[key]) > 0
    assert not (watched.path / ".watch").exists()


def test_job_on_one_host_listens_on_loopback_only(two_ranks, run):
    two_ranks.train(run, "train.max_steps=1")
    listening = [
        socket.laddr.ip for socket in two_ranks.leader.net_connections() if socket.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}


def test_check_measures_each_rank_and_holds_it_to_a_baseline(cli, write, tmp_path):
    earlier = {
        "slot": "localhost:1",
        "kind": kind_of(torch.device("cpu")),
        "dtype": str(DTYPES[fastest_precision(torch.device("cpu"))]).removeprefix("torch."),
        "canary": 0,
        "flops_per_s": 1,
        "link_bytes_per_s": 1,
    }
    baseline = write(
        "baseline/report.json", json.dumps({"format": "cluster check", "format_version": 1, "devices": [earlier]})
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
        result = cli(
            "cluster", "check", "--ranks=2", "--json", "--baseline", baseline.parent, "--out", tmp_path / "out"
        )
    first, second = json.loads(result.out)["devices"]
    assert result.status == 1 and "its canary differs from its baseline" in second["problems"]
    assert first["canary"] == second["canary"] and min(first["flops_per_s"], first["link_bytes_per_s"]) > 1e6
    assert json.loads((tmp_path / "out/report.json").read_text())["devices"] == [first, second]
