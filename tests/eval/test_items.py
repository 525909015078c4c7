"""Which turns are replies: for the items, the baselines, an endpoint and the raters."""

import json

import pytest

from pangu_dialogue.eval.data.items import TestSet, sample_fingerprint
from pangu_dialogue.eval.rating.sources import tasks_from

HELP_DESK = [
    ("assistant", "您好，请讲"),
    ("user", "在吗"),
    ("user", "快递还没到"),
    ("assistant", "马上帮您查"),
    ("user", "我要投诉"),
]


@pytest.fixture
def log(write):
    return write("log.jsonl", [{"messages": [{"role": role, "content": text} for role, text in HELP_DESK]}])


def test_endpoint_is_asked_only_for_the_assistants_turns_under_the_datas_own_roles(output_of, endpoint, log):
    _, (reply,) = output_of("static", endpoint.url, log)
    assert (reply["context"], reply["reference"]) == (["您好，请讲", "在吗\n快递还没到"], "马上帮您查")
    assert [message["role"] for message in endpoint.requests[0]["messages"]] == ["assistant", "user"]


def test_endpoint_sees_either_of_two_equal_speakers_as_the_user(output_of, endpoint, write):
    output_of("static", endpoint.url, write("talk.jsonl", [["一", "二", "三"]]))
    asked = sorted([message["role"] for message in body["messages"]] for body in endpoint.requests)
    assert asked == [["assistant", "user"], ["user"]]


def test_retrieval_baseline_never_answers_with_a_customers_turn(output_of, endpoint, log, write):
    test = write("test.jsonl", [["马上帮您查", "我要投诉"]])
    report, _ = output_of("static", endpoint.url, test, "--train", log)
    assert report["retrieval_turns"] == {"all": 1, "searched": 1}
    assert (report["baselines"]["retrieval"]["f1"], report["test_items_in_training"]) == (0, 0)


def test_raters_get_only_the_assistants_replies(log):
    ((transcript,),) = (task.transcripts for task in tasks_from([log], None, 0, side_by_side=False))
    assert [transcript.turns[at] for at in transcript.rated] == ["马上帮您查"]


def test_decoding_study_takes_a_log_in_which_the_assistant_greets_first(output_of, model_folder, log):
    report, _ = output_of("decoding", model_folder, log, file=None)
    assert list(report["contexts"]) == ["multi_turn"]


def test_assistant_only_takes_the_second_speaker_of_labelled_text(cli, write):
    def contexts(*options):
        text = "A：吃了吗\nB：吃了\nB：你呢\nA：还没\nB：快去吧\n\nA：下雨了\nB：带伞\n"
        printed = cli("eval", "items", write("talk.txt", text), *options).out
        return {json.loads(line)["context"][-1] for line in printed.splitlines()}

    assert contexts("--assistant-only") == {"吃了吗", "还没", "下雨了"}
    assert contexts() == {"吃了吗", "吃了\n你呢", "还没", "下雨了"}


def test_kdconv_gives_the_sample_that_earlier_reports_were_made_on(shared):
    assert sample_fingerprint(TestSet([shared / "corpora/kdconv"]).sample(300, 0)) == "cf835d43e4cc7d29"
