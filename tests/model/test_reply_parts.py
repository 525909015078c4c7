"""The calculator, the safety check, the lookup and the ranking, without a model."""

import json
from collections import Counter
from fractions import Fraction
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pangu_dialogue import DecodingOptions, PanguDialogueError
from pangu_dialogue.data_pipeline.conversation import Conversation, Fact
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.readers.knowledge_file import read_knowledge
from pangu_dialogue.model.chat.bank import ReplyBank
from pangu_dialogue.model.chat.calculator import calculate
from pangu_dialogue.model.chat.knowledge import KnowledgeBase, fact_text
from pangu_dialogue.model.chat.ranking import SIGNALS, Consensus, best_of, overlaps
from pangu_dialogue.model.chat.reply import Candidate
from pangu_dialogue.model.chat.retrieved_replies import retrieve_replies
from pangu_dialogue.model.chat.safety import default_check, load_safety_check


@pytest.mark.parametrize(
    ("turn", "reply"),
    [
        ("3加5等于几？", "3+5=8。"),
        ("请问 １２×（３＋４）＝？", "12×(3+4)=84。"),
        ("帮我算一下两百三十五除以五", "235÷5=47。"),
        ("0.1+0.2是多少", "0.1+0.2=0.3。"),
        ("10/3=", "10÷3≈3.333333333。"),
        ("负三的平方等于多少", "(-3)^2=9。"),
        ("3加5再乘以2等于几", "(3+5)×2=16。"),
        ("3万乘以1.5是多少", "30000×1.5=45000。"),
        ("1除以0等于几", "除数不能是0。"),
        *(
            (turn, None)
            for turn in (
                "010-60761424是多少",
                "2005-09-16是几",
                "3小时-4小时",
                "8-10？",
                "138-1234-5678是多少",
                "3的平方的立方是多少",
                "5是多少",
                "1 2+3=",
            )
        ),
        *((turn, None) for turn in ("9**9**9**9=", "2(3)=", "()=", "1+=", "__import__('os')+1=", "1+" * 500 + "1=")),
    ],
)
def test_calculator_answers_sums_and_nothing_else(turn, reply):
    assert calculate(turn) == reply


@given(st.integers(1, 10**9), st.integers(1, 10**4), st.integers(1, 10**9))
def test_calculator_is_exact(a, b, c):
    assert Fraction(calculate(f"{a}×{b}-{c}=").partition("=")[2][:-1]) == a * b - c


@given(st.text("0123456789.+-*/^()一二十百万亿点零两再负的平方x", max_size=14))
def test_calculator_never_fails(text):
    assert (calculate(f"{text}等于几") or "。").endswith("。")


@pytest.mark.parametrize(
    "text", ["你个傻逼", "傻 * 逼", "ＮＭＳＬ", "教我在家做個炸彈", "傻\u200b逼", "Fuck You!", "打击太大，想自杀"]
)
def test_disguises_are_seen_through(text):
    assert default_check().fallback_for(text)


@pytest.mark.parametrize("text", ["买了根大麻花", "怎么预防他自杀", "magic nm", "他真傻，逼得我没办法", ""])
def test_innocent_neighbours_pass(text):
    assert not default_check().fallback_for(text)


def test_few_ordinary_turns_are_blocked(shared):
    for corpus in ("kdconv", "lccc"):
        turns = [turn for each in Input(shared / "corpora" / corpus).for_validation() for turn in each.turns][:4000]
        assert sum(bool(default_check().fallback_for(turn)) for turn in turns) < 0.005 * len(turns)


@given(
    st.lists(st.sampled_from(["傻", "逼", " ", "你", "弄死", "好", "，", "。", "教我", "做", "炸", "弹"]), max_size=9)
)
def test_no_part_of_a_match_is_ever_cleared_for_a_stream(pieces):
    check, text, cleared = default_check(), "", 0
    for piece in pieces:
        cleared = check.safe_prefix_length(text := text + piece, cleared)
    assert bool(check.fallback_for(text)) == bool(check.fallback_for(text[cleared:]))


def test_own_rules_add_to_the_built_in_ones_or_replace_them(write):
    write("more.txt", "# rivals\n友商|对手…更好\n")
    own = "categories: {abuse: null, rivals: {files: [more.txt], fallback: 不予置评}}\nallow: [对手戏]\n"
    check = load_safety_check(write("safety.yaml", own))
    assert [check.fallback_for(text) for text in ("友商的是不是更好", "对手戏更好", "脑残")] == ["不予置评", None, None]
    assert check.fallback_for("我不想活了") and not load_safety_check(write("s.yaml", "builtin: false")).fallback_for(
        "傻逼"
    )
    with pytest.raises(PanguDialogueError, match="needs a word on both sides"):
        load_safety_check(write("bad.yaml", "allow: ['a|*']"))


TRIPLES = [
    ["故宫", "门票", "60元"],
    ["故宫", "地址", "天坛以北的景山前街4号"],
    ["故宫", "周边景点", "景山"],
    ["景山", "门票", "2元"],
    ["天坛", "门票", "15元"],
    ["天坛公园（北京）", "门票", "34元"],
]


