"""With no flag, cleaning keeps what a help desk's text says, and masks only personal data."""

import json
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Batch
from pangu_dialogue.data_pipeline.cleaning.normalizers import masking
from pangu_dialogue.data_pipeline.cleaning.normalizers.masking import mask_personal_data
from pangu_dialogue.data_pipeline.cleaning.speakers import speakers_of
from pangu_dialogue.data_pipeline.readers.layouts.common import parse_turns
from pangu_dialogue.data_pipeline.records import Document

KEPT = [
    "点击[设置]，再点[退款]",
    "请在 https://example.com/help 提交，或拨打400-820-8820",
    "订单 #48178# 能改地址吗",
    "输入*#06#",
    "加上 @staticmethod 就可以了",
    "密码是aaaaaaaa",
    "订单号是15012345678",
    "订单号：15012345678、15012345679和15012345670",
    "订单ID应该是15012345678，学号：\n15012345679",
    "营收15000000000，文件有15032385536 bytes，圆周率是3.14159265359",
    "提交3fa15012345678cde9b1a2c4d5e6f708，编号是550e8400-e29b-41d4-a716-a15012345678",
    "号码有13 15 17 19 21 23，手机1999/2999/3999三档",
    "我打电话问过订单号15012345678",
    "顺丰单号SF15012345678，见 https://example.com/order/15012345678",
    "距离是15000000000米",
    "一共循环15000000000次",
    "流水号是202401011200345",
    "交易号320101202401011234已退款",
    "他家电话是010-12345678，银行客服95588",
    "请写信到 support@example.com，图片叫logo@2x.png",
    'git config user.email "your_email@example.com"',
    "把<型号>换成你的，如果a<b and c>d",
    '写成<div class="a">你好<br>再见</div>，空格是&nbsp;',
    "换行用<br>就行",
    "    if a:\n\tb  =  1\n\n\n\n    c()",
    "// @param name 姓名",
    "凡是说兼职刷单、日赚三百、裸聊、代开发票、加微信abc123的都是诈骗",
    "本店限时促销，全场包邮，还能领优惠券",
    "龙的繁体是龍",
    "東京へ行きます",
    "Sorry, we are closed today.",
    "转发",
    "？",
    "很长的条款。" * 400,
]
MASKED = [
    ("我的手机号是15012345678", "我的手机号是<电话>"),
    ("15012345678", "<电话>"),
    ("订单号15012345678，电话13800138000", "订单号15012345678，电话<电话>"),
    ("电话13800138000订单号15012345678", "电话<电话>订单号15012345678"),
    ("下单号码是13800138000", "下单号码是<电话>"),
    ("手机号或订单号：13800138000", "手机号或订单号：<电话>"),
    ("订单号13800138000就是我的手机号", "订单号<电话>就是我的手机号"),
    ("收件人13800138000米先生", "收件人<电话>米先生"),
    ("打1380 0138 000或138 - 0013 - 8000", "打<电话>或<电话>"),
    ("打138&nbsp;0013\u30008000", "打<电话>"),
    ("https://example.com/?phone=13800138000", "https://example.com/?phone=<电话>"),
    ("＋８６１３８００１３８０００，１３８０－０１３－８０００！", "<电话>，<电话>！"),
    ("013800138000或138\u20110013\u20118000", "<电话>或<电话>"),
    (
        "我手机138 00 13 80 00，手机号是1380013800，我的电话：+852 9123 4567",
        "我手机<电话>，手机号是<电话>，我的电话：<电话>",
    ),
    tuple("联系人：" + "".join(f"{at}.{number} " for at in range(12)) + "谢谢" for number in ("13800138000", "<电话>")),
    ("张三13800138000米兰花园3栋，13900139000元旦后再打", "张三<电话>米兰花园3栋，<电话>元旦后再打"),
    ("黑名单号码13800138000，用手机号查订单13900139000", "黑名单号码<电话>，用手机号查订单<电话>"),
    ("110105\u300019491231\u3000002X、1101 0519 4912 3100 2X、110105 491231 002", "<证件号>、<证件号>、<证件号>"),
    ("发到ｗａｎｇ＠ｅｘａｍｐｌｅ．ｃｏｍ", "发到<邮箱>"),
    ("我家电话是010-12345678", "我家电话是<电话>"),
    ("11010519491231002X", "<证件号>"),
    ("单号11010519491231002X", "单号<证件号>"),
    ("抄错了一位110105194912310021", "抄错了一位<证件号>"),
    ("身份证号是123456789012345678", "身份证号是<证件号>"),
    ("发到wang.lei@example.com", "发到<邮箱>"),
    ("已经寄出了。<br>请留意短信", "已经寄出了。\n请留意短信"),
    (" 第一行\u200b ", "第一行"),
]
REFUND = "请在订单页面点击申请售后，填写原因后寄回商品，三天内退款。"


