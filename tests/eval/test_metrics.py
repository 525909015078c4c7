import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.bleu_score import SmoothingFunction, corpus_bleu

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.eval.data.items import items_of, sample_items
from pangu_dialogue.eval.data.replies import ScoredReply
from pangu_dialogue.eval.metrics.overlap import score
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.metrics.registry import METRICS, compute_metrics

short_texts = st.text("甲乙丙丁", max_size=9)


@pytest.fixture(scope="module")
def reference(shared):
    return json.loads((shared / "reference/metrics.json").read_text())


@pytest.mark.parametrize("case", ["small", "edges"])
def test_command_gives_the_scores_of_evas_own_scorer(cli, write, reference, case):
    finished = cli("eval", "score", write("replies.jsonl", reference[case]["pairs"]), "--protocol", "eva", "--json")
    assert json.loads(finished.out)["scores"] == pytest.approx(reference[case]["eva"], abs=1e-3)


@pytest.mark.parametrize("protocol", ["eva", "kdconv"])
def test_echo_on_kdconv_gives_the_reference_scores(shared, reference, protocol):
    pairs = [
        (item.reference, item.context.turns[-1]) for item in items_of(Input(shared / "corpora/kdconv").for_evaluation())
    ]
    assert len(pairs) == reference["kdconv_echo"]["count"]
    assert score(pairs, Protocol(protocol)) == pytest.approx(reference["kdconv_echo"][protocol], abs=1e-3)


@given(pairs=st.lists(st.tuples(st.lists(short_texts, min_size=1, max_size=3), short_texts), min_size=1, max_size=5))
def test_bleu_equals_nltks(pairs):
    scores = score(pairs, Protocol.EVA)
    references, hypotheses = [list(map(list, pair[0])) for pair in pairs], [list(pair[1]) for pair in pairs]
    for order in range(1, 5):
        expected = corpus_bleu(references, hypotheses, [1 / order] * order, SmoothingFunction().method3)
        assert scores[f"bleu_{order}"] == pytest.approx(100 * expected)


@given(truth=short_texts, reply=short_texts)
def test_rouge_l_equals_the_textbook_table(truth, reply):
    row = [0] * (len(reply) + 1)
    for unit in truth:
        above, row = row, [0]
        for index, other in enumerate(reply):
            row.append(above[index] + 1 if unit == other else max(above[index + 1], row[-1]))
    precision, recall = row[-1] / max(1, len(reply)), row[-1] / max(1, len(truth))
    expected = 244 * precision * recall / (recall + 1.44 * precision) if row[-1] else 0
    assert score([(truth, reply)], Protocol.EVA)["rouge_l"] == pytest.approx(expected)


@pytest.mark.parametrize("field", ["reference", "references"])
def test_best_of_several_references_counts(cli, write, field):
    finished = cli(
        "eval", "score", write("replies.jsonl", [{field: ["再见", "你好呀"], "hypothesis": "你好"}]), "--json"
    )
    assert json.loads(finished.out)["scores"]["f1"] == pytest.approx(80)


@pytest.mark.parametrize("name", ["blank-reference.jsonl", "predict-label.jsonl"])
def test_users_files_get_their_known_scores(cli, shared, name):
    expected = json.loads((shared / "inputs/scores/expected.json").read_text())[name]
    report = json.loads(cli("eval", "score", shared / "inputs/scores" / name, "--json").out)
    assert report["samples"] == expected["samples"] and report["scores"] == pytest.approx(expected["scores"], abs=1e-3)


@pytest.mark.parametrize("protocol", ["standard", "eva"])
@pytest.mark.parametrize("blank", ["", " \u3000\n", None])
def test_blank_references_are_only_padding(cli, write, blank, protocol):
    truth, reply = "明天上午十点在东门集合", "明天上午"
    forms = [{"references": [blank, truth]}, {"reference": [blank, truth]}, {"reference": blank, "references": [truth]}]
    file = write("replies.jsonl", [form | {"hypothesis": reply} for form in forms])
    scores = json.loads(cli("eval", "score", file, "--protocol", protocol, "--json").out)["scores"]
    assert scores["bleu_4"] == pytest.approx(100 * corpus_bleu([[list(truth)]], [list(reply)]))


def test_blank_turn_is_no_item():
    items = items_of([Conversation.from_turns(["在吗", reply]) for reply in (" ", "<think>嗯</think>在")])
    assert [item.reference for item in items] == ["在"]


def test_standard_protocol_ignores_width_and_spaces_and_counts_every_ngram():
    scores = score([("你好，ＡＢ", "你 好,AB"), ("哈哈哈", "哈哈哈")], Protocol.STANDARD)
    assert (scores["f1"], scores["bleu_2"]) == pytest.approx((100, 100))
    assert (scores["distinct_1"], scores["distinct_2"]) == pytest.approx((100 * 6 / 8, 100 * 5 / 6))


def test_sample_depends_on_the_seed_but_not_on_the_order(starter_dialogues):
    items = list(items_of(starter_dialogues))
    shuffled = random.Random(0).sample(items, len(items))
    assert sample_items(items, 50, seed=1) == sample_items(shuffled, 50, seed=1) != sample_items(items, 50, seed=2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"reference": "好", "hypothesis": "好"}\n{"reference": "好"}\n', ":2: hypothesis"),
        ('{"reference": "好", "hypothesis": null}\n', ":1: hypothesis"),
        ('{"references": ["", " ", null], "hypothesis": "好"}\n', ":1: reference: it is missing or blank"),
        ('{"reference": 7, "hypothesis": "好"}\n', ":1: reference: it should be a string"),
        ('{"reference": "好", "hypothesis": "<think>好"}\n', ":1: hypothesis: it holds only reasoning"),
        ('{"reference": "好", "hypo', "cut short"),
        ("\n", "empty"),
    ],
)
def test_a_bad_line_stops_the_scoring(cli, write, content, cause):
    cli("eval", "score", write("replies.jsonl", content)).fails_with(cause)


def test_every_score_has_a_label_and_so_appears_in_reports():
    reply = ScoredReply(reference="你好", hypothesis="你好呀", reference_nats=2, reference_tokens=3)
    assert set(compute_metrics([reply], Protocol.STANDARD)) <= {key for metric in METRICS for key in metric.labels}
