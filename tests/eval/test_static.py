import json
import math

import pytest
import torch

from pangu_dialogue.data_pipeline.records import STARTER_CORPUS


@pytest.fixture
def evaluate(cli, model_folder, tmp_path):
    def evaluate(corpus, *options, out="out"):
        finished = cli("eval", "static", model_folder, corpus, "--out", tmp_path / out, *options)
        assert finished.status == 0, finished.err
        replies = [json.loads(line) for line in (tmp_path / out / "replies.jsonl").read_text().splitlines()]
        return json.loads((tmp_path / out / "report.json").read_text()), replies

    return evaluate


def test_report_holds_what_eval_score_gives_for_its_replies(evaluate, cli, tmp_path, starter_dialogues):
    report, replies = evaluate(STARTER_CORPUS, "--samples", 40, "--protocol", "eva")
    assert (report["format_version"], report["samples"], report["protocol"], len(replies)) == (1, 40, "eva", 40)
    assert report["baselines"]["echo"]["f1"] > 0
    rescored = cli("eval", "score", tmp_path / "out/replies.jsonl", "--protocol", "eva", "--json")
    assert json.loads(rescored.out)["scores"] == report["scores"]
    trained_on = {tuple(dialogue.turns[:2]) for dialogue in starter_dialogues}
    assert sum((*reply["context"], reply["reference"])[:2] in trained_on for reply in replies) < 3


def test_batching_changes_no_reply_and_a_seed_repeats_sampling(evaluate):
    def hypotheses(*options):
        return [reply["hypothesis"] for reply in evaluate(STARTER_CORPUS, "--samples", 12, *options)[1]]

    assert hypotheses("--decoding", "beam", "--batch-size", 1) == hypotheses("--decoding", "beam", "--batch-size", 5)
    assert hypotheses("--decoding", "sampling") == hypotheses("--decoding", "sampling")


def test_perplexity_is_the_models_own_loss_on_the_reply_and_its_end(evaluate, chatbot, write):
    report, _ = evaluate(write("one.jsonl", [["今天冷吗？", "有点冷，多穿点。"]]))
    tokenizer = chatbot.chat_format.tokenizer
    context, reply = ([*tokenizer.encode(turn), tokenizer.eos_token_id] for turn in ("今天冷吗？", "有点冷，多穿点。"))
    loss = chatbot.model(torch.tensor([context + reply]), labels=torch.tensor([[-100] * len(context) + reply])).loss
    assert report["scores"]["perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-4)
    assert report["scores"]["unit_perplexity"] == pytest.approx(math.exp(loss.item() * len(reply) / 9), rel=1e-4)


def test_dialogue_text_stays_text_in_the_page(evaluate, write, tmp_path):
    evaluate(write("one.jsonl", [["<script>alert(1)</script>", "<img src=x>好"]]))
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<img" not in page


def test_corpus_without_a_test_split_is_refused(cli, model_folder, write, tmp_path):
    corpus = write("corpus/train.jsonl", [["你好", "你好呀"]]).parent
    cli("eval", "static", model_folder, corpus, "--out", tmp_path / "out").fails_with("no test split", "--holdout")
