"""The rules that look at the whole corpus."""

import json
import random

import pytest

from pangu_dialogue.data_pipeline.cleaning.passes import prepare

STORY = ["我昨天和朋友去了城南新开的那家书店，里面特别安静", "听起来不错，周末我也想带孩子过去看一看"]
ADVERT = "这款产品我已经用了三个月效果真的非常好大家都来试试吧"


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    """So that these few records span shards, as a real corpus's do."""
    monkeypatch.setattr(prepare, "SHARD_RECORDS", 7)
    monkeypatch.setattr("pangu_dialogue.data_pipeline.cleaning.executors.pools.available_cores", lambda: 1)


@pytest.fixture
def social(clean):
    return lambda *arguments, rules=(), **named: clean(*arguments, rules={"base": "social", **dict(rules)}, **named)


@pytest.fixture
def filler(starter_dialogues):
    return [dialogue.turns for dialogue in starter_dialogues[::20]]


def test_duplicates_go_across_corpora_whatever_their_spacing_script_or_punctuation(social, write, filler):
    first = write("first.jsonl", [STORY, *filler])
    spaced = write("second.txt", "\t".join(" ".join(turn.replace("，", "!").replace("书", "書")) for turn in STORY))
    cleaned = social(first, spaced)
    assert (cleaned.turns(), cleaned.report["dropped"]) == ([STORY, *filler], {"duplicate": 1})


def test_near_duplicate_goes_but_another_reply_to_the_same_post_stays(social, filler):
    near = [STORY[0].replace("昨天", "前天"), STORY[1] + "呢"]
    others = [[STORY[0] * 2, "我也想去"], [STORY[0] * 2, "我不想去"], [STORY[0], "那里人多吗"]]
    cleaned = social([STORY, *filler, near, *others])
    assert (cleaned.turns(), cleaned.report["dropped"]) == ([STORY, *filler, *others], {"near_duplicate": 1})


def test_one_changed_character_is_found_in_nearly_every_dialogue(social, starter_dialogues, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_RECORDS", 500)
    originals = [dialogue.turns for dialogue in starter_dialogues]
    cleaned = social(originals + [["嗯" + turns[0], *turns[1:]] for turns in originals])
    assert cleaned.turns()[: len(originals)] == originals
    assert cleaned.report["dropped"]["near_duplicate"] >= 0.99 * len(originals)


def test_long_reply_to_more_than_two_contexts_is_an_advert(social, filler):
    twice = [
        ["皮肤好干", ADVERT],
        ["想买手机", ADVERT],
        ["想买手机。", ADVERT],
        *([turns[0], "说得对"] for turns in filler),
    ]
    assert social(twice).report["dropped"] == {"duplicate": 1}
    cleaned = social([*twice, ["在吗", "在的", ADVERT, "什么产品", "别理他"]])
    assert cleaned.report["dropped"] == {"advert": 2, "duplicate": 1}
    assert cleaned.turns()[-2:] == [["在吗", "在的"], ["什么产品", "别理他"]]


def test_help_desk_may_repeat_its_answer(social):
    assert (
        social([{"问题": question, "答案": ADVERT} for question in ("怎么退货", "如何退款", "不想要了")]).report["kept"]
        == 3
    )


def test_context_of_a_wrong_test_reply_still_guards(clean, write, filler):
    cleaned = clean([STORY, *filler], write("test.txt", "\t".join(["0", *STORY, "错的回答"])))
    assert (cleaned.turns(), cleaned.report["dropped"]) == (filler, {"wrong_reply": 1, "in_test": 1})


def test_generic_reply_goes_only_from_the_end_and_duplicates_do_not_make_one(clean, filler):
    generic = [[turns[0], "我也不知道"] for turns in filler]
    midway = ["他去哪了", "我也不知道", "那我打个电话问问", "我也不知道"]
    cleaned = clean([*generic, midway, *[STORY] * 30], rules={"generic_reply": {"frequent_over": 20}})
    assert cleaned.turns() == [midway[:3], STORY]


def test_replies_to_one_context_are_capped(clean, filler):
    cleaned = clean([["大家好", turns[1]] for turns in filler], rules={"replies_per_context": {"max_replies": 5}})
    assert cleaned.turns() == [["大家好", turns[1]] for turns in filler[:5]]


def test_own_test_split_is_normalized_but_not_filtered_and_its_matches_leave_training(social, write, filler, tmp_path):
    test = [["這是[泪]13800138000", "转发微博"], ["谢谢", "不客气"], ["谢谢", "不客气"]]
    write("in/test.jsonl", [*test, [turn.replace("书", "書") for turn in STORY], ["看这个", "[泪]"]])
    inside = ["在吗", "在的", *STORY, "好啊", "一起去"]
    near = [STORY[0].replace("昨天", "前天"), STORY[1]]
    stock = ["给你带了早饭", "谢谢", "不客气"]
    write("in/train.jsonl", [STORY, *filler, inside, near, ["谢谢", "不客气"], stock])
    cleaned = social(tmp_path / "in")
    assert cleaned.turns("test") == [["这是<电话>", "转发微博"], ["谢谢", "不客气"], ["谢谢", "不客气"], STORY]
    assert cleaned.turns() == [*filler, inside[:3], inside[4:], stock]
    assert cleaned.report["dropped"] == {"in_test": 3, "empty": 1}


def test_published_test_split_keeps_its_text_through_a_second_cleaning(clean, write, filler, tmp_path):
    published = ["這家店的電話是13800138000嗎", "是的"]
    facts = [{"name": "小店", "attrname": "电话", "attrvalue": "13800138000"}]
    for split, dialogues in (("train", filler), ("test", [published])):
        records = [{"messages": [{"message": turn, "attrs": facts} for turn in turns]} for turns in dialogues]
        write(f"in/travel/{split}.json", json.dumps(records))
    once = clean(tmp_path / "in", out="once")
    assert once.turns("test") == clean(once.folder, out="twice").turns("test") == [published]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("12元", "25元"),
        ("1.5元", "15元"),
        ("三天", "五天"),
        ("C++", "C#"),
        ("Pro", "Max"),
        ("可以", "不可以"),
        ("3+2", "3-2"),
    ],
)
def test_texts_that_differ_in_a_number_symbol_word_or_negation_are_not_duplicates(social, one, other):
    pair = [[STORY[0], f"{STORY[1]}，他们说{word}"] for word in (one, other)]
    assert social([*pair, [STORY[0], f"嗯，{STORY[1]}，他们说{one}"]]).turns() == pair


