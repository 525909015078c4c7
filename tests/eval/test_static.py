import json
import math
import subprocess
import sys
import time

import pytest
import torch

from pangu_dialogue.data_pipeline.records import STARTER_CORPUS


@pytest.fixture
def evaluate(output_of, model_folder):
    return lambda corpus, *options, out="out": output_of("static", model_folder, corpus, *options, out=out)


def test_report_holds_what_eval_score_gives_for_its_replies(evaluate, cli, tmp_path, starter_dialogues):
    report, replies = evaluate(STARTER_CORPUS, "--samples", 40, "--protocol", "eva")
    assert (report["format_version"], report["samples"], report["protocol"], len(replies)) == (2, 40, "eva", 40)
    assert report["baselines"]["echo"]["f1"] > 0
    rescored = cli("eval", "score", tmp_path / "out/replies.jsonl", "--protocol", "eva", "--json")
    assert json.loads(rescored.out)["scores"] == report["scores"]
    trained_on = {tuple(dialogue.turns[:2]) for dialogue in starter_dialogues}
    assert sum((*reply["context"], reply["reference"])[:2] in trained_on for reply in replies) < 3


def test_reply_depends_neither_on_the_sample_nor_on_the_number_of_devices(evaluate):
    few, more = (
        evaluate(STARTER_CORPUS, *options)[1]
        for options in (["--samples=9"], ["--samples=30", "--devices=cpu,cpu", "--overwrite"])
    )
    assert [each["hypothesis"] for each in few] == [each["hypothesis"] for each in more[:9]]


def test_killed_run_resumes_to_the_same_report(cli, evaluate, model_folder, tmp_path):
    arguments = [
        "eval",
        "static",
        model_folder,
        STARTER_CORPUS,
        "--samples=400",
        "--decoding=sampling",
        "--out",
        tmp_path / "out",
    ]
    kept = tmp_path / ".out.answers"
    with subprocess.Popen([sys.executable, "-m", "pangu_dialogue", *arguments]) as job:
        while not kept.exists() or kept.stat().st_size < 1000:
            assert job.poll() is None
            time.sleep(0.005)
        job.kill()
    with kept.open("ab") as file:
        file.write(b'["cut sho')
    assert not (tmp_path / "out").exists() and "Resuming with" in cli(*arguments).err
    unbroken, _ = evaluate(*arguments[3:-2], out="unbroken")
    assert json.loads((tmp_path / "out/report.json").read_text())["scores"] == pytest.approx(unbroken["scores"])


def test_report_shows_copying_leaks_and_the_parts_of_the_sample(output_of, write):
    train = write("train.jsonl", [["故宫的门票多少钱", "六十元。"], ["你喜欢听什么歌", "民谣"]])
    dialogues = [
        ("travel", ["故宫的门票多少钱？", "六十元", "不贵呀"]),
        ("music", ["你平时听什么歌", "摇滚"]),
        ("music", ["唱一首吧", "不会"]),
    ]
    test = write("test.jsonl", [{"domain": domain, "turns": turns} for domain, turns in dialogues])
    said = {"故宫的门票多少钱？": "六十元", "六十元": "故宫的门票多少钱呢", "你平时听什么歌": "民谣！", "唱一首吧": ""}
    contexts = [turns[:at] for _, turns in dialogues for at in range(1, len(turns))]
    file = write("mine.jsonl", [{"context": context, "hypothesis": said[context[-1]]} for context in contexts])
    report, _ = output_of("static", file, test, "--train", train)
    assert report["habits"]["model"] == {
        "length": 15 / 4,
        "empty": 25,
        "cut_off": 0,
        "copies_context": 25,
        "copies_training": 50,
    }
    assert report["test_items_in_training"] == 25 and report["baselines"]["retrieval"]["f1"] == pytest.approx(
        100 * 6 / 7 / 4
    )
    assert {name: (own["samples"], own["scores"]["f1"]) for name, own in report["by_domain"].items()} == {
        "music": (2, 0),
        "travel": (2, 50),
    }
    assert {name: own["samples"] for name, own in report["by_context_turns"].items()} == {"1": 3, "2-3": 1}
    assert report["published"] == [] and set(report["baselines"]) == {"echo", "random", "retrieval", "human"}


