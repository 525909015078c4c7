"""A run with failed items has no score anywhere."""

import json
import shutil
import threading

import pytest

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.backends.base import BackendOptions
from pangu_dialogue.eval.backends.openai_client import OpenAIClient
from pangu_dialogue.eval.backends.rate_limit import RateLimiter
from pangu_dialogue.eval.data.outputs import STATIC_EVALUATION


def answering_all_but(faults):
    return lambda body: faults.get(said := body["messages"][-1]["content"], said.replace("问题", "回答"))


def test_failed_items_leave_no_score_and_only_they_are_asked_again(cli, output_of, endpoint, corpus, tmp_path):
    faults, out = {"问题1": (500, {}, {}), "问题2": (400, {}, {"error": "too long"}), "问题3": None}, tmp_path / "out"
    endpoint.respond = answering_all_but(faults)
    report, failed = output_of("static", endpoint.url, corpus, file="failed.jsonl", status=1)
    assert (report["samples"], report["failed"], report["scores"]) == (6, 3, None) and "baselines" not in report
    assert {each["context"][0] for each in failed} == set(faults) and len(endpoint.requests) == 3 + 5 + 1 + 1
    assert "too long" in (page := (out / "report.html").read_text()) and "F1" not in page
    again = ("eval", "static", endpoint.url, corpus, "--out", out)
    assert "F1" not in cli(*again).out and json.loads(cli(*again, "--json").out)["scores"] is None

    faults.clear(), endpoint.requests.clear()
    report, _ = output_of("static", endpoint.url, corpus)
    assert (report["samples"], report["failed"], report["scores"]["f1"], len(endpoint.requests)) == (6, 0, 100, 3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["corpus.jsonl", "out"]


def test_no_command_scores_what_is_left_of_such_a_run(cli, output_of, endpoint, corpus, tmp_path):
    output_of("static", endpoint.url, corpus, out="whole")
    endpoint.respond, out = answering_all_but({"问题1": None}), tmp_path / "out"
    output_of("static", endpoint.url, corpus, status=1)
    for path in (out, out / "replies.jsonl"):
        cli("eval", "score", path).fails_with("incomplete")
        cli("eval", "compare", tmp_path / "whole", path).fails_with("incomplete")
    cli("eval", "score", copy := shutil.copy(out / "replies.jsonl", tmp_path)).fails_with(":6: this item got no reply")
    assert output_of("static", copy, corpus, out="again", status=1)[0]["failed"] == 1


def test_item_that_a_filter_always_refuses_can_be_scored_as_empty(cli, output_of, endpoint, write, tmp_path):
    corpus = write("corpus.jsonl", [[f"问题{at % 3}", "回答" * (1 + at)] for at in range(6)])
    endpoint.respond = answering_all_but({"问题1": ""})
    expected, _ = output_of("static", endpoint.url, corpus, "--multi-reference", out="empty")
    endpoint.respond = answering_all_but({"问题1": (403, {}, {"error": "Your input was flagged by moderation"})})
    run = cli("eval", "static", endpoint.url, corpus, "--multi-reference", "--out", tmp_path / "out")
    assert run.status == 1 and '"hypothesis": null' in " ".join(run.err.split())

    text = (tmp_path / "out/replies.jsonl").read_text()
    copy = write("copy.jsonl", text.replace('"hypothesis": null', '"hypothesis": ""'))
    assert output_of("static", copy, corpus, "--multi-reference", out="again")[0]["scores"] == expected["scores"]
    compared = json.loads(cli("eval", "compare", tmp_path / "empty", copy, "--json").out)
    assert compared["samples"] == 3 and compared["runs"][str(copy)]["scores"] == expected["scores"]


def test_report_of_version_1_loses_the_score_of_its_remaining_items(cli, write):
    old = {"format": "static evaluation", "format_version": 1, "samples": 1, "failed": 3, "scores": {"f1": 100}}
    write("old/replies.jsonl", [{"reference": "好", "hypothesis": "好"}])
    folder = write("old/report.json", json.dumps(old)).parent
    assert STATIC_EVALUATION.read_manifest(folder) == old | {"format_version": 2, "samples": 4, "scores": None}
    cli("eval", "score", folder).fails_with("3 of its requests failed")


def test_replies_that_were_paid_for_are_kept_when_the_credit_ends(cli, output_of, endpoint, corpus, tmp_path):
    endpoint.respond = lambda _: "好" if len(endpoint.requests) <= 2 else (402, {}, {})
    cli("eval", "static", endpoint.url, corpus, "--concurrency=1", "--out", tmp_path / "out").fails_with("402")
    assert len(endpoint.requests) == 3
    endpoint.respond, endpoint.requests = lambda _: "好", []
    assert output_of("static", endpoint.url, corpus)[0]["samples"] == 6 and len(endpoint.requests) == 4


def test_decoding_study_with_a_failure_has_no_figures(output_of, endpoint, corpus, tmp_path):
    endpoint.owner, endpoint.respond = "pangu-dialogue", answering_all_but({"问题1": None})
    report, _ = output_of("decoding", endpoint.url, corpus, file=None, status=1)
    assert (report["samples"], report["failed"], report["contexts"]) == (42, 7, None)
    assert not (tmp_path / "out/quality_diversity.png").exists()
    endpoint.respond, endpoint.requests = answering_all_but({}), []
    report, _ = output_of("decoding", endpoint.url, corpus, file=None)
    assert report["contexts"]["single_turn"]["strategies"]["beam"]["scores"]["f1"] == 100
    assert len(endpoint.requests) == 7


def test_long_requested_wait_is_obeyed_and_then_retried(output_of, endpoint, corpus, monkeypatch):
    pauses = []
    monkeypatch.setattr(RateLimiter, "pause", lambda _, seconds: pauses.append(seconds))
    endpoint.respond = lambda _: (503, {"Retry-After": "180"}, {}) if len(endpoint.requests) <= 3 else "好"
    assert output_of("static", endpoint.url, corpus, "--concurrency=1")[0]["failed"] == 0
    assert pauses.count(180) == 3


@pytest.mark.parametrize(
    ("headers", "message"), [({}, "Quota exceeded for requests per minute"), ({"Retry-After": "0.001"}, "Over quota")]
)
def test_rate_limit_that_is_called_a_quota_fails_only_its_item(output_of, endpoint, corpus, headers, message):
    endpoint.respond = answering_all_but({"问题1": (429, headers, {"error": message})})
    assert output_of("static", endpoint.url, corpus, status=1)[0]["failed"] == 1


def test_no_retry_is_sent_once_the_run_has_ended(endpoint):
    stop = threading.Event()
    endpoint.respond = lambda _: stop.set() or (500, {}, {})
    with pytest.raises(ConfigError, match="has ended"):
        OpenAIClient(endpoint.url, "UNSET_KEY", BackendOptions()).complete({"model": "only", "messages": []}, stop)
    assert len(endpoint.requests) == 1
