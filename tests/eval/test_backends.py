"""Endpoints and files of replies as backends."""

import json
import time
from email.utils import formatdate

import pytest

from pangu_dialogue.eval.backends.endpoint import KEY_VARIABLE, is_version_of
from pangu_dialogue.eval.backends.rate_limit import requested_wait_s


def test_endpoint_that_echoes_scores_as_the_echo_baseline(output_of, endpoint, write, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    corpus = write("one.jsonl", [{"turns": ["你好", "你好呀", "吃了吗", "吃了"], "system": "要友好"}])
    report, _ = output_of("static", endpoint.url, corpus)
    assert report["scores"] == report["baselines"]["echo"] and report["model"] == f"{endpoint.url}#only"
    longest = max(endpoint.requests, key=lambda body: len(body["messages"]))
    assert [message["role"] for message in longest["messages"]] == ["system", "user", "assistant", "user"]
    assert longest["key"] == "Bearer secret" and "secret" not in json.dumps(report)
    assert "num_beams" not in longest and report["decoding"] == {"temperature": 0.9, "top_p": 0.9}


def test_retry_after_holds_every_request_back(output_of, endpoint, corpus):
    endpoint.respond = lambda _: (429, {"Retry-After": "0.4"}, {}) if len(endpoint.requests) == 2 else "好"
    assert output_of("static", endpoint.url, corpus, "--concurrency=1")[0]["failed"] == 0
    assert endpoint.requests[2]["time"] - endpoint.requests[1]["time"] >= 0.4


def test_requests_keep_to_the_given_rate(output_of, endpoint, corpus):
    started = time.monotonic()
    output_of("static", endpoint.url, corpus, "--requests-per-minute=300")
    assert endpoint.requests[-1]["time"] - started >= 1


def test_wait_is_read_from_each_form_of_header():
    assert requested_wait_s({"retry-after": formatdate(time.time() + 60, usegmt=True)}) == pytest.approx(60, abs=5)
    assert requested_wait_s({"retry-after-ms": "250"}) == 0.25
    assert requested_wait_s({"x-ratelimit-remaining-tokens": "0", "x-ratelimit-reset-tokens": "1m30.5s"}) == 90.5
    assert (
        requested_wait_s({"x-ratelimit-remaining-tokens": "9", "x-ratelimit-reset-tokens": "5s", "retry-after": "inf"})
        == 0
    )


def test_server_that_wants_the_newer_name_of_the_length_gets_it(output_of, endpoint, corpus):
    refusal = {"error": {"message": "不支持", "param": "max_tokens", "code": "unsupported_parameter"}}
    endpoint.respond = lambda body: (400, {}, refusal) if "max_tokens" in body else "好"
    assert output_of("static", endpoint.url, corpus, "--set=max_tokens=99")[0]["failed"] == 0
    assert endpoint.requests[-1]["max_completion_tokens"] == 99


@pytest.mark.parametrize(
    ("response", "cause", "most_requests"),
    [
        *(((status, {}, {}), KEY_VARIABLE, 4) for status in (401, 403, 404)),
        ((402, {}, {}), "used up", 4),
        ((429, {}, {"error": {"code": "insufficient_quota"}}), "used up", 4 * 5),
        ((429, {}, {"error": "You exceeded your current quota"}), "used up", 4 * 20),
        ((400, {}, {"error": {"code": "Arrearage"}}), "used up", 4),
        ((200, {}, {"error": "Insufficient Balance"}), "used up", 4),
        ((302, {"Location": "/elsewhere"}, {}), "302", 4),
        ((429, {"Retry-After": "86400"}, {}), "86,400 s", 4),
        ((503, {}, {}), "keeps failing", 200),
    ],
)
def test_endpoint_that_cannot_serve_stops_the_run(cli, endpoint, write, tmp_path, response, cause, most_requests):
    endpoint.respond, corpus = lambda _: response, write("many.jsonl", [[f"问{number}", "答"] for number in range(99)])
    cli("eval", "static", endpoint.url, corpus, "--out", tmp_path / "out").fails_with(cause)
    assert len(endpoint.requests) <= most_requests and list(tmp_path.iterdir()) == [corpus]


def test_limit_on_the_rate_that_is_called_a_quota_is_waited_out(output_of, endpoint, corpus):
    endpoint.respond = lambda _: (429, {}, "Quota per minute exceeded") if len(endpoint.requests) == 1 else "好"
    assert output_of("static", endpoint.url, corpus, "--concurrency=1")[0]["failed"] == 0


@pytest.mark.parametrize(("status", "tries"), [(400, 1), (429, 20), (500, 5)])
@pytest.mark.parametrize("message", ["", "Use max_completion_tokens first. Please retry: rate limit"])
def test_number_of_tries_depends_on_the_status_and_not_on_the_wording(
    cli, endpoint, write, tmp_path, status, tries, message
):
    endpoint.respond, corpus = lambda _: (status, {}, {"error": message}), write("one.jsonl", [["问", "答"]])
    run = cli("eval", "static", endpoint.url, corpus, "--set=max_tokens=9", "--out", tmp_path / "out")
    run.fails_with(f"HTTP {status}")
    assert len(endpoint.requests) == tries


def test_wait_that_one_request_is_told_pauses_the_other_threads(output_of, endpoint, corpus):
    def respond(body):
        if endpoint.requests[0]["messages"] == body["messages"]:
            return (
                200,
                {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "1s"},
                answer_from(None)[2],
            )
        time.sleep(0.5)
        return "好"

    endpoint.respond = respond
    output_of("static", endpoint.url, corpus, "--concurrency=2")
    assert endpoint.requests[2]["time"] - endpoint.requests[0]["time"] >= 1


def test_settings_for_openai_itself_reach_no_other_server(output_of, endpoint, corpus, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: private\nAuthorization: private")
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    output_of("static", endpoint.url, corpus)
    assert "private" not in endpoint.headers and endpoint.requests[0]["key"] is None


def test_password_and_query_in_the_url_are_sent_but_not_reported(output_of, endpoint, corpus):
    report, _ = output_of("static", endpoint.url.replace("//", "//ann:secret@") + "?token=secret", corpus)
    assert endpoint.path == "/v1/chat/completions?token=secret" and endpoint.requests[0]["key"].startswith("Basic ")
    assert "secret" not in json.dumps(report)


def answer_from(model):
    return 200, {}, {"model": model, "choices": [{"message": {"content": "好"}}]}


@pytest.mark.parametrize(
    "respond",
    [
        lambda _: answer_from("only"),
        lambda _: answer_from(None),
        lambda body: answer_from(body["model"]),
        lambda body: answer_from("new") if body["model"] == "new" else (429, {}, {}),
        lambda _: (404, {}, {}),
    ],
    ids=["its own name", "no name", "any name that it is sent", "busy", "refuses"],
)
def test_unlisted_model_is_refused_before_any_item_is_sent(cli, endpoint, corpus, tmp_path, respond):
    endpoint.respond = respond
    cli("eval", "static", f"{endpoint.url}#new", corpus, "--out", tmp_path / "out").fails_with("no model new", "only")
    assert len(endpoint.requests) <= 2 and "问题" not in str(endpoint.requests)


@pytest.mark.parametrize(
    ("listed", "answered", "to_other_names"),
    [
        (["base", "large"], "base", (404, {}, {})),
        ([], "base", (400, {}, {})),
        (["base"], "new", (404, {}, {})),
        (["base"], "new", answer_from("base")),
    ],
    ids=["deployment", "gateway without a list", "private model", "gateway with a default"],
)
def test_unlisted_model_of_a_server_that_heeds_names_is_scored(
    output_of, endpoint, corpus, listed, answered, to_other_names
):
    endpoint.models = listed
    endpoint.respond = lambda body: answer_from(answered) if body["model"] == "new" else to_other_names
    report, _ = output_of("static", f"{endpoint.url}#new", corpus)
    assert (report["model"], report["answered_by"], report["samples"]) == (f"{endpoint.url}#new", answered, 6)


@pytest.mark.parametrize("listed", [[], ["new", "old"]])
def test_answer_by_another_model_than_the_named_one_is_refused(cli, endpoint, corpus, tmp_path, listed):
    endpoint.models, endpoint.answers_as = listed, "old"
    cli("eval", "static", f"{endpoint.url}#new", corpus, "--out", tmp_path / "out").fails_with("old has answered")


@pytest.mark.parametrize(("listed", "answered"), [([], "chat-2024-08-06"), (["chat"], "vendor/large-v3")])
def test_model_behind_an_alias_is_recorded(cli, endpoint, corpus, tmp_path, listed, answered):
    endpoint.models, endpoint.answers_as = listed, answered
    assert answered in cli("eval", "static", f"{endpoint.url}#chat", corpus, "--out", tmp_path / "out").out
    assert json.loads((tmp_path / "out/report.json").read_text())["answered_by"] == answered
    assert answered in (tmp_path / "out/report.html").read_text()


def test_only_a_date_or_a_publisher_may_tell_a_model_from_its_name():
    same = ["chat", "Chat-0613", "chat-2407", "chat-20250219", "chat-241115", "chat-002", "chat:latest", "org/chat"]
    others = ["chat-mini", "chat-v2", "chat2", "chat-2000", "chat-7b", "old-chat", "chat-mini-0613"]
    assert [model for model in same + others if is_version_of(model, "chat")] == same
    assert is_version_of("chat-2407", "chat-latest") and is_version_of("org/chat@main", "org/chat")
    assert not is_version_of("chat-0613", "chat-1106") and not is_version_of("theirs/chat", "ours/chat")


def test_resumed_run_never_mixes_two_models(cli, endpoint, corpus, tmp_path):
    arguments = ("eval", "static", endpoint.url, corpus, "--out", tmp_path / "out")
    endpoint.answers_as, endpoint.respond = "only-0613", lambda body: None if "问题1" in str(body) else "好"
    assert cli(*arguments).status == 1
    endpoint.answers_as, endpoint.respond = "only-1106", lambda _: "好"
    cli(*arguments).fails_with("both only-0613 and only-1106", ".out.answers")


def test_one_of_several_models_must_be_named(cli, output_of, endpoint, corpus, tmp_path):
    endpoint.models = ["first", "second"]
    cli("eval", "static", endpoint.url, corpus, "--out", tmp_path / "out").fails_with("#first")
    output_of("static", f"{endpoint.url}#second", corpus)
    assert {body["model"] for body in endpoint.requests} == {"second"}


def test_file_answers_the_listed_items_in_any_order(cli, output_of, corpus, write):
    listed = [json.loads(line) for line in cli("eval", "items", corpus, "--samples=4", "--seed=3").out.splitlines()]
    lines = [each | {"hypothesis": each["context"][0].replace("问题", "回答")} for each in listed[::-1]]
    report, _ = output_of("static", write("mine.jsonl", lines), corpus, "--samples=4", "--seed=3")
    assert (report["samples"], report["failed"], report["scores"]["f1"]) == (4, 0, 100)


def test_file_with_two_replies_to_one_context_gives_each_to_its_own_item(output_of, write):
    pairs = [("你好", "早呀"), ("你好", "晚安")]
    for ordered in (pairs, pairs[::-1]):
        file = write(
            "mine.jsonl", [{"context": [said], "reference": reply, "hypothesis": reply} for said, reply in ordered]
        )
        assert output_of("static", file, write("corpus.jsonl", pairs))[0]["scores"]["f1"] == 100


def test_server_that_wants_the_user_first_gets_an_empty_turn_of_theirs(output_of, endpoint, write):
    endpoint.respond = lambda body: "好" if body["messages"][0]["role"] == "user" else (400, {}, "格式错误")
    report, _ = output_of("static", endpoint.url, write("one.jsonl", [["一", "二", "三"]]))
    assert (report["samples"], report["failed"]) == (2, 0)


def test_second_server_never_gets_the_key_of_the_first(output_of, endpoint, monkeypatch, write):
    monkeypatch.setenv(KEY_VARIABLE, "first")
    monkeypatch.setenv(f"{KEY_VARIABLE}_2", "second")
    partner, prompts = endpoint.url.replace("127.0.0.1", "localhost"), write("prompts.csv", "prompt,turns\n你好,3\n")
    output_of("self-chat", endpoint.url, "--partner", partner, "--prompts", prompts, file=None)
    assert [body["key"] for body in endpoint.requests] == ["Bearer first", "Bearer second"]
