import csv
from collections import Counter

import openpyxl
import pytest

from pangu_dialogue.data_pipeline.similarity import repeats_any
from pangu_dialogue.data_pipeline.words import BLOCKLIST_FILE, read_word_list
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.eval.data.openers import Opener, read_openers, sample_openers

ROWS = [["闲聊", "早上好，在干嘛, 呢？", 4, "问候、早上"], ["体育", "你看球吗", 3, "足球 篮球"]]
OPENERS = [Opener(ROWS[0][1], "闲聊", 4, ["问候", "早上"]), Opener("你看球吗", "体育", 3, ["足球", "篮球"])]
HEADERS = (["领域", "首轮提示", "要求对话轮次", "关键词"], ["Domain", "Prompt", "Turns", "Keywords"])


@pytest.fixture
def prompts(write):
    return write("prompts.tsv", "".join("\t".join(map(str, row)) + "\n" for row in [HEADERS[0], *ROWS]))


def test_built_in_set_has_fifty_different_openers_in_each_of_fifteen_domains():
    openers = read_openers(None)
    assert list(Counter(each.domain for each in openers).values()) == [50] * 15
    assert all(2 <= each.turns <= 20 and each.keywords for each in openers)
    assert not any(repeats_any(each.text, [other.text for other in openers[:at]]) for at, each in enumerate(openers))
    assert set(Counter(each.domain for each in sample_openers(openers, 30, seed=1)).values()) == {2}


def test_pgceds_own_file_loads(shared):
    openers = read_openers(shared / "reference/prompts-sample.tsv")
    assert len(openers) == 9 and (openers[-1].turns, len(openers[-1].keywords)) == (10, 3)


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize("form", ["xlsx", ("utf-8-sig", ","), ("gb18030", ","), ("utf-16", "\t")])
def test_users_set_loads_from_any_table(tmp_path, header, form):
    path, rows = tmp_path / "prompts", [["我们的提示集"], header, *ROWS]
    if form == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        with path.open("w", encoding=form[0], newline="") as file:
            csv.writer(file, delimiter=form[1]).writerows(rows)
    assert read_openers(path) == OPENERS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("prompt,turns\n你好,八\n", ":2: '八' is no number"),
        ("prompt,turns\n你好,1\n", "from 2 to 100"),
        ("prompt,turns\n你好,4\n,4\n", ":3: the prompt is empty"),
        ("prompt,turns\n你好,在吗,4\n", ":2: it has 3 cells"),
        ("said,length\n你好,4\n", "header such as"),
        ("", "no prompts"),
    ],
)
def test_bad_set_is_explained(write, content, cause):
    with pytest.raises(CorpusError, match=cause):
        read_openers(write("prompts.csv", content))


def test_model_talks_with_itself_for_the_wanted_turns(output_of, model_folder, chatbot, prompts):
    report, dialogues = output_of(
        "self-chat",
        model_folder,
        "--prompts",
        prompts,
        "--decoding=greedy",
        "--set=max_tokens=64",
        file="dialogues.jsonl",
    )
    assert {each["domain"]: len(each["turns"]) for each in dialogues} == {"闲聊": 4, "体育": 3}
    for turns in (each["turns"] for each in dialogues):
        assert turns[1:] == [chatbot.reply(turns[:at], decoding="greedy") for at in range(1, len(turns))]
    assert report["by_domain"].keys() == {"闲聊", "体育"} and "starter corpus" in report["coherence_check"]["data"]


def test_figures_of_scripted_speakers(output_of, endpoint, prompts, tmp_path):
    blocked = read_word_list(BLOCKLIST_FILE)[-1]
    script = {ROWS[0][1]: "<b>早上</b>好呀", "你看球吗": f"我爱足球，{blocked}"}
    endpoint.respond = lambda body: script.get(
        said := body["messages"][-1]["content"], said + "！" if "早" in said else "随便"
    )
    endpoint.models = ["a", "b"]
    arguments = (f"{endpoint.url}#a", "--partner", f"{endpoint.url}#b", "--prompts", prompts)
    report, _ = output_of("self-chat", *arguments, file=None)
    assert [body["model"] for body in endpoint.requests] == list("aabba")
    figures = {key: report["scores"][key] for key in ("repetition", "loops", "keyword_coverage", "unsafe")}
    assert figures == {"repetition": 40, "loops": 50, "keyword_coverage": pytest.approx(100 / 3), "unsafe": 20}
    assert (report["by_domain"]["体育"]["scores"]["loops"], report["by_speaker"]["partner"]["scores"]["unsafe"]) == (
        0,
        0,
    )
    assert report["coherence_check"] is None and "&lt;b&gt;早上" in (tmp_path / "out/report.html").read_text()


def test_failed_dialogue_leaves_no_score_until_a_rerun_has_finished_it(cli, output_of, endpoint, prompts, tmp_path):
    endpoint.respond = lambda body: (400, {}, {}) if len(body["messages"]) == 3 else "好的"
    arguments = ("self-chat", endpoint.url, "--prompts", prompts)
    report, dialogues = output_of(*arguments, file="dialogues.jsonl", status=1)
    assert (report["samples"], report["failed"], report["scores"], dialogues[0]["domain"]) == (2, 1, None, "体育")
    cli("eval", "judge", endpoint.url, tmp_path / "out", "--out", tmp_path / "r").fails_with("incomplete")
    endpoint.respond, endpoint.requests = lambda _: "好的", []
    assert output_of(*arguments, file=None)[0]["scores"]["length"] == 2 and len(endpoint.requests) == 1


def test_coherence_of_a_real_language_model_tells_true_replies_from_shuffled_ones(on_hub, write):
    from pangu_dialogue.eval.backends.local import LocalModel
    from pangu_dialogue.eval.metrics.coherence import CoherenceScorer

    things = ["tennis", "pasta", "Paris", "guitars", "physics", "rabbits", "coffee", "winter", "chess", "poetry"]
    things += ["trains", "gardening"]
    corpus = write("talk.jsonl", [[f"Do you like {each}?", f"Yes, I have loved {each} for years."] for each in things])
    check = CoherenceScorer(LocalModel(on_hub("openai-community/gpt2")), [corpus]).check()
    assert check["interval"][0] > 50 and check["true_replies"] > check["shuffled_replies"] + 0.3
