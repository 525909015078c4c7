"""Reasoning is never scored, and a reply that a token limit ended never passes as whole."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pangu_dialogue.eval.data.reasoning import without_reasoning

TRUTH = "先打开订单页面再点申请退款" * 10


@pytest.fixture
def long_and_short(write):
    return write("corpus.jsonl", [["怎么退款", TRUTH], ["谢谢", "不客气"]])


def limited(own_limit):
    """A server that knows the true replies, and counts a character as a token."""

    def respond(body):
        text, limit = TRUTH if "退款" in str(body) else "不客气", body.get("max_tokens", own_limit)
        return {"message": {"content": text[:limit]}, "finish_reason": "length" if len(text) > limit else "stop"}

    return respond


@pytest.mark.parametrize(
    "message",
    [
        {"content": "<think>\n他在问候。\n</think>\n\n你好"},
        {"content": "他在问候。</think>你好"},
        {"content": "<think>他在问候。</think>\n<answer>\n你好\n</answer>"},
        {"content": "<Thinking>一</Thinking>你<think>二</think>好<think>还有"},
        {"content": "你好", "reasoning_content": "他在问候。"},
        {"content": [{"type": "thinking", "thinking": "他在问候。"}, {"type": "text", "text": "你好"}]},
    ],
)
def test_only_the_reply_is_scored(output_of, endpoint, write, message):
    endpoint.respond = lambda _: {"message": message}
    report, (reply,) = output_of("static", endpoint.url, write("one.jsonl", [["早", "你好"]]))
    assert (reply["hypothesis"], report["scores"]["f1"]) == ("你好", 100)


@pytest.mark.parametrize(
    "message", [{"content": "<think>你好"}, {"content": "你好</think>\n"}, {"content": "", "reasoning_content": "你好"}]
)
def test_reasoning_without_a_reply_is_a_failure(cli, endpoint, corpus, tmp_path, message):
    endpoint.respond = lambda _: {"message": message}
    cli("eval", "static", endpoint.url, corpus, "--out", tmp_path / "out").fails_with("only reasoning")


def test_reasoning_is_left_out_of_a_file_of_replies_too(cli, output_of, write):
    file = write("mine.jsonl", [{"context": ["早"], "reference": "你好", "hypothesis": "<think>嗯</think>你好"}])
    assert '"f1": 100.0' in cli("eval", "score", file, "--json").out
    assert output_of("static", file, write("one.jsonl", [["早", "你好"]]))[0]["scores"]["f1"] == 100


@given(st.text("好 \n<>/think"), st.text("想 \n<>"))
def test_text_without_tags_stays_as_it_is_and_no_thought_is_left(reply, thought):
    if "think>" not in reply:
        assert without_reasoning(reply) == reply
    assert "想" not in (without_reasoning(f"<think>{thought}</think>{reply}<think>{thought}") or "")


@pytest.mark.parametrize(("owner", "limits"), [("another", [None, None]), ("pangu-dialogue", [64, 64, 1024])])
def test_long_reply_is_whole_by_default(output_of, endpoint, long_and_short, owner, limits):
    endpoint.owner, endpoint.respond = owner, limited(9999)
    report, _ = output_of("static", endpoint.url, long_and_short)
    assert (report["scores"]["f1"], report["cut_off"]) == (100, 0)
    assert [body.get("max_tokens") for body in endpoint.requests] == limits


def test_reply_cut_at_the_servers_own_limit_is_a_failure(output_of, endpoint, long_and_short):
    endpoint.respond = limited(16)
    report, (failure,) = output_of("static", endpoint.url, long_and_short, file="failed.jsonl", status=1)
    assert report["scores"] is None and "--set max_tokens" in failure["error"]


def test_reply_cut_at_the_users_limit_is_counted_and_marked(cli, output_of, endpoint, long_and_short, tmp_path):
    endpoint.respond = limited(9999)
    report, replies = output_of("static", endpoint.url, long_and_short, "--set=max_tokens=64")
    assert (report["cut_off"], report["habits"]["model"]["cut_off"]) == (1, 50)
    assert [each["hypothesis"] for each in replies if each.get("cut_off")] == [TRUTH[:64]]
    assert "<mark>cut off" in (tmp_path / "out/report.html").read_text()
    assert "1 of 2 replies had not ended" in cli("eval", "score", tmp_path / "out").err


def test_self_chat_counts_its_cut_turns(output_of, endpoint, write):
    endpoint.respond, prompts = limited(9999), write("prompts.csv", "prompt,turns\n怎么退款,3\n谢谢,3\n")
    report, chats = output_of(
        "self-chat", endpoint.url, "--prompts", prompts, "--set=max_tokens=9", file="dialogues.jsonl"
    )
    assert report["scores"]["cut_off"] == 50
    assert {each["turns"][0]: each.get("cut_off") for each in chats} == {"怎么退款": [1, 2], "谢谢": None}


def test_local_model_goes_past_the_default_limit_and_one_that_never_ends_is_still_scored(
    output_of, model_folder, write
):
    def run(*options):
        arguments = (write("one.jsonl", [["你好", TRUTH]]), "--decoding=greedy", "--set=min_tokens=999", "--overwrite")
        report, (reply,) = output_of("static", model_folder, *arguments, *options)
        assert report["scores"] and (report["cut_off"], reply["cut_off"]) == (1, True)
        return reply["hypothesis"]

    at_64, by_default = run("--set=max_tokens=64"), run()
    assert by_default.startswith(at_64) and len(by_default) > len(at_64)