def test_kdconv_as_published_gets_the_known_baselines_and_the_published_rows(output_of, endpoint, shared, tmp_path):
    kdconv = shared / "corpora/kdconv"
    report, _ = output_of("static", endpoint.url, kdconv, "--train", kdconv, "--samples=400", "--protocol=eva")
    for name, known in (("echo", 20.14), ("retrieval", 24.04)):
        assert report["baselines"][name]["f1"] == pytest.approx(known, abs=3)
    assert report["by_domain"].keys() == {"film", "music", "travel"} and report["published"][0]["scores"]["f1"] == 22.64
    assert "not measured on the same sample" in (tmp_path / "out/report.html").read_text()


def test_stc_as_published_is_scored_against_all_replies_to_a_post(output_of, endpoint, write):
    pairs = [["今 天 好 冷", "多 穿 点"], ["今 天 好 冷", "是 啊 好 冷"], ["下 雨 了", "带 伞"]]
    endpoint.respond = lambda body: "是啊好冷" if "冷" in body["messages"][0]["content"] else "带伞"
    report, replies = output_of(
        "static", endpoint.url, write("STC_test.json", json.dumps({"test": pairs})), "--multi-reference"
    )
    assert (report["samples"], report["scores"]["f1"], report["published"][0]["set"]) == (2, 100, "STC dev")
    assert {"多穿点", "是啊好冷"} in [set(reply.get("references", ())) for reply in replies]


def test_decoding_runs_seven_strategies_on_both_kinds_of_context(output_of, model_folder, tmp_path):
    report, replies = output_of("decoding", model_folder, STARTER_CORPUS, "--samples=6", file="single_turn-beam.jsonl")
    assert {kind: len(own["strategies"]) for kind, own in report["contexts"].items()} == {
        "single_turn": 8,
        "multi_turn": 8,
    }
    assert [len(reply["context"]) for reply in replies] == [1] * 6
    lengths = {name: row["habits"]["length"] for name, row in report["contexts"]["multi_turn"]["strategies"].items()}
    assert lengths["beam_sampling_min_length"] > lengths["beam"]
    assert (tmp_path / "out/quality_diversity.png").read_bytes().startswith(b"\x89PNG")


def test_perplexity_is_the_models_own_loss_on_the_reply_and_its_end(evaluate, chatbot, network, write):
    report, _ = evaluate(write("one.jsonl", [["今天冷吗？", "有点冷，多穿点。"]]))
    tokenizer = chatbot.chat_format.tokenizer
    context, reply = ([*tokenizer.encode(turn), tokenizer.eos_token_id] for turn in ("今天冷吗？", "有点冷，多穿点。"))
    loss = network(torch.tensor([context + reply]), labels=torch.tensor([[-100] * len(context) + reply])).loss
    assert report["scores"]["perplexity"] == pytest.approx(math.exp(loss.item()), rel=1e-4)
    assert report["scores"]["unit_perplexity"] == pytest.approx(math.exp(loss.item() * len(reply) / 9), rel=1e-4)


def test_dialogue_text_stays_text_in_the_page(evaluate, write, tmp_path):
    evaluate(write("one.jsonl", [["<script>alert(1)</script>", "<img src=x>好"]]))
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and "<img" not in page


def test_corpus_without_a_test_split_is_refused(cli, model_folder, write, tmp_path):
    corpus = write("corpus/train.jsonl", [["你好", "你好呀"]]).parent
    cli("eval", "static", model_folder, corpus, "--out", tmp_path / "out").fails_with("no test split", "--holdout")