def said(*turns, **about):
    """Each turn starts with u or a, for its speaker."""
    roles = {"u": "user", "a": "assistant"}
    return {"messages": [{"role": roles[turn[0]], "content": turn[1:]} for turn in turns], **about}


def exported(cli, cleaned):
    out = cleaned.folder.with_name("exported")
    assert cli("data", "export", cleaned.folder, "--out", out).status == 0
    records = map(json.loads, (out / "train.jsonl").read_text().splitlines())
    return [[message["role"][0] + message["content"] for message in record["messages"]] for record in records]


def test_text_keeps_what_it_says(clean):
    dialogues = [["这个怎么办", text] for text in KEPT]
    cleaned = clean(dialogues)
    assert cleaned.turns() == dialogues
    assert "Rules: default." in cleaned.messages and list(cleaned.report["rule_sets"]) == ["default"]


def test_personal_data_is_masked_in_every_split_and_stays_so(clean, write, tmp_path):
    for split in ("train", "test"):
        write(f"in/{split}.jsonl", [[f"{split}第{at}问", text] for at, (text, _) in enumerate(MASKED)])
    once = clean(tmp_path / "in", out="once")
    for split in ("train", "test"):
        assert [reply for _, reply in once.turns(split)] == [masked for _, masked in MASKED]
    assert clean(once.folder, out="twice").data() == once.data()


def test_number_as_a_speakers_name_or_an_id_is_masked(clean):
    record = {"turns": ["在吗", "在的"], "roles": ["13800138000", "13900139000"], "id": "chat-13800138000"}
    (stored,) = clean([record]).records()
    assert (stored["roles"], stored["id"]) == (["<电话>1", "<电话>2"], "chat-<电话>")


def test_id_that_is_a_hash_survives(clean):
    ids = ["3fa15012345678cde9b1a2c4d5e6f708", "550e8400-e29b-41d4-a716-a15012345678"]
    cleaned = clean([said("u在吗", "a在的", id=record_id) for record_id in ids])
    assert [entry["id"] for entry in (*cleaned.records(), *cleaned.removed())] == ids


@pytest.mark.parametrize(
    "text", ["订单号13800138000", "138<b>0013</b>8000", "138\u200b00138000", "&#49;3800138000", "1 3 8 0 0 1 3 8 0 0 0"]
)
def test_log_mask_is_not_fooled_by_labels_or_markup(text):
    assert mask_personal_data(text).removeprefix("订单号") == "<电话>"


def test_rules_file_allows_numbers_and_masks_patterns(clean):
    rules = {
        "phone": {"allow": [13800138000]},
        "email": {"allow": "@shop.cn"},
        "patterns": {"masks": {r"VIP\d{6}": "<会员号>", "(?<=验证码是).{6}": "<码>"}},
    }
    turns = ["我是VIP123456，验证码是a1b2c3，请帮我查一下，13900139000", "请打138-0013-8000或写信给li@shop.cn"]
    cleaned = clean([turns, turns], rules=rules)
    assert cleaned.turns() == [["我是<会员号>，验证码是<码>，请帮我查一下，<电话>", turns[1]]]
    assert "123456" not in "".join(path.read_text() for path in cleaned.folder.glob("*.*"))


def test_pattern_that_would_never_finish_is_named(cli, write, tmp_path, monkeypatch):
    monkeypatch.setattr(masking, "_PATTERN_SECONDS", 0.05)
    rules = write("rules.yaml", "patterns: {masks: {'(a|aa)+$': <码>}}")
    corpus = write("log.jsonl", [["密码是什么", "a" * 60 + "!"]])
    cli("data", "clean", corpus, "--rules", rules, "--out", tmp_path / "clean").fails_with("(a|aa)+$ took over")


