"""The `social` rules that need only one record: what they must change, and what they must leave."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Batch
from pangu_dialogue.data_pipeline.cleaning.counts import RuleCounts
from pangu_dialogue.data_pipeline.cleaning.filters.corpus import CORPUS_FILTERS
from pangu_dialogue.data_pipeline.cleaning.filters.record import FILTERS, Filter
from pangu_dialogue.data_pipeline.cleaning.normalizers.registry import enabled_normalizers
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import RecordCleaner
from pangu_dialogue.data_pipeline.cleaning.rule_sets import load_rules
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.conversation import Conversation, Fact
from pangu_dialogue.data_pipeline.records import Document
from pangu_dialogue.data_pipeline.similarity import match_key

SOCIAL = load_rules("social")
CLEANER = RecordCleaner(SOCIAL)
DEFAULT = RecordCleaner(Rules())
CHANGES = [
    ("markup", "第一行<br/>第二行", "第一行\n第二行"),
    ("markup", '看<a href="x?a=1">这里</a>&amp;那里&#x4E2D;', "看这里&那里中"),
    ("markup", "真的&lt;b&gt;很好&lt;/b&gt;", "真的很好"),
    ("markup", "好<script>alert(1)</script>的", "好的"),
    ("control_character", "今\u200b天\x07好\u202e冷\u200d", "今天好冷"),
    ("traditional", "我們後天去臺灣", "我们后天去台湾"),
    ("repost_chain", "我也去 // @小明:带上我//@a_b:还有我", "我也去"),
    ("reply_prefix", "回复 @小鹿_07 ：几点集合", "几点集合"),
    ("link", "看这个https://example.com/a?b=1&c=2，很好", "看这个，很好"),
    ("link", "去www.example.com看看", "去看看"),
    ("link", "地址是t.cn/Ab3x和_url_", "地址是和"),
    ("email", "发到a.b+c@mail.example.com就行", "发到<邮箱>就行"),
    ("email", "我的是123456789@qq.com。", "我的是<邮箱>。"),
    ("identity_number", "号码11010519491231002X，收好", "号码<证件号>，收好"),
    ("identity_number", "旧证是110105491231002", "旧证是<证件号>"),
    ("phone", "打13800138000找我", "打<电话>找我"),
    ("phone", "打+86 138-0013-8000或１３８００１３８０００", "打<电话>或<电话>"),
    ("phone", "电话010-12345678,0755-87654321。", "电话<电话>,<电话>。"),
    ("phone", "找13800138000万先生、138.0013.8000或4008123123", "找<电话>万先生、<电话>或<电话>"),
    ("link", "做法见[这一页](https://a.com/b)", "做法见这一页"),
    ("markup", '<section><video src="a" controls></video>好<o:p></o:p></section>', "好"),
    ("reply_prefix", "回复@小明 好的我去", "好的我去"),
    ("mention", "谢谢@小明，明天见 @爱吃火锅的小猫咪", "谢谢，明天见"),
    ("mention", "@小明 快来看", "快来看"),
    ("mention", "快来看@小明@Tom_99", "快来看"),
    ("mention", "问问@tom_99他去不去", "问问他去不去"),
    ("topic_tag", "#周末去哪儿#想去爬山", "想去爬山"),
    ("topic_tag", "想去爬山#2024新年##NBA#", "想去爬山"),
    ("topic_tag", "我觉得#流浪地球#很好看", "我觉得流浪地球很好看"),
    ("emoticon", "好的[笑cry][二哈][Doge][xkl转圈]", "好的"),
    ("repeat", "哈" * 7, "哈哈哈"),
    ("repeat", "我" + "太好了！" * 9, "我太好了！太好了！太好了！"),
    ("whitespace", " 好的\u3000\u3000再见 \r\n\n\n\n  - 缩进\t", "好的 再见\n\n  - 缩进"),
]
GOOD_TEXT = [
    "哈哈哈哈哈哈",
    "一共100000000元，或者1,000,000,000,000,000,000,000,000",
    "圆周率是3.14159265358979",
    "订单号202401011380013800012到了吗",
    "公司赚了13800000000元",
    "会议是2024-05-01的9:30，在3#楼和5#楼之间",
    "用C#还是F#，C++也行，3*4=12",
    "排名#1和#2，颜色是#ff0000和#00ff00",
    "如果a<b>c，而且3<5，7>2",
    "R&D和AT&T;还有Q&A",
    "数组a[i]和文献[1]，见[附录第三部分]",
    "有事记得@我一下，或者@他",
    "苹果3斤@5元",
    "《乾隆传》里的於先生",
    "𠮷和𩸽怎么念😀👨‍👩‍👧",
    "The Lion King 很好看，用 Node.js 写的",
    "回复你晚了：抱歉",
    "一半//另一半，时速60km/h",
    "我们在操场上做操，别让妈妈的心太累",
    "加我微信abc12345，晚上一起吃饭",
    "这个包邮吗，是正品吗，有优惠券吗",
    "我的爱豆出新歌了",
    "林暐哲和奕訢",
    "有事请@管理员处理",
    "@小明今天来吗",
    "用@Override注解就行，牛奶@咖啡演唱的，",
    "学VB.net/Java哪个好",
    "填0xFFFFFFFF或者[0, 0, 0, 0, 0, 0, 0, 0, 0]",
    "书号是ISBN 0786904070",
    '换行用`<br>`：\n```\n@app.route("/") # 首页#\n========\n```',
    "这个是正品吗，有优惠券吗，包邮吗，能代购吗",
    "OK",
    "666",
    "👍",
]
OPENER = "你在做什么呢"


def cleaned(record, cleaner=CLEANER):
    counts = RuleCounts()
    (normalized,) = cleaner.normalize([record], lambda _: ("here", counts)).records
    pieces, rejections, _ = cleaner.filter(normalized, cleaner.filters, "here", counts)
    counts.dropped.update(rejection.rule for rejection in rejections[:1] if not pieces)
    return pieces, counts


def with_rules(**values):
    return RecordCleaner(Rules.parse(dict(SOCIAL) | values, "test"))


@pytest.mark.parametrize(("rule", "before", "after"), CHANGES)
def test_rule_changes_its_kind_of_noise_and_can_be_switched_off(rule, before, after):
    (dialogue,), counts = cleaned(Conversation.from_turns([OPENER, before]))
    assert dialogue.turns[1] == after and counts.changed_turns[rule] == 1
    records, counts = cleaned(Conversation.from_turns([OPENER, before]), with_rules(**{rule: False}))
    assert rule not in counts.changed_turns and records != [dialogue]


@pytest.mark.parametrize("text", GOOD_TEXT)
def test_good_text_is_left_as_it_is(text):
    assert cleaned(Conversation.from_turns([OPENER, text]))[0] == [Conversation.from_turns([OPENER, text])]


@pytest.mark.parametrize(
    ("rule", "turns"),
    [
        ("too_short", [OPENER, "[心] http://t.cn/x 。。。"]),
        ("too_long", [OPENER, "".join(map(chr, range(0x4E00, 0x4E00 + 2001)))]),
        ("no_chinese", ["how are you", "fine"]),
        ("stock_reply", [OPENER, "转发微博。"]),
        ("blocklist", [OPENER, "你就是个傻逼啊"]),
        ("blocklist", [OPENER, "NMSL吧"]),
        ("sales_pitch", [OPENER, "兼职日结，加V：abc12345"]),
        ("sales_pitch", [OPENER, "厂家直销，特价清仓，全场包邮"]),
        ("sales_pitch", [OPENER, "本店新款女装五折特卖，详情加V：abc123"]),
        ("fan_chatter", [OPENER, "快去超话给爱豆打榜"]),
        ("echo", ["今天好冷啊", "今天好冷啊！"]),
        ("echo", ["你好", "你好"]),
        ("too_few_turns", [OPENER]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rule_drops_its_kind_and_can_be_switched_off(rule, turns):
    records, counts = cleaned(Conversation.from_turns(turns))
    assert (records, counts.dropped) == ([], {rule: 1})
    assert cleaned(Conversation.from_turns(turns), with_rules(**{rule: False}))[0]


def test_greetings_and_confirmations_may_repeat_within_a_conversation():
    dialogue = Conversation.from_turns(["你好", "你好", "明天早上去？", "明天早上去。"])
    assert cleaned(dialogue)[0] == [dialogue]


def test_dialogue_is_split_at_a_bad_turn_and_keeps_its_roles_and_facts():
    facts = [Fact("总的"), Fact("前", turn=1), Fact("没了", turn=2), Fact("电话13800138000", "a@b.com", turn=4)]
    turns, roles = ["一问", "一答", "转发微博", "二问", "二答", "", "落单"], list("abababa")
    first, second = cleaned(Conversation.from_turns(turns, roles, system="人设", domain="d", knowledge=facts))[0]
    assert (first.turns, first.labels, first.knowledge) == (
        ["一问", "一答"],
        ["a", "b"],
        [Fact("总的"), Fact("前", turn=1)],
    )
    assert second.messages == [("assistant", "二问", "b"), ("user", "二答", "a")]
    assert second.knowledge == [Fact("总的"), Fact("电话<电话>", "<邮箱>", turn=1)]
    assert (second.system, second.domain) == ("人设", "d")


@given(count=st.integers(2, 100), limit=st.integers(4, 30))
@settings(max_examples=30)
def test_long_dialogue_is_split_without_losing_a_turn(count, limit):
    turns = [f"第{index}句" for index in range(count)]
    pieces, _ = cleaned(Conversation.from_turns(turns), with_rules(too_many_turns={"max_turns": limit}))
    assert [turn for piece in pieces for turn in piece.turns] == turns
    assert all(2 <= len(piece.turns) <= limit for piece in pieces)
    assert all(len(piece.turns) % 2 == 0 for piece in pieces[:-1])


def test_prose_keeps_its_markdown_but_not_its_personal_data():
    text = "# 标题 #\n\n## 做法\n\n[提示] 问 @作者 或 a@example.com\n"
    assert cleaned(Document(text))[0] == [Document(text.strip().replace("a@example.com", "<邮箱>"))]


def test_rules_file_tunes_rules_and_finds_word_lists_beside_itself(clean, write):
    write("mine.txt", "# 注释\r\n操\r\n香菜\r\nass\r\n".encode("gb18030"))
    rules = {"blocklist": {"files": "mine.txt", "builtin": False}, "phone": {"mask": "\\1"}, "repeat": {"keep": 1}}
    replies = ["我不吃香菜", "操！", "去操场上 class", "傻逼", "打13800138000", "哈" * 9]
    assert [turns[1] for turns in clean([[OPENER, reply] for reply in replies], rules=rules).turns()] == [
        *("去操场上 class", "傻逼", "打\\1", "哈")
    ]
    assert clean([["[泪]", "打13800138000"]], rules={"base": "none", "phone": True}).turns() == [["[泪]", "打<电话>"]]


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("phones: false", "Did you mean phone?"),
        ("too_long: {max_char: 5}", "Did you mean too_long.max_chars?"),
        ("repeat: {keep: 9}", "more than max_times"),
        ("blocklist: {files: [gone.txt]}", "gone.txt: no such word list"),
        ("base: all", "default, social or none"),
        ("phone: {allow: [01012345670]}", "in quotes"),
        ("phone: {allow: [13800138000，13900139000]}", "as a list"),
        ("patterns: {masks: ['VIP']}", "each pattern with its mask"),
        ("patterns: {masks: {'(': x}}", "not a regular expression"),
        ("patterns: {masks: {'会员号': <会员号>}}", "mask again"),
    ],
)
def test_mistake_in_a_rules_file_is_explained(cli, write, tmp_path, rules, cause):
    corpus, rules = write("a.jsonl", [[OPENER, "好"]]), write("rules.yaml", rules)
    cli("data", "clean", corpus, "--out", tmp_path / "out", "--rules", rules).fails_with(cause)


def test_reference_cases(shared):
    for case in map(json.loads, (shared / "reference/cleaning-cases.jsonl").read_text().splitlines()):
        records, _ = cleaned(Conversation.from_turns(case["turns"]))
        assert len(records) == (0 if case.get("dropped") else 1), case["name"]
        text = "\n".join(turn for record in records for turn in record.turns)
        assert all(kept in text for kept in case.get("keeps", ())), case["name"]
        assert not any(removed in text for removed in case.get("removes", ())), case["name"]


FRAGMENTS = [
    *"`()[]#@<>&;/: \n\u200b哈這1,",
    "br",
    "lt",
    "泪",
    "回复",
    "http://",
    "a.cn",
    "3800138000",
    "哈哈哈",
    "转发微博",
    "你好",
]
noisy_turns = st.lists(st.sampled_from(FRAGMENTS + [before for _, before, _ in CHANGES]), max_size=10).map("".join)


@settings(max_examples=500)
@given(turns=st.lists(noisy_turns, min_size=2, max_size=5))
def test_cleaning_a_record_twice_equals_cleaning_it_once(turns):
    for cleaner in (CLEANER, DEFAULT):
        for once in [*cleaned(Conversation.from_turns(turns), cleaner)[0], *cleaned(Document(turns[0]), cleaner)[0]]:
            assert cleaned(once, cleaner)[0] == [once]


TUNED = with_rules(
    repeat={"max_times": 2, "keep": 1}, too_short={"min_chars": 2}, too_long={"max_chars": 12}, whitespace=False
)
EVERY_TURN = with_rules(no_chinese={"every_turn": True}, too_many_turns={"max_turns": 4})
quiet_turns = st.lists(
    st.sampled_from([*"你好哈。，AΣİ😀\t\n", "哈哈哈", "真的", "傻逼", "转发微博", "真的" * 4]), max_size=5
)


@st.composite
def quiet_dialogues(draw):
    turns = draw(st.lists(quiet_turns.map("".join), min_size=1, max_size=5))
    labels = st.lists(st.sampled_from(["user", "assistant", "小王"]), min_size=len(turns), max_size=len(turns))
    return Conversation.from_turns(turns, draw(st.none() | labels))


@settings(max_examples=150)
@given(dialogues=st.lists(quiet_dialogues(), min_size=1, max_size=8))
def test_prefilters_pass_only_what_the_rules_would_leave(dialogues):
    batch = Batch([*dialogues, Conversation.from_turns([OPENER, "在看书，你呢？"])])
    assert batch.match_keys == [match_key(turn) for dialogue in batch.records for turn in dialogue.turns]
    for cleaner in (CLEANER, DEFAULT, TUNED, EVERY_TURN):
        candidates, to_normalize = cleaner.prefilter(batch), cleaner._turns_to_normalize(batch)
        assert len(dialogues) not in candidates and len(dialogues) not in to_normalize
        for index, dialogue in enumerate(dialogues):
            for number, turn in enumerate(dialogue.turns):
                assert number in to_normalize.get(index, ()) or cleaner._chains.turn(turn, "here", RuleCounts()) == turn
            result = cleaner.filter(dialogue, cleaner.filters, "here", RuleCounts())
            if index in candidates:
                assert cleaner.filter(dialogue, candidates[index], "here", RuleCounts()) == result
            else:
                assert result == ([dialogue], [], [])


def test_every_rule_is_implemented_exactly_once():
    rules = Rules.parse(dict(SOCIAL) | {"patterns": {"masks": {"VIP": "<会员>"}}}, "test")
    listed = [rule.name for rule in (*enabled_normalizers(rules), *FILTERS, *CORPUS_FILTERS)]
    built_in = ["too_many_turns", "in_test", "duplicate", "near_duplicate", "replies_per_context"]
    assert sorted([*listed, *built_in]) == sorted(Rules.model_fields)


def test_filter_without_a_prefilter_is_asked_about_every_dialogue(clean, monkeypatch):
    class NoCoriander(Filter):
        name = "blocklist"

        def rejects_turn(self, text):
            return "香菜" in text

    monkeypatch.setattr("pangu_dialogue.data_pipeline.cleaning.record_cleaner.FILTERS", [*FILTERS, NoCoriander])
    cleaned = clean([[OPENER, "在切香菜"], [OPENER, "在切葱"]], rules={"blocklist": True})
    assert cleaned.turns() == [[OPENER, "在切葱"]]


@pytest.mark.parametrize(
    ("roles", "expected"),
    [("uuauuauua", ["uua", "uua", "uua"]), ("auauaaua", ["aua", "uaa", "ua"]), ("uuuuuua", ["uuuuuua"])],
)
def test_long_dialogue_is_split_before_a_question(roles, expected):
    labels = [{"u": "user", "a": "assistant"}[role] for role in roles]
    dialogue = Conversation.from_turns([f"第{index}句" for index in range(len(roles))], labels)
    pieces, _ = cleaned(dialogue, with_rules(too_many_turns={"max_turns": 4}))
    assert ["".join(label[0] for label in piece.labels) for piece in pieces] == expected


def test_speaker_who_repeats_their_own_words_is_no_echo():
    dialogue = Conversation.from_turns(
        ["我的快递到哪了", "我的快递到哪了", "已经到站了"], ["user", "user", "assistant"]
    )
    assert cleaned(dialogue)[0] == [dialogue]
