import json
import random

import numpy as np
import pytest

from pangu_dialogue.eval.metrics.intervals import groups_of
from pangu_dialogue.eval.metrics.overlap import estimates
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.tasks.compare import paired_tests


def test_small_steady_gain_is_found_on_the_shared_items_only(cli, output_of, write, starter_dialogues):
    truths = [dialogue.turns[1] for dialogue in starter_dialogues[:60]]

    def run(name, extra, own):
        lines = [
            {"context": [at], "reference": truth, "hypothesis": truth[: at % 9 + extra]} for at, truth in enumerate(own)
        ]
        return write(name, lines[:: -1 if extra else 1])

    runs = [run("old.jsonl", 0, truths), run("new.jsonl", 1, truths[:50]), run("same.jsonl", 0, truths)]
    report, _ = output_of("compare", *runs, file=None)
    old, new, same = report["runs"].values()
    assert report["samples"] == 50 and new["intervals"]["f1"][0] < old["intervals"]["f1"][1]
    assert new["against_first"]["f1"]["p_value"] < 1e-6 and same["against_first"]["f1"]["p_value"] == 1
    cli("eval", "compare", runs[0], run("other.jsonl", 0, ["别的"])).fails_with("no item in common")


def test_four_equal_systems_seldom_seem_to_differ(starter_dialogues):
    rng, truths, alarms = random.Random(0), [each.turns[1] for each in starter_dialogues[:40]], []

    def system():
        pairs = [(truth, truth[: rng.randrange(9)] + rng.choice(truths)[:4]) for truth in truths]
        return estimates(pairs, Protocol.EVA, groups_of(range(len(pairs))))

    for _ in range(200):
        tests = [test for own in paired_tests([system() for _ in range(4)]) for test in own.values()]
        alarms.append([any(test[key] < 0.05 for test in tests) for key in ("p_value", "uncorrected_p_value")])
    corrected, uncorrected = np.mean(alarms, 0)
    assert corrected <= 0.05 and uncorrected > 0.1


def test_far_higher_perplexity_is_significant_and_its_interval_stays_above_the_other(cli, output_of, write):
    def run(name, mean, spread):
        losses = np.random.default_rng(0).normal(mean, spread, 12)
        lines = [
            {"reference": "好的", "hypothesis": "好", "reference_tokens": 3, "reference_nats": 3 * own}
            for own in losses
        ]
        return write(name, lines)

    runs = run("good.jsonl", 3, 0.5), run("bad.jsonl", 13, 4)
    good, bad = output_of("compare", *runs, file=None)[0]["runs"].values()
    test = bad["against_first"]["unit_perplexity"]
    assert bad["intervals"]["perplexity"][0] > good["intervals"]["perplexity"][1]
    assert test["p_value"] < 1e-4 and 1 < test["ratio_interval"][0] < test["ratio"]
    assert test["ratio"] == pytest.approx(bad["scores"]["perplexity"] / good["scores"]["perplexity"])


def test_share_of_the_compared_items_in_each_runs_training_data_is_shown(
    cli, output_of, endpoint, corpus, write, tmp_path
):
    _, few = output_of("static", endpoint.url, corpus, "--samples=4", out="unknown")
    train = write("train.jsonl", [[*each["context"], each["reference"]] for each in few[:3]])
    assert output_of("static", endpoint.url, corpus, "--train", train, out="leaked")[0]["test_items_in_training"] == 50
    finished = cli("eval", "compare", tmp_path / "unknown", tmp_path / "leaked", "--out", tmp_path / "out")
    runs = json.loads((tmp_path / "out/report.json").read_text())["runs"]
    assert [run["test_items_in_training"] for run in runs.values()] == [None, 75]
    assert "75.0" in finished.out and "75%" in finished.err and "75.0%" in (tmp_path / "out/report.html").read_text()


def test_folder_of_version_1_is_compared_with_its_share_of_leaked_items(output_of, write):
    lines = [{"context": [f"问{at}"], "reference": "好的", "hypothesis": "好"} for at in range(3)]
    old = {"format": "static evaluation", "format_version": 1, "protocol": "eva", "test_items_in_training": 85.0}
    write("old/report.json", json.dumps(old))
    report, _ = output_of("compare", write("old/replies.jsonl", lines).parent, write("new.jsonl", lines), file=None)
    assert [run["test_items_in_training"] for run in report["runs"].values()] == [85, None]