def test_rows_that_look_alike_or_share_an_answer_all_stay(clean, write):
    rows = [
        *(
            [f"从仓库发货到{place}的快递运费是多少钱？", "首重一公斤以内的运费是12元，三天送达。"]
            for place in ("北京", "新疆")
        ),
        *([question, REFUND] for question in ("怎么退货", "不想要了", "买错了", "如何退款")),
        *([f"{sum_}等于几", "等于5"] for sum_ in ("3+2", "3-2", "32", "3.2")),
        ["请重复：今天天气很好", "请重复：今天天气很好"],
        *([f"订单{number}到哪了", "您的订单正在配送中，请耐心等待"] for number in range(1500)),
        *(["讲个笑话", f"第{number}个笑话"] for number in range(120)),
    ]
    assert clean(write("faq.tsv", "".join("\t".join(row) + "\n" for row in rows))).turns() == rows


@pytest.mark.parametrize("name", ["faq-alike.csv", "faq-one-answer.tsv"])
def test_shared_faqs_come_out_whole(clean, shared, name):
    assert clean(shared / "inputs" / name).turns() == json.loads((shared / "inputs/expected.json").read_text())[name]


def key(text):
    return Batch([Document(text)]).dedup_keys()


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("不，要退货", "不要退货"),
        ("输入“，”", "输入“。”"),
        ("5'", '5"'),
        ("cd ..", "cd ."),
        ("删除.env", "删除env"),
        ("1,2", "12"),
        ("1 2", "12"),
        ("5!", "5"),
        ("是.5", "是5"),
        ("a!=b", "a=b"),
        ("？", "！"),
        ("👍", "👎"),
    ],
)
def test_punctuation_that_is_part_of_a_formula_counts(one, other):
    assert key(one) != key(other)


@settings(max_examples=200)
@given(st.lists(st.text("你好1a+，. \n\t！", max_size=6), min_size=1, max_size=5))
def test_key_depends_on_its_own_text_alone_and_keeps_all_but_punctuation(texts):
    assert Batch(list(map(Document, texts))).dedup_keys() == "".join(map(key, texts))
    for text in texts:
        assert [char for char in key(text) if char in "你好1a+"] == [char for char in text if char in "你好1a+"]


def test_question_marks_and_empty_turns_cost_no_answer(cli, clean):
    dialogues = [
        said("u？？？", "a您好，请问有什么可以帮您", "u你们这什么破服务", "a非常抱歉"),
        said("u我要退货", "a请发一下照片", "u ", "a收到，已为您退款", "u好的", "a"),
        said("u有人吗", "u在不在", "a"),
    ]
    cleaned = clean(dialogues)
    assert exported(cli, cleaned) == [
        ["u？？？", "a您好，请问有什么可以帮您", "u你们这什么破服务", "a非常抱歉"],
        ["u我要退货", "a请发一下照片", "a收到，已为您退款", "u好的"],
    ]
    assert cleaned.report["dropped"] == {"empty": 1}


@pytest.mark.parametrize(
    ("turns", "rules", "expected"),
    [
        (["？？？", "您好", "我要投诉", "非常抱歉"], "social", ["a您好", "u我要投诉", "a非常抱歉"]),
        (["", "您好", "我要投诉", "非常抱歉"], "default", ["a您好", "u我要投诉", "a非常抱歉"]),
        (["我要退货", "请发照片", "", "收到", "多久到账"], "default", ["u我要退货", "a请发照片", "a收到", "u多久到账"]),
        (["上一句", "这句在测试集里", "接着这句也在测试集", "您好", "我要投诉"], "default", ["a您好", "u我要投诉"]),
    ],
)
def test_speakers_without_labels_do_not_swap_where_a_turn_goes(cli, clean, write, turns, rules, expected):
    excluded = write("benchmark.jsonl", [["这句在测试集里", "接着这句也在测试集"]])
    assert exported(cli, clean([turns], "--rules", rules, "--exclude", excluded))[-1] == expected


def test_piece_without_a_reply_is_not_kept(clean):
    cleaned = clean(
        [said("a您好", "u我要投诉", "a转发微博", "u在吗", "u人呢"), said("u在吗", "a在的")], "--rules", "social"
    )
    assert cleaned.turns() == [["在吗", "在的"]]


