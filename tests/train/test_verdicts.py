"""The watchdogs' decisions, from scripted evidence."""

import gzip
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pangu_dialogue.train.launcher.retest import judge_retest
from pangu_dialogue.train.watchdogs.corruption.verdict import Reading, SpikeDetector, find_outliers, judge_replay
from pangu_dialogue.train.watchdogs.corruption.watch import checksum
from pangu_dialogue.train.watchdogs.hang import verdict as hangs
from pangu_dialogue.train.watchdogs.hang.deadlines import SAVE, START, STEP, Deadlines
from pangu_dialogue.train.watchdogs.straggler.verdict import Timings, behind_slow_links, find_stragglers, link_slowdown
from pangu_dialogue.train.watchdogs.tools.check import problems_of
from pangu_dialogue.train.watchdogs.tools.nccl_log import diagnose_log

REDUCE, BROADCAST = hangs.Collective("all_reduce", "1", 7, 100), hangs.Collective("broadcast", "1", 7, 3)


def snapshot(**details):
    return hangs.RankSnapshot("step", 5, **({"pending_collective": REDUCE} | details))


@pytest.mark.parametrize("ranks", [2, 9])
@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize(
    ("cause", "culprit_snapshot"),
    [
        ("silent", None),
        ("stopped", snapshot(pending_collective=None, unresponsive="stopped")),
        ("frozen", snapshot(pending_collective=None, unresponsive="frozen")),
        ("stuck", snapshot(pending_collective=None)),
        ("link", snapshot(reaches_first_host=False, node=1)),
        ("aborted", snapshot(pending_collective=None, aborted=True)),
        ("behind", snapshot(pending_collective=REDUCE._replace(sequence=6))),
        ("mismatch", snapshot(pending_collective=BROADCAST, is_usual_call=False)),
    ],
)
def test_hang_is_blamed_on_the_right_rank(ranks, culprit, cause, culprit_snapshot):
    snapshots = {rank: snapshot() for rank in range(ranks) if rank != culprit} | (
        {culprit: culprit_snapshot} if culprit_snapshot else {}
    )
    verdict = hangs.find_culprit(snapshots, ranks)
    assert verdict[:2] == (culprit, cause) and "all_reduce #7" in hangs.explain(verdict, snapshots)


@pytest.mark.parametrize("calls", [(REDUCE, REDUCE), (None, None), (REDUCE, BROADCAST)])
def test_no_rank_is_blamed_without_evidence(calls):
    assert (
        hangs.find_culprit({rank: snapshot(pending_collective=call) for rank, call in enumerate(calls)}, 2).rank is None
    )


def test_first_host_is_blamed_if_all_others_have_lost_it():
    assert hangs.find_culprit({node: snapshot(node=node, reaches_first_host=not node) for node in range(3)}, 3)[:2] == (
        0,
        "link",
    )


def test_rank_without_examples_is_no_straggler():
    timings = timings_of(2)
    timings.compute_s[:, 1] *= 0.3
    timings.work[:, 1] = 0
    assert [(*straggler[:2], round(straggler.slowdown)) for straggler in find_stragglers(timings)] == [(0, "tokens", 3)]


def test_deadlines_are_generous_until_learned_and_a_setting_fixes_only_the_steps():
    learned, fixed = Deadlines(None), Deadlines(7)
    assert learned.of(STEP) == 1800
    for deadlines in (learned, fixed):
        for phase, seconds in ((STEP, 10), (STEP, 12), (STEP, 9), (SAVE, 100), (START, 1)):
            deadlines.record(phase, seconds)
    assert [learned.of(phase) for phase in (STEP, SAVE, START)] == [60, 500, 1800]
    assert [fixed.of(phase) for phase in (STEP, SAVE)] == [7, 500]


def timings_of(ranks, seed=0):
    rng, shape = np.random.default_rng(seed), (40, ranks)
    compute = np.exp(rng.normal(0, 0.01, ranks) + rng.normal(0, 0.03, shape))
    return Timings(rng.exponential(0.005, shape), compute, np.full(shape, 0.05), np.full(shape, 1e9))


