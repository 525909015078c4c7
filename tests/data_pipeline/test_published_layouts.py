"""Each corpus in each of its layouts: on invented records, and on the real files where there are any."""

import gzip
import json

import pytest

from pangu_dialogue.data_pipeline.conversation import Fact
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS

DIALOGUES = [["今天 天气 真 好", "是 啊 ， 出去 走走 吧"], ["你 看 过 Star Wars 吗", "看 过 3 遍"]]
PLAIN = [["今天天气真好", "是啊，出去走走吧"], ["你看过Star Wars吗", "看过3遍"]]


def dump(value, **options):
    return json.dumps(value, ensure_ascii=False, **options)


def lines(rows, delimiter="\t"):
    return "".join(delimiter.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("LCCC-base.json", dump(DIALOGUES)),
        ("LCCC-base.json", dump(DIALOGUES, indent=0)),
        ("LCCC-base.json", "[\n" + ",\n".join(map(dump, DIALOGUES)) + "\n]"),
        ("lccc.jsonl.gz", gzip.compress(lines([dump(turns)] for turns in DIALOGUES).encode())),
        ("lccc.txt", lines(DIALOGUES)),
        ("rgc.txt", lines(([*turns, "别的 问题", "别的 回答"] for turns in DIALOGUES), "|")),
        ("douban.txt", lines([["1", *DIALOGUES[0]], ["0", DIALOGUES[0][0], "错 的"], ["1", *DIALOGUES[1]]])),
        ("ecm.json", dump([[[post, 1, 0], [[reply, 2, 2]]] for post, reply in DIALOGUES], indent=1)),
        ("nlpcc.json", dump([[[post, 1], [reply, 0]] for post, reply in DIALOGUES])),
        ("dialog_release.json", dump([{"dialog_id": "0_1", "document_id": 0, "content": d} for d in DIALOGUES])),
        ("duconv.txt", [{"goal": [], "knowledge": [], "conversation": turns} for turns in DIALOGUES]),
        ("duconv.txt", [{"goal": [], "knowledge": [], "history": [a], "response": b} for a, b in DIALOGUES]),
        ("luge.txt", [{"conversation": turns} for turns in DIALOGUES]),
        ("luge.txt", [{"history": post, "response": reply} for post, reply in DIALOGUES]),
        ("luge.txt", [{"history": [post], "response": reply, "profile": []} for post, reply in DIALOGUES]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_layout_is_detected_and_its_spacing_undone(turns, write, name, content):
    assert turns(write(name, content)) == PLAIN


def test_spacing_per_character_joins_numbers_and_letters(turns, write):
    corpus = write("lccc.jsonl", [["都 2 0 1 8 年 了 ， 还 在 p 图", "O K ， 去 看 Lion King 吧"]])
    assert turns(corpus) == [["都2018年了，还在p图", "OK，去看Lion King吧"]]


def test_spaces_that_people_typed_are_left(turns, write):
    typed = [["好的 我知道了 明天见", "行 那就这么定了"], ["今天累死了 不想做饭", "点外卖吧 我请客"]]
    assert turns(write("chat.jsonl", typed)) == typed
    assert turns(write("chat.jsonl", typed), spacing="word")[0][0] == "好的我知道了明天见"


def test_splits_inside_one_file(turns, write):
    corpus = write("STC.json", dump({"train": DIALOGUES[:1], "valid": DIALOGUES[1:]}))
    assert (turns(corpus, "train"), turns(corpus, "valid"), turns(corpus, "test")) == (PLAIN[:1], PLAIN[1:], [])


@pytest.mark.parametrize("given", ["", "stc_weibo_train_post", "stc_weibo_train_response"])
def test_stc_pairs_stay_aligned_past_invalid_bytes(turns, write, tmp_path, given):
    (first, second), bad = DIALOGUES, "坏 的".encode()[:-1]
    write("stc/stc_weibo_train_post", b"\n".join([first[0].encode(), bad, second[0].encode()]))
    write("stc/stc_weibo_train_response", lines([[first[1]], ["丢 了"], [second[1]]]))
    assert turns(tmp_path / "stc" / given) == PLAIN


def test_stc_files_out_of_step_or_alone_are_refused(cli, write):
    posts = write("stc_weibo_train_post", "一 问\n二 问\n")
    cli("data", "stats", posts).fails_with("pair of files")
    write("stc_weibo_train_response", "一 答\n")
    cli("data", "stats", posts).fails_with("stc_weibo_train_response", "no line 2")


def test_naturalconv_is_split_by_its_lists_of_ids(turns, write):
    records = [{"dialog_id": f"0_{index}", "document_id": 0, "content": d} for index, d in enumerate(DIALOGUES)]
    write("nc/train.txt", "0_1\n")
    write("nc/test.txt", "0_0\r\n")
    write("nc/document_url_release.json", '[{"document_id": 0, "url": "x"}]')
    folder = write("nc/dialog_release.json", dump(records)).parent
    assert (turns(folder, "train"), turns(folder, "test")) == (PLAIN[1:], PLAIN[:1])


def test_kdconv_keeps_its_domain_and_each_turns_facts(read, write):
    attr = {"name": "故宫", "attrname": "门票", "attrvalue": "60元"}
    write("kdconv/travel/kb_travel.json", dump({"故宫": [["故宫", "门票", "60元"]]}))
    messages = [{"message": "故宫门票多少？"}, {"message": "60元。", "attrs": [attr]}]
    (dialogue,) = read(write("kdconv/travel/dev.json", dump([{"name": "故宫", "messages": messages}])).parent, "valid")
    assert (dialogue.source, dialogue.domain) == ("kdconv", "travel")
    assert dialogue.knowledge == [Fact("60元", "故宫", "门票", turn=1)]


def test_duconv_keeps_its_knowledge_and_the_link_in_its_goal(read, write):
    record = {
        "goal": [["START", "甲", "乙"], ["甲", "主演", "乙"]],
        "knowledge": [["甲", "短评", "很 好看"], ["甲", "领域", "电影"]],
        "conversation": DIALOGUES[0],
    }
    (dialogue,) = read(write("dev.txt", [record]))
    assert [fact.value for fact in dialogue.knowledge] == ["很好看", "电影", "乙"]


@pytest.mark.parametrize(
    ("detail", "question"),
    [
        ("", "怎么学？"),
        ("怎么学", "怎么学？"),
        ("怎么学？我是新手", "怎么学？我是新手"),
        ("我是新手", "怎么学？\n我是新手"),
    ],
)
def test_forum_question_joins_title_and_description_without_repeating(turns, write, detail, question):
    baike = {"qid": "1", "category": "教育", "title": "怎么学？ ", "desc": detail, "answer": "多练"}
    webtext = {"qid": 1, "title": "怎么学？", "desc": detail, "topic": "学习", "content": "多练", "answer_id": 2}
    assert turns(write("a.json", [baike])) == turns(write("b.json", [webtext])) == [[question, "多练"]]


@pytest.mark.parametrize(
    ("corpus", "counts"),
    [
        ("kdconv", {"valid": 450, "test": 225}),
        ("lccc", {"train": 11_000, "valid": 2200, "test": 200}),
        ("douban", {"train": 57}),
        ("crosswoz/val.json.zip", {"valid": 500}),
        ("duconv", {"valid": 200}),
        ("estc", {"train": 173}),
        ("webtext", {"train": 1}),
        ("baike", {"train": 1}),
    ],
)
def test_real_corpora_read_whole_and_unspaced(clean, shared, corpus, counts):
    cleaned = clean(shared / "corpora" / corpus, "--rules", "none")
    assert cleaned.report["written"] == counts
    assert cleaned.report["dropped"] == ({"wrong_reply": 57} if corpus == "douban" else {})
    text = "".join(turn for split in counts for turns in cleaned.turns(split) for turn in turns)
    assert text.count(" ") < 0.02 * len(text)


def test_crosswoz_is_keyed_by_id_and_its_sys_is_the_assistant(read, write):
    messages = [
        {"content": text, "role": role, "dialog_act": []} for text, role in zip(PLAIN[0], ("usr", "sys"), strict=True)
    ]
    (dialogue,) = read(write("val.json", dump({"391": {"sys-usr": [1, 2], "messages": messages}}, indent=4)))
    assert (dialogue.id, dialogue.source, dialogue.turns) == ("391", "crosswoz", PLAIN[0])
    assert dialogue.labels == ["user", "assistant"]


def evidence(path):
    return {(file.is_published, file.is_social) for file in Input(path).files}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chats.json", dump(PLAIN)),
        ("chats.tsv", lines(PLAIN)),
        ("labelled.tsv", lines(["1", *turns] for turns in PLAIN)),
        ("log.json", [{"dialog_id": "7", "content": PLAIN[0]}]),
        ("log.json", [{"messages": [{"message": turn} for turn in PLAIN[0]]}]),
        ("faq.json", [{"qid": 7, "title": "在吗", "answer": "在"}]),
        ("lccc_style.json", [{"question": "在吗", "answer": "在"}]),
    ],
    ids=range(7),
)
def test_shape_alone_does_not_make_a_file_a_published_corpus(read, write, name, content):
    assert evidence(write(name, content)) == {(False, False)}
    assert read(write(name, content))[0].source == name.partition(".")[0]