def weibo(count):
    return [[f"第{at}条微博", f"{'回复@小鹿:' if at % 4 == 0 else ''}说得对[泪]"] for at in range(count)]


def test_each_file_gets_its_own_set(clean, write, tmp_path):
    faq = [[question, f"点击[设置]，{REFUND}"] for question in ("怎么退货", "不想要了", "买错了", "回复@客服:如何退款")]
    write("in/faq.jsonl", faq)
    write("in/weibo.jsonl", weibo(20))
    cleaned = clean(tmp_path / "in")
    assert cleaned.turns() == [*faq, *([post, "说得对"] for post, _ in weibo(20))]
    assert [file["rule_set"] for file in cleaned.report["files"]] == ["default", "social"]
    assert "default for faq.jsonl; social for weibo.jsonl" in cleaned.messages
    assert clean(cleaned.folder, out="again").turns() == cleaned.turns()


def test_named_set_is_obeyed_and_a_rules_file_without_a_base_changes_the_chosen_one(clean):
    kept = clean(weibo(20), "--rules", "default", out="kept")
    assert kept.turns() == clean(kept.folder, out="again").turns() == weibo(20)
    assert clean(weibo(20), rules={"base": "default"}).turns() == weibo(20)
    assert clean(weibo(20), rules={"emoticon": False}).turns()[0] == ["第0条微博", "说得对[泪]"]


@pytest.mark.parametrize(
    ("corpus", "name"), [("lccc", "social"), ("douban", "social"), ("estc", "social"), ("duconv", "default")]
)
def test_published_corpus_gets_its_set(clean, shared, corpus, name):
    assert list(clean(shared / "corpora" / corpus).report["rule_sets"]) == [name]


def log(count):
    return [said(f"u我的第{at}个问题是什么", f"a这是只说过一次的第{at}个回答") for at in range(count)]


def replies(cleaned, split):
    return Counter(turn for turns in cleaned.turns(split) for turn in turns[1:])


def test_recurring_answer_stays_in_training_whole(clean):
    refunds = [said(f"u我是第{at}位顾客", f"a第{at}位顾客您好", "u请问怎么申请退货", f"a{REFUND}") for at in range(67)]
    copies = [said(f"u第{at}家店几点开门", f"a{at}点") for at in range(30)] * 2
    cleaned = clean([*log(200), *refunds, *copies], "--holdout", 0.1)
    assert replies(cleaned, "train")[REFUND] == 67
    assert all(replies(cleaned, "train")[f"{at}点"] == 1 for at in range(30))
    assert cleaned.report["dropped"] == {"duplicate": 30} and not cleaned.removed("cut.jsonl")
    assert all(10 <= len(cleaned.turns(split)) <= 30 for split in ("valid", "test"))


def test_log_full_of_templates_is_held_out_without_them(clean):
    greeting = ["u你好，在吗", "a您好，请问有什么可以帮您"]
    dialogues = [said(*greeting, f"u第{at}个问题是什么", f"a第{at // 2}个回答") for at in range(200)]
    once = clean(dialogues, "--holdout", 0.2, out="once")
    assert all(len(turns) == 4 for turns in once.turns())
    assert all(replies(once, "train")[f"第{at}个回答"] for at in range(100))
    for split in ("valid", "test"):
        assert len(once.turns(split)) >= 20 and all(len(turns) == 2 for turns in once.turns(split))
    assert {entry["rule"] for entry in once.removed("cut.jsonl")} == {"in_train"}
    twice = clean(once.folder, out="twice")
    assert all(twice.records(split) == once.records(split) for split in ("train", "valid", "test"))