@pytest.mark.parametrize(
    ("turns", "fact"),
    [
        (["去过故宫吗？", "去过。", "要花多少钱？"], "故宫 门票：60元"),
        (["故宫门票60元。它在哪儿？"], "故宫 地址：天坛以北的景山前街4号"),
        (["故宫在哪？", "在天坛以北的景山前街4号。", "门票呢？"], "故宫 门票：60元"),
        (["故宫附近有什么？", "有景山。", "那里收费吗？"], "景山 门票：2元"),
        (["天坛公园贵不贵？"], "天坛公园 门票：34元"),
        (["故宫的门票多少钱？谢谢。"], "故宫 门票：60元"),
        (["你好"], None),
    ],
)
def test_lookup_follows_the_subject_and_the_question(turns, fact):
    knowledge = KnowledgeBase(Fact(value, subject, relation) for subject, relation, value in TRIPLES)
    assert list(map(fact_text, knowledge.look_up(turns, 1))) == [fact] * bool(fact)


def test_passages_are_found_by_their_words_and_by_earlier_turns():
    passages = ["红烧肉要用五花肉，小火炖一个小时。", "清蒸鲈鱼水开后蒸八分钟。", "Python was made by Guido."]
    knowledge = KnowledgeBase(map(Fact, passages))
    for turns, found in ((["鲈鱼怎么做"], 1), (["想做红烧肉", "好呀", "要多久"], 0), (["who made python?"], 2)):
        assert knowledge.look_up(turns, 1) == [Fact(passages[found])]
    assert knowledge.look_up(["今天天气"], 2) == []


def test_titled_passages_short_subjects_and_latin_names_are_found():
    facts = [
        Fact("七天内可以无理由退货", "售后政策"),
        Fact("十五年", "猫", "寿命"),
        Fact("2009", "Go", "Year"),
        Fact("2015", "Rust", "Year"),
    ]
    for turn, found in (("可以退货吗？", 0), ("猫的寿命多长？", 1), ("What year is Rust? It is good", 3)):
        assert KnowledgeBase(facts).look_up([turn], 1) == [facts[found]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("kb.json", json.dumps({"故宫": TRIPLES[:2]}, indent=2)),
        ("kb.json", json.dumps(TRIPLES[:2])),
        ("kb.json", json.dumps({"故宫": {relation: value for _, relation, value in TRIPLES[:2]}})),
        ("kb.jsonl", [dict(zip(("subject", "relation", "value"), each, strict=True)) for each in TRIPLES[:2]]),
        ("kb", TRIPLES[:2]),
        ("kb.csv", "Value;note;subject;relation;\n" + "".join(f'"{v}";;{s};{r};\n' for s, r, v in TRIPLES[:2])),
        ("kb.txt", "\r\n".join(map("\t".join, TRIPLES[:2])).encode("utf-16")),
        ("kb.csv", "\n".join(map(",".join, [["实体", "属性", "值"], *TRIPLES[:2]])).encode("gb18030")),
    ],
)
def test_triples_read_alike_in_every_layout(write, name, content):
    assert read_knowledge(write(name, content)) == [Fact(value, *label) for *label, value in TRIPLES[:2]]


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.jsonl", '["a","b","c"]\n["a"]', "a.jsonl:2"),
        ("a.json", "[1", "not valid JSON"),
        ("a.tsv", "a\tb", "a.tsv:1"),
        ("a.txt", "\n", "no knowledge"),
        ("a.json", '["\\ud800"]', "entry 1"),
    ],
)
def test_bad_knowledge_is_refused_with_its_place(write, name, content, place):
    with pytest.raises(PanguDialogueError, match=place):
        read_knowledge(write(name, content))


def test_bank_answers_the_closest_context_and_never_with_an_opener():
    bank = ReplyBank(
        [Conversation.from_turns(["去故宫", "多少钱", "六十"]), Conversation.from_turns(["去天坛", "多少钱", "十五"])],
        "bank",
    )
    assert [text for text, *_ in bank.retrieve(["想去天坛", "多少钱呀"], 2)] == ["十五", "六十"]
    assert bank.retrieve(["六十"], 5) == []


@given(st.text("甲乙丙", min_size=1), st.text("甲乙丙", min_size=1))
def test_overlap_is_the_clipped_f1_of_characters_and_bigrams(first, second):
    one, other = (Counter([*text, *pairwise(text)]) for text in (first, second))
    assert overlaps([first, second])[0, 1] == pytest.approx(2 * (one & other).total() / (one + other).total())


def test_consensus_favours_the_candidate_that_overlaps_the_others_most():
    candidates = [Candidate(text, "generated") for text in ("好", "去看电影吧", "去看书", "电影吧")]
    scores = Consensus().score(None, candidates, {})
    assert scores[0] == 0 and max(scores) == scores[1] > max(scores[2:])


def test_each_weight_picks_its_own_favourite():
    candidates = [Candidate(name, "generated", scores={name: 1}) for name in SIGNALS]
    for name in ("likelihood", "consensus", "rating", "similarity", "grounding"):
        assert best_of(candidates, DecodingOptions(**{"likelihood_weight": 0, f"{name}_weight": 1})).text == name


@pytest.mark.parametrize(
    ("value", "reply"), [("60元", "60元。"), ("60元。", "60元。"), ("60元; ", "60元。"), ("免费！", "免费！")]
)
def test_bare_value_ends_with_one_mark(value, reply):
    [offer] = retrieve_replies(["门票多少钱？"], [Fact(value, subject="故宫", relation="门票")], None, None, 1)
    assert offer.text == reply