@pytest.mark.parametrize(("ranks", "factor"), [(2, 1.25), (5, 1.25), (1024, 1.1)])
@pytest.mark.parametrize("cause", ["compute", "loading", "tokens", "jitter", None])
def test_straggler_is_named_with_its_cause(ranks, factor, cause):
    timings = timings_of(ranks)
    if cause in ("compute", "tokens"):
        timings.compute_s[:, 1] *= factor
        timings.work[:, 1] *= factor if cause == "tokens" else 1
    elif cause == "loading":
        timings.data_s[:, 1] += factor - 1
    elif cause == "jitter":
        timings.compute_s[::7, 1] *= 4
    assert [straggler[:2] for straggler in find_stragglers(timings)] == ([(1, cause)] if cause else [])


def test_slow_spell_that_has_passed_and_a_slowdown_of_all_ranks_are_no_stragglers():
    timings = timings_of(4)
    timings.compute_s[:25, 1] *= 1.5
    timings.compute_s[20:] *= 3
    assert find_stragglers(timings) == []


def test_waiting_for_a_slow_rank_is_no_slow_link():
    timings = timings_of(4)
    timings.communication_s[:, :3] = 2
    assert link_slowdown(timings, best_transfer_s=0.05) is None
    timings.communication_s[:] = 1.05
    assert link_slowdown(timings, best_transfer_s=0.05) == pytest.approx(1.95, abs=0.05)


@pytest.mark.parametrize(
    ("speeds", "hosts", "expected"),
    [
        ([9, 2, 2, 9], "abcd", [2]),
        ([99, 9, 99, 2, 99, 2], "aabbcc", [4]),
        ([99, 9, 99, 9], "aabb", []),
        ([2, 2], "ab", []),
    ],
)
def test_slow_link_is_traced_to_the_rank_behind_it(speeds, hosts, expected):
    assert behind_slow_links(speeds, hosts) == expected


@pytest.mark.parametrize(
    ("reading", "symptom"),
    [
        ((4.1, 1.5), None),
        ((4, 30), "gradient norm"),
        ((9, 1), "loss of"),
        ((4, math.nan), "gradient that"),
        ((math.inf, 1), "loss that"),
    ],
)
def test_spikes_and_values_that_are_not_finite_are_suspect(reading, symptom):
    detector = SpikeDetector()
    assert not any(detector.check([Reading(4 + step % 3 / 10, 1)] * 2) for step in range(30))
    suspicion = detector.check([Reading(4, 1), Reading(*reading)])
    assert suspicion is None if symptom is None else (suspicion[0] == 1 and symptom in suspicion[1])


@pytest.mark.parametrize("odd", [Reading(4, 900), Reading(4, math.nan)])
def test_replay_tells_hardware_from_data(odd):
    usual = Reading(4, 1)
    causes = [judge_replay(odd, replays, 1, 1e-3) for replays in ([usual, usual], [usual, odd], [odd, odd])]
    assert causes == ["passing", "device", "data"]


def test_devices_are_compared_only_with_their_own_kind():
    assert find_outliers([1, 1, 2, 5, 5, 7, 8], "aaabbcc") == [2, None]


@given(dtype=st.sampled_from([torch.float32, torch.bfloat16]), byte=st.integers(0, 199), bit=st.integers(0, 7))
def test_any_flipped_bit_changes_the_checksum(dtype, byte, bit):
    weights = torch.nn.Parameter(torch.linspace(-9, 9, 100).to(dtype))
    before = checksum([weights])
    weights.data.view(torch.uint8)[byte] ^= 1 << bit
    assert checksum([weights]) != before


DEVICE = {"kind": "gpu", "node": 0, "canary": 1, "flops_per_s": 100, "link_bytes_per_s": 100}


@pytest.mark.parametrize(
    ("changes", "check_speed", "is_healthy"),
    [
        ({}, True, True),
        ({"flops_per_s": 50}, False, True),
        ({"flops_per_s": 50}, True, False),
        ({"canaries": [1, 2]}, False, False),
        ({"canaries": [2, 2]}, False, False),
        ({"reaches_first_host": False}, False, False),
    ],
)
def test_retest_fails_a_device_only_on_evidence(changes, check_speed, is_healthy):
    measured = DEVICE | {"reaches_first_host": True, "canaries": [1, 1]} | changes
    assert judge_retest(measured, [DEVICE] * 3, check_speed).is_healthy == is_healthy