@pytest.mark.parametrize("seed", range(8))
def test_holdout_keeps_recurring_answers_and_shares_no_exchange(clean, seed):
    rng = random.Random(seed)
    variety = rng.choice([6, 30, 300])

    def dialogue():
        roles = rng.choice(["ua", "uaua", "auaua", "uuaau", "uauaua"])
        turns = [f"{role}{role}{rng.randrange(variety)}{rng.choice(['', '这句话写得比较长一些'])}" for role in roles]
        return said(*turns) if seed % 2 else {"turns": [turn[1:] for turn in turns]}

    def exchanges(records):
        for (dialogue,) in map(parse_turns, records):
            turns = dialogue.turns
            yield {(turns[at - 1], turns[at]) for at, is_reply in enumerate(speakers_of(dialogue).is_reply) if is_reply}

    records = [dialogue() for _ in range(rng.choice([4, 20, 120]))]
    given = exchanges(clean(records, "--rules", "none", out="all").records())
    answers = Counter(answer for pairs in given for answer in {answer for _, answer in pairs})
    once = clean(records, "--holdout", rng.choice([0.1, 0.4]), out="once")
    train, valid, test = (set().union(*exchanges(once.records(split))) for split in ("train", "valid", "test"))
    assert {answer for answer, times in answers.items() if times > 1} <= {answer for _, answer in train}
    assert all(len("".join(shared)) < 10 for shared in train & valid | train & test | valid & test)
    twice = clean(once.folder, out="twice")
    assert all(twice.records(split) == once.records(split) for split in ("train", "valid", "test"))


def test_train_only_rows_are_never_held_out_now_or_later(cli, clean, write, tmp_path):
    rows = [[f"常见问题第{at}条", f"标准回答第{at}条"] for at in range(28)]
    faq = write("in/faq.jsonl", rows)
    write("in/log.jsonl", [*log(50), said(f"u{rows[0][0]}", f"a{rows[0][1]}")])
    at_once = clean(tmp_path / "in", "--train-only", faq, "--holdout", 0.3, out="at-once")
    later = clean(clean(tmp_path / "in", "--train-only", faq).folder, "--holdout", 0.3, out="later")
    for cleaned in (at_once, later):
        assert [record["turns"] for record in cleaned.records() if record.get("train_only")] == rows
        assert cleaned.turns("test")
    assert at_once.report["dropped"] == {"duplicate": 1}
    cli("data", "clean", tmp_path / "in", "--out", at_once.folder).fails_with("other inputs")
    cli("data", "clean", faq, "--train-only", write("test.jsonl", rows), "--out", tmp_path / "x").fails_with(
        "test split"
    )


@pytest.mark.parametrize("rules", [{}, {"base": "none", "duplicate": True, "too_few_turns": True}])
def test_every_drop_can_be_reviewed_without_personal_data(clean, write, rules):
    first = said("u我的手机是13800138000", "a已登记11010519491231002X", id="c1")
    tool = {"id": "c4", "messages": [{"role": "user", "content": "查天气"}, {"role": "tool", "content": "晴"}]}
    path = write(
        "log.jsonl",
        [first, first | {"id": "202401011200345"}, said("u只有13800138000", id="c3"), tool, {"messages": 5}],
    )
    cleaned = clean(path, rules=rules)
    assert [record["id"] for record in cleaned.records()] == ["c1"]
    assert [(entry["file"], entry["line"], entry["id"], entry["rule"]) for entry in cleaned.removed()] == [
        (str(path), 2, "202401011200345", "duplicate"),
        (str(path), 3, "c3", "too_few_turns"),
        (str(path), 4, "c4", "tool_use"),
        (str(path), 5, None, "bad_record"),
    ]
    turns = ["我的手机是<电话>", "已登记<证件号>"]
    assert cleaned.removed()[0]["matched"] == {"file": str(path), "line": 1, "id": "c1", "turns": turns}
    beside = "".join(path.read_text() for path in cleaned.folder.glob("*.*"))
    assert "00138000" not in beside and "19491231" not in beside
    assert f"{path}: duplicate dropped 1 of its 5 records (20%)" in cleaned.messages


def test_turn_cut_from_a_kept_record_can_be_reviewed(clean, write):
    excluded = write("benchmark.jsonl", [["别的", "话"], ["请问怎么申请退货", REFUND]])
    cleaned = clean([*log(9), said("u在吗", "a在的", "u请问怎么申请退货", f"a{REFUND}", id=7)], "--exclude", excluded)
    (entry,) = cleaned.removed("cut.jsonl")
    assert (entry["rule"], entry["line"], entry["id"], entry["cut"]) == ("in_test", 10, "7", [3])
    assert (entry["matched"]["file"], entry["matched"]["line"]) == (str(excluded), 2)
    assert cleaned.records()[-1]["id"] == "7" and "Warning" not in cleaned.messages
    cleaned = clean([said("u在吗", "a在的", "u请问怎么申请退货", f"a{REFUND}")], "--exclude", excluded)
    assert "in_test cut turns from 1 of its 1 records" in cleaned.messages
