"""Real rank monitors beside scripted ranks, which need no torch and so start at once."""

import json
import subprocess
import sys

import pytest

from pangu_dialogue.train.launcher.launch import wait_until
from pangu_dialogue.train.run.journal import read_lines

RANK = """
import ctypes, faulthandler, json, os, signal, subprocess, sys, threading, time
config = json.loads(sys.argv[1])
stacks = open(config["stack_file"], "w")
faulthandler.enable(stacks)
faulthandler.register(signal.SIGUSR1, stacks)
code = "from pangu_dialogue.train.watchdogs.hang import deadlines, rank_monitor"
code += "; deadlines.DEFAULT_DEADLINE_S = 8; rank_monitor.main()"
monitor = subprocess.Popen([sys.executable, "-c", code, sys.argv[1]], stdin=-1, stdout=-1, bufsize=0)
def send(**message): monitor.stdin.write(json.dumps(message).encode() + b"\\n")
def enter(phase): send(phase=phase, step=9, sequence=0, time=time.monotonic())
pending_collective = None
def answer():
    while monitor.stdout.read(1): send(pending_collective=pending_collective, is_usual_call=True)
threading.Thread(target=answer, daemon=True).start()
def wait_for_others(seconds=60):
    global pending_collective
    pending_collective = ["all_reduce", "1", 7, 100]
    time.sleep(seconds)
while not all(os.path.exists(f"{config['shared_folder']}/heartbeat-{rank}") for rank in range(config["ranks"])):
    send(progress=True)
    time.sleep(0.05)
enter("step")
def planted_fault(): exec(sys.argv[2], globals())
planted_fault()
send(ended={"how": "ok"})
monitor.wait()
"""


@pytest.fixture
def job(tmp_path):
    def job(*scripts):
        (tmp_path / "shared/flags").mkdir(parents=True)
        shared = {
            "run": str(tmp_path),
            "shared_folder": str(tmp_path / "shared"),
            "ranks": len(scripts),
            "step_deadline_s": 1,
        }
        shared |= {"node": 0, "first_host": None, "supervisor_pid": None}
        ranks = [
            subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    RANK,
                    json.dumps(shared | {"rank": rank, "stack_file": str(tmp_path / f"stack-{rank}")}),
                    script,
                ]
            )
            for rank, script in enumerate(scripts)
        ]
        try:
            statuses = [rank.wait(timeout=45) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        wait_until(lambda: not list(tmp_path.glob("stack-*")), 20)  # Each monitor removes its file when it exits.
        return statuses, read_lines(tmp_path / "events.jsonl")

    return job


@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        ("time.sleep(60)", "hang", "stuck"),
        ("enter('save'); os.kill(os.getpid(), signal.SIGSTOP); time.sleep(60)", "hang", "stopped"),
        ("while True: ctypes.PyDLL(None).sleep(60)", "hang", "frozen"),
        ("import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); ctypes.string_at(0)", "crash", "signal"),
    ],
)
def test_rank_0_is_named_once_with_its_stack_and_all_ranks_end(job, fault, kind, cause):
    statuses, (event,) = job(fault, "wait_for_others()", "wait_for_others()")
    assert all(statuses) and (event["kind"], event["rank"], event["step"]) == (kind, 0, 9)
    assert event["cause"] in (cause, "died") and "planted_fault" in event["message"]
    assert kind == "crash" or "all_reduce #7 of group 1 (100 elements): ranks 1-2" in event["message"]


def test_lone_rank_that_is_stopped_is_found(job):
    statuses, (event,) = job("os.kill(os.getpid(), signal.SIGSTOP); time.sleep(60)")
    assert statuses != [0] and (event["kind"], event["rank"]) == ("hang", 0)


@pytest.mark.parametrize("work", ["send(progress=True)", "open(os.devnull, 'wb').write(bytes(2**20))"])
def test_slow_work_that_moves_outlasts_every_deadline_and_so_do_those_who_wait_for_it(job, work):
    working = f"enter('save')\nfor _ in range(55): {work}; time.sleep(0.2)"
    assert job(working, "enter('save'); wait_for_others(11)") == ([0, 0], [])