def test_common_layout_is_published_only_under_the_publishers_name(write):
    assert evidence(write("a.json", dump([list(map(" ".join, turns)) for turns in PLAIN]))) == {(False, True)}
    by_word = [["我 的 手机 是 13812345678 ， 请 回电", "好的 ， 已经 登记 ， 稍后 联系 您 。"]] * 9
    assert evidence(write("test.tsv", lines(by_word))) == {(False, False)}
    assert evidence(write("LCCC-base_test.json", dump(PLAIN))) == {(True, True)}


@pytest.mark.parametrize("is_published", [True, False])
def test_clean_corpus_keeps_what_its_report_says_of_its_test_split(write, tmp_path, is_published):
    for split in ("train", "test"):
        write(f"clean/{split}/part-00000.jsonl", [{"turns": PLAIN[0], "source": "lccc"}])
    CLEAN_CORPUS.write_manifest(tmp_path / "clean", {"published_test": is_published})
    found = {file.source.split: file.is_published for file in Input(tmp_path / "clean").files}
    assert found == {"train": False, "test": is_published}


def test_real_corpora_are_known_for_what_they_are(shared):
    expected = {
        **dict.fromkeys(("lccc", "douban", "estc"), (True, True)),
        **dict.fromkeys(("kdconv", "duconv", "webtext", "baike", "crosswoz"), (True, False)),
    }
    assert {name: evidence(shared / "corpora" / name) for name in expected} == {k: {v} for k, v in expected.items()}


def test_clean_corpus_is_read_by_its_manifest_without_detection(turns, write, tmp_path, monkeypatch):
    write("clean/train/part-00000.jsonl", [{"turns": ["你 好 吗", "我 很 好"], "source": "chat"}])
    CLEAN_CORPUS.write_manifest(tmp_path / "clean", {})
    monkeypatch.delattr("pangu_dialogue.data_pipeline.readers.detection.detect._detect_text")
    for path in ("clean", "clean/train", "clean/train/part-00000.jsonl"):
        assert turns(tmp_path / path) == [["你 好 吗", "我 很 好"]]


def test_part_that_a_user_added_to_a_clean_corpus_is_detected(turns, write, tmp_path):
    write("clean/train/part-00000.jsonl", [{"turns": PLAIN[0], "source": "chat"}])
    write("clean/train/part-00001.jsonl", '{"question": "你在吗", "answer": "我在"}'.encode("gb18030"))
    CLEAN_CORPUS.write_manifest(tmp_path / "clean", {})
    assert turns(tmp_path / "clean") == [PLAIN[0], ["你在吗", "我在"]]