def test_dialogues_that_differ_in_prompt_roles_or_facts_are_not_duplicates(social):
    turns = [*STORY, "好的，地址在哪里", "就在地铁站旁边"]
    settings = [
        {},
        {"system": "你是店员"},
        {"system": "你是朋友"},
        {"roles": ["user", "assistant"] * 2},
        {"roles": ["assistant", "user"] * 2},
        {"knowledge": [{"value": "书店九点开门"}]},
    ]
    records = [{"turns": turns, "source": "mine", **setting} for setting in settings]
    assert social([*records, *records]).records() == records


@pytest.mark.parametrize("rules", ["default", "none"])
def test_excluded_input_guards_without_being_written_or_counted(clean, write, filler, rules):
    cleaned = clean([STORY, *filler], "--exclude", write("benchmark.txt", "\t".join(STORY)), "--rules", rules)
    assert (cleaned.turns(), cleaned.report["dropped"]) == (filler, {"in_test": 1})
    assert cleaned.report["read"] == len(filler) + 1


def test_valid_copy_outlives_the_training_copy(clean, write, filler, tmp_path):
    write("in/train.jsonl", [STORY, *filler])
    write("in/valid.jsonl", [STORY])
    cleaned = clean(tmp_path / "in")
    assert (cleaned.turns(), cleaned.turns("valid")) == (filler, [STORY])


def test_holdout_depends_on_each_dialogue_alone_and_fills_only_missing_splits(clean, write, starter_dialogues):
    dialogues = [dialogue.turns for dialogue in starter_dialogues[:200]]
    whole = clean(dialogues, "--holdout", 0.1, out="whole")
    half = clean(dialogues[::-2], "--holdout", 0.1, out="half")
    for split in ("valid", "test"):
        assert 10 <= len(whole.turns(split)) <= 32
        assert sorted(half.turns(split)) == sorted(turns for turns in whole.turns(split) if turns in dialogues[::-2])
    with_test = clean(dialogues, write("test.jsonl", [STORY]), "--holdout", 0.1)
    assert (with_test.turns("valid"), with_test.turns("test")) == (whole.turns("valid"), [STORY])


@pytest.mark.parametrize("seed", range(6))
def test_cleaning_twice_equals_cleaning_once(social, filler, seed):
    rng = random.Random(seed)
    phrases = [turn for turns in filler[:2] for turn in turns] + [ADVERT, "我也不知道", "转发微博", *STORY]
    noise = ["", "", "", "啊", "[泪]", "嗯嗯", "@小明 "]
    corpus = [[rng.choice(noise) + rng.choice(phrases) for _ in range(rng.randint(2, 5))] for _ in range(150)]
    rules = {"generic_reply": {"frequent_over": 20}, "replies_per_context": {"max_replies": 3}}
    once = social(corpus, "--holdout", 0.05, rules=rules, out="once")
    twice = social(once.folder, rules=rules, out="twice")
    assert len(once.report["removed_turns"]) >= 5
    assert all(twice.records(split) == once.records(split) for split in ("train", "valid", "test"))


def test_relevance_drops_a_reply_that_shares_nothing_with_its_context(clean, filler):
    pairs = [["你喜欢吃火锅吗", "火锅是我的最爱"], ["你喜欢吃饺子吗", "明早九点开会"]]
    cleaned = clean([*pairs, *filler], rules={"relevance": True})
    assert pairs[0] in cleaned.turns() and pairs[1] not in cleaned.turns()


def test_sentence_encoder_sees_relevance_without_shared_characters(clean, on_hub):
    pairs = [["我肚子饿了", "想吃点什么东西"], ["我肚子饿了", "股票今天大跌"]]
    encoder = on_hub("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    cleaned = clean(pairs, rules={"relevance": {"encoder": encoder, "min_score": 0.3}})
    assert (cleaned.turns(), cleaned.report["dropped"]) == (pairs[:1], {"relevance": 1})


def test_fluency_drops_scrambled_text(clean, starter_dialogues, monkeypatch):
    monkeypatch.setattr(prepare, "SHARD_RECORDS", 500)
    fluent, scrambled = ["你周末有空吗", "我也不知道什么时候有时间"], ["你今天有空吗", "时么知也候我间道什有不时"]
    cleaned = clean([fluent, scrambled, *(dialogue.turns for dialogue in starter_dialogues)], rules={"fluency": True})
    assert fluent in cleaned.turns() and scrambled not in cleaned.turns()


@pytest.mark.parametrize("corpus", ["kdconv", "lccc", "duconv", "prose"])
def test_default_rules_keep_nearly_all_of_a_good_corpus(clean, shared, monkeypatch, corpus):
    monkeypatch.setattr(prepare, "SHARD_RECORDS", 20_000)
    report = clean(shared / "corpora" / corpus).report
    assert report["kept"] >= 0.99 * report["read"]