def test_check_holds_a_rank_to_its_peers_and_to_its_baseline():
    devices = [DEVICE, DEVICE | {"flops_per_s": 60, "canary": 2}, DEVICE]
    assert [list(problems_of(rank, devices, None)) for rank in range(3)] == [
        [],
        ["60% of its peers' speed", "its canary differs from its peers'"],
        [],
    ]
    assert len(list(problems_of(0, devices, DEVICE | {"flops_per_s": 200, "canary": 3, "link_bytes_per_s": 900}))) == 3
    assert list(problems_of(0, devices, DEVICE | {"canary": 3, "dtype": "float16"})) == []


@pytest.mark.parametrize(
    ("kind", "dtype", "compares"),
    [("EPYC AVX2 × 2", "float32", True), ("EPYC AVX512 × 2", "bfloat16", False), ("H100", "bfloat16", True)],
)
def test_baseline_of_the_first_release_counts_where_the_precision_is_the_same(kind, dtype, compares):
    problems = problems_of(0, [DEVICE | {"kind": kind, "dtype": dtype}], DEVICE | {"kind": kind, "canary": 3})
    assert list(problems) == ["its canary differs from its baseline"] * compares


@pytest.mark.parametrize(
    "save", [str.encode, lambda text: gzip.compress(text.encode()), lambda text: text.encode("utf-16")]
)
def test_reference_log_blames_no_rank(cli, shared, write, save):
    log = write("job.log", save((shared / "reference/nccl-timeout.log").read_text()))
    result = json.loads(cli("cluster", "diagnose", log, "--json").out)
    assert result["rank"] is None
    assert result["findings"][0] == "All 8 ranks waited in ALLREDUCE until the timeout."
    assert result["findings"][1].startswith("Rank 0 shows more pending operations (4, against 1)")
    assert "cannot identify the rank" in result["findings"][-1]


def timeout_lines(rank, kind="ALLREDUCE"):
    prefix = f"[rank{rank}]:[E709 17:05:38.16 ProcessGroupNCCL.cpp:688]"
    return [
        f"{prefix} [Rank {rank % 2}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum=81, OpType={kind}, "
        "NumelIn=5, NumelOut=5, Timeout(ms)=600000) ran for 600020 milliseconds before timing out.",
        f"{prefix} [PG ID 0 PG GUID 0(default_pg) Rank {rank}]  failure detected by watchdog at work sequence id: 81 "
        "PG status: last enqueued work: 83, last completed work: 80",
    ]


LEFT_BEHIND = (
    "[rank2]:[E709 17:05:39.01 ProcessGroupNCCL.cpp:1753] [PG ID 0 PG GUID 0 Rank 2] Received a dump signal "
    "due to a collective timeout from rank 1 and we will try our best to dump the debug info. "
    "Last enqueued NCCL work: 80, last completed NCCL work: 80."
)


@pytest.mark.parametrize(
    ("third", "rank", "words"),
    [
        ([LEFT_BEHIND], 2, "never started #81"),
        (timeout_lines(2, "BROADCAST"), 2, "another collective"),
        ([], None, "look first at rank 2"),
        (timeout_lines(2), None, "cannot identify"),
    ],
)
def test_current_log_blames_a_rank_only_if_its_numbers_show_one(third, rank, words):
    diagnosis = diagnose_log([*timeout_lines(0), *timeout_lines(1), *third, *timeout_lines(3)])
    assert diagnosis.rank == rank and words in diagnosis.findings[-1]


def test_what_cannot_be_diagnosed_or_drilled_is_explained(cli, write, tmp_path):
    cli("cluster", "diagnose", write("other.log", b"\xff\x00 no timeouts")).fails_with("no line with")
    cli("cluster", "diagnose", tmp_path).fails_with("no run has left events")
    cli("cluster", "drill", "flood").fails_with("no fault 'flood'", "nan_gradient")
    cli("cluster", "drill", "kill", "--ranks=1").fails_with("needs two ranks")
    cli("cluster", "check", "--baseline", tmp_path).fails_with("no cluster check is saved")
    cli("train", "--hostfile", write("hosts", "a slots=1\n-oProxyCommand=x slots=1")).fails_with("hosts:2")
