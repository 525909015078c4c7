"""Users' own layouts, saved as people really save them."""

import csv
import gzip
import io
import json
import zipfile

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from pyarrow import parquet

from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import Document
from pangu_dialogue.errors import CorpusError

PAIRS = [["你们几点开门？", "早上九点，周末也开。"], ["可以退货吗", "七天内可以;请留好小票"], ["多少钱", "一共是35元"]]
TABLE = [["question", "answer"], *PAIRS]
PROSE = (
    "春天来了，山上的花都开了，孩子们在田野里放风筝，大人们忙着播种，村子里到处都是笑声，一直热闹到太阳落山才安静下来。"
)


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def delimited(rows, delimiter=","):
    return "".join(delimiter.join(f'"{cell}"' if delimiter in cell else cell for cell in row) + "\n" for row in rows)


def xlsx(**sheets):
    workbook = Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def as_parquet(records):
    parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


MESSAGES = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in PAIRS]
TEXT_LAYOUTS = {
    "messages": jsonl(MESSAGES),
    "messages_array": json.dumps(MESSAGES, ensure_ascii=False, indent=2),
    "messages_bare": jsonl(record["messages"] for record in MESSAGES),
    "pretty_records": "".join(json.dumps(record, ensure_ascii=False, indent=2) + "\n" for record in MESSAGES),
    "wrapped": json.dumps({"version": 1, "data": MESSAGES}),
    "sharegpt": jsonl(
        {"conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]} for q, a in PAIRS
    ),
    "alpaca": jsonl({"instruction": q, "input": "", "output": a} for q, a in PAIRS),
    "qa": jsonl({"id": 1, "Query": q, "Response": a} for q, a in PAIRS),
    "tabs": delimited(PAIRS, "\t"),
    "quoted_tabs": "".join(f'"{q}"\t"{a}"\n' for q, a in PAIRS),
    "padded_tabs": delimited([[*pair, "", ""] for pair in PAIRS], "\t"),
    "blocks": "\n".join(f"{q}\n{a}\n" for q, a in PAIRS),
    "labelled_blocks": "\n \n".join(f"问：{q}\n答: {a}\n" for q, a in PAIRS),
    "named_blocks": "\n".join(f"小明：{q}\n小红：{a}\n" for q, a in PAIRS),
    "numbered_blocks": "\n".join(f"Q{n}:\t{q}\nA{n}:\t{a}\n" for n, (q, a) in enumerate(PAIRS)),
    "csv": delimited(TABLE),
    "semicolons": "sep=;\n" + delimited(TABLE, ";"),
    "tsv_with_header": delimited(TABLE, "\t"),
    "chinese_header": delimited([["序号", "答案（必填）", " 问题 "], *(["1", a, q] for q, a in PAIRS)]),
    "titled": "客服问答汇总,\n导出时间,2024年\n,\n" + delimited([["QUESTION", "Answer"], *PAIRS]) + ",\n",
    "alpaca_csv": delimited([["Instruction", "Input", "Output"], *([q, "", a] for q, a in PAIRS)]),
}
WAYS_TO_SAVE = {
    "utf8": str.encode,
    "bom_crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gb18030": lambda text: text.encode("gb18030"),
    "utf16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf16_le_bare": lambda text: text.encode("utf-16-le"),
    "utf16_be_bare": lambda text: text.encode("utf-16-be"),
    "blank_lines": lambda text: f"\n\n{text}\n\n".encode(),
    "no_last_newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zip": lambda text: zipped(**{"a/data.txt": text, "__MACOSX/a/._data.txt": b"\0\5", "README.md": "说明"}),
}


@pytest.mark.parametrize("layout", TEXT_LAYOUTS)
def test_every_layout_reads_the_same_however_it_is_saved(turns, write, layout):
    for way, save in WAYS_TO_SAVE.items():
        assert turns(write("data", save(TEXT_LAYOUTS[layout]))) == PAIRS, way


def test_big5_is_told_from_gb18030(turns, write):
    assert turns(write("a.txt", "你們幾點開門？\t我們九點就開了。\n".encode("big5"))) == [
        ["你們幾點開門？", "我們九點就開了。"]
    ]


@pytest.mark.parametrize(
    "content",
    [
        xlsx(Sheet=[["问答汇总"], [], ["问题", None, "回答"], *([q, None, a] for q, a in PAIRS)], 说明=[["请勿改动"]]),
        zipped(**{"inner.xlsx": xlsx(Sheet=TABLE)}),
        as_parquet(MESSAGES),
        as_parquet([{"question": q, "answer": a} for q, a in PAIRS]),
        gzip.compress(as_parquet([{"dialog": pair} for pair in PAIRS])),
    ],
    ids=["xlsx", "zipped_xlsx", "parquet_messages", "parquet_qa", "gzipped_parquet"],
)
def test_binary_tables(turns, write, content):
    assert turns(write("data", content)) == PAIRS


def test_sheets_name_splits_and_numbers_read_as_typed(turns, write):
    book = write("qa.xlsx", xlsx(train=TABLE, test=[["问", "答"], ["三加四是几", 7.0]]))
    assert (turns(book, "train"), turns(book, "test")) == (PAIRS, [["三加四是几", "7"]])


def test_csv_cells_keep_their_quotes_and_line_breaks(turns, write):
    table = '问题,答案\r\n"他说""好""","第一行\r\n第二行"\r\n"红楼梦"好看吗,好看\r\n'
    assert turns(write("a.csv", table)) == [['他说"好"', "第一行\n第二行"], ['"红楼梦"好看吗', "好看"]]


def test_quotes_between_tabs_go_only_if_a_spreadsheet_put_them_there(turns, write):
    assert turns(write("a.txt", '他说了什么\t"他说""好""\n就走了"\n再见\t再会\n')) == [
        ["他说了什么", '他说"好"\n就走了'],
        ["再见", "再会"],
    ]
    own = [['"红楼梦"好看吗', "好看"], ["他说了什么", '"不行"'], ['"半个引号', "嗯"]]
    assert turns(write("a.txt", "".join("\t".join(pair) + "\n" for pair in own))) == own


def test_roles_system_prompts_and_history_are_kept(clean):
    parts = [{"type": "text", "text": "在的"}]
    said = [("system", "你是客服"), ("user", "在吗"), ("user", "有人吗"), ("assistant", parts)]
    tool = [{"role": "user", "content": "查天气"}, {"role": "assistant", "content": None, "tool_calls": [{}]}]
    cleaned = clean([{"messages": [{"role": role, "content": text} for role, text in said]}, {"messages": tool}])
    assert cleaned.records() == [
        {
            "turns": ["在吗", "有人吗", "在的"],
            "source": "corpus",
            "roles": ["user", "user", "assistant"],
            "system": "你是客服",
        }
    ]
    assert cleaned.report["dropped"] == {"tool_use": 1}
    alpaca = {"instruction": "翻译", "input": "猫", "output": "cat", "history": [["你好", "你好呀"]]}
    assert clean([alpaca]).turns() == [["你好", "你好呀", "翻译\n猫", "cat"]]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "总结", "context": "长文", "response": "短文"}, ["总结\n长文", "短文"]),
        ({"instruction": "总结", "context": "", "response": "短文"}, ["总结", "短文"]),
        ({"prompt": "翻译", "input": "你好", "output": "hello"}, ["翻译\n你好", "hello"]),
        ({"prompt": "然后呢", "response": "没了", "history": ["你好", "嗨"]}, ["你好", "嗨", "然后呢", "没了"]),
    ],
)
def test_no_part_of_a_question_is_lost(turns, write, record, expected):
    assert turns(write("a.jsonl", [record])) == [expected]


def test_wrong_replies_stay_out_under_a_header_too(turns, write):
    assert turns(write("a.csv", "label,context,response\n1,你好吗,我很好\n0,你好吗,买苹果\n")) == [["你好吗", "我很好"]]


def test_line_without_a_label_continues_the_turn(read, write):
    (dialogue,) = read(write("a.txt", "顾客：怎么退货\n客服：分两步\n注意：先拍照\n"))
    assert (dialogue.turns, dialogue.labels) == (["怎么退货", "分两步\n注意：先拍照"], ["user", "assistant"])


@pytest.mark.parametrize(
    "lines",
    [
        ["用户：开不了机\n型号：X1\n系统：Win10", "客服：长按电源键"],
        ["用户：什么配置", "客服：如下：\n系统：安卓14\nmodel: X1"],
        ["客户：查订单", "客服：如下：\n买家：张三\n商家：某店"],
        ["问：选哪个？\nA：苹果\nB：香蕉", "答：选A"],
        ["用户：电话多少", "客服：请记一下\n客服电话：400-820-8820"],
        ["访客8812：怎么退款", "客服小王：分两步\n先打开订单"],
        ["访客：转人工", "机器人：正在转接", "访客：人呢", "人工客服：我在"],
        ["客户：在吗", "小王：在的\n注意：先拍照"],
        ["用户：订一张票", "系统：去哪里？", "用户：北京", "系统：好的"],
    ],
)
def test_only_a_speakers_label_starts_a_turn(read, write, lines):
    (dialogue,) = read(write("a.txt", "\n".join(lines)))
    assert dialogue.turns == [line.partition("：")[2] for line in lines]
    assert [message.role for message in dialogue.messages] == ["user", "assistant"] * (len(lines) // 2)
    assert not dialogue.equal_speakers and dialogue.system is None


def test_system_is_the_assistant_where_it_answers_and_not_where_it_gives_notice(read, write):
    answered, left = (
        {"messages": [{"role": "用户", "content": "订票"}, {"role": "系统", "content": text}]}
        for text in ("去哪里？", "会话已结束")
    )
    assert [dialogue.labels for dialogue in read(write("a.jsonl", [answered, left]))] == [
        ["user", "assistant"],
        ["user"],
    ]
    (dialogue,) = read(write("a.txt", "用户：你好\n客服：您好\n系统：会话已结束"))
    assert dialogue.turns == ["你好", "您好"]
    (dialogue,) = read(write("a.txt", "系统：欢迎\n用户：订票\n系统：去哪里？"))
    assert (dialogue.system, dialogue.labels) == ("欢迎", ["user", "assistant"])


@pytest.mark.parametrize("labels", [("用户1", "用户2"), ("agent_1", "agent_2"), ("Speaker 1", "Speaker 2")])
def test_speakers_who_differ_only_in_their_number_are_equals(read, write, labels):
    turns, roles = ["你好", "你好呀", "再见"], [*labels, labels[0]]
    text = "".join(f"{role}：{turn}\n" for role, turn in zip(roles, turns, strict=True))
    for file in (write("a.txt", text), write("a.jsonl", [{"turns": turns, "roles": roles}])):
        (dialogue,) = read(file)
        assert (dialogue.turns, dialogue.merged().replies()) == (turns, [1, 2])


def test_time_of_day_is_no_label(turns, write):
    assert turns(write("a.txt", "上午9:00见\n下午3:00吧\n\n你好\n你好呀\n"))[0] == ["上午9:00见", "下午3:00吧"]


def test_plain_text_is_a_document_a_line(read, write):
    expected = [Document(PROSE, "book"), Document(PROSE + "完。", "book")]
    assert read(write("book.txt", f"{PROSE}\n\n{PROSE}完。\n")) == expected
    assert read(write("book.jsonl", [{"text": PROSE}, {"text": PROSE + "完。"}])) == expected


@pytest.mark.parametrize(
    ("name", "content", "flag", "option"),
    [
        ("a.txt", "你好\n你好呀\n", "--format blocks", {"format": "blocks"}),
        ("a.csv", "你好,你好呀\n", "--columns 1,2", {"columns": ("1", "2")}),
        ("a.txt", "7\t你好\t你好呀\n8\t再见\t再会\n", "--columns 2,3", {"columns": ("2", "3")}),
        ("a.txt", "你好\t你好呀\t1\n再见\t再会\t0\n", "column 3", {"columns": ("1", "2")}),
        ("a.txt", "问候\t你好\t你好呀\n" * 9, "like 问候", {"columns": ("2", "3")}),
        ("a.csv", "问题,答案,回复\n你好,嗯,你好呀\n", "答案 and 回复", {"columns": ("问题", "回复")}),
        ("a.csv", "甲方,乙方\n你好,你好呀\n", "--columns", {"columns": ("甲方", "乙方")}),
        (
            "a.json",
            '{"ask_text": "你好", "said": "你好呀"}\n',
            "keys ask_text, said",
            {"columns": ("ask_text", "said")},
        ),
    ],
)
def test_ambiguous_file_names_the_flag_that_settles_it(turns, write, name, content, flag, option):
    with pytest.raises(CorpusError, match=flag):
        turns(write(name, content))
    assert turns(write(name, content), **option)[0] == ["你好", "你好呀"]


def test_splits_come_from_names_but_not_from_where_a_file_happens_to_lie(clean, write, tmp_path):
    names = ["a/latest.jsonl", "a/devSet/x.jsonl", "a/my_test.jsonl", "a/.hidden/x.jsonl"]
    for name, pair in zip(names, [*PAIRS, ["藏起来", "读不到"]], strict=True):
        write(name, [pair])
    cleaned = clean(tmp_path / "a")
    assert [cleaned.turns(split) for split in ("train", "valid", "test")] == [[pair] for pair in PAIRS]
    assert clean(write("test/chat.jsonl", PAIRS), out="other").report["written"] == {"train": 3}


@pytest.mark.parametrize(
    "header",
    ["客户咨询\t处理意见\t处理人", "来电内容\t话术", "甲方\t乙方", "user_text\tagent_text\tstaff", "痛点\t对策"],
)
def test_tsv_with_an_unknown_header_is_refused_as_a_csv_is(turns, write, header):
    names = header.split("\t")
    pairs = [[f"{question}？", f"{answer}。"] for question, answer in PAIRS]
    table = write("a.tsv", "导出记录\n" + delimited([names, *([*pair, "王芳"][: len(names)] for pair in pairs)], "\t"))
    with pytest.raises(CorpusError, match=r"a\.tsv:2: .* looks like a header"):
        turns(table)
    assert turns(table, columns=tuple(names[:2])) == pairs


@pytest.mark.parametrize(
    "first",
    [["你好", "你好呀"], ["hi", "hello"], ["退款问题", "请联系客服"], ["营业时间", "九点到六点"], ["转人工", "稍等"]],
)
def test_short_first_dialogue_of_a_tsv_is_no_header(turns, write, first):
    assert turns(write("a.tsv", delimited([first, *PAIRS], "\t"))) == [first, *PAIRS]


@pytest.mark.parametrize(
    "header", ["客户说\t客服答\t坐席", "客户问了什么\t客服怎么答", "顾客的话\t我们的回复", "来电原因\t处理经过"]
)
def test_header_is_known_by_its_words_above_short_rows(turns, write, header):
    with pytest.raises(CorpusError, match="looks like a header"):
        turns(write("a.tsv", f"{header}\n在吗\t在的\n多久到账\t三天\n"))


@pytest.mark.parametrize("staff", [["王芳", "李明", "", "赵磊", "小陈"], ["王芳", "李明", "欧阳倩", "Amy", "赵磊"]])
def test_staff_column_may_have_gaps_and_rare_names(turns, write, staff):
    with pytest.raises(CorpusError, match="like 李明"):
        turns(write("a.tsv", "".join(f"多久到账\t三天左右\t{name}\n" for name in staff)))


def test_staff_names_are_no_third_turn_and_a_header_is_no_row(turns, write):
    rows = [[*pair, name] for pair, name in zip(PAIRS, ["王芳", "小李", "客服07"], strict=True)]
    with pytest.raises(CorpusError, match="like 小李"):
        turns(write("a.tsv", delimited(rows, "\t")))
    assert turns(write("a.csv", delimited([["客户咨询", "处理意见", "处理人"], *rows])), columns=("1", "2")) == PAIRS
    assert turns(write("a.csv", delimited([TABLE[0], ["问题", "答案"], *PAIRS]))) == PAIRS


@pytest.mark.parametrize(
    ("row", "answer"),
    [
        (r'"他说\"好\"，在C:\temp\\a"', r'他说"好"，在C:\temp\a'),
        (r'"27\""', '27"'),
        (r"27\"", '27"'),
        ('"第一行\n\\"第二行\\""', '第一行\n"第二行"'),
        (r'"C:\"', "C:\\"),
        (r'"写作\""好\"""', r"写作\"好\""),
        (r'printf("a\"b")', r'printf("a\"b")'),
    ],
)
def test_backslashes_go_only_where_they_escape_quotes(turns, write, row, answer):
    for delimiter in ",\t":
        assert turns(write("a.csv", delimited(TABLE, delimiter) + f"怎么写{delimiter}{row}\n")) == [
            *PAIRS,
            ["怎么写", answer],
        ]


def test_backslashes_in_a_tsv_without_a_header(turns, write):
    assert turns(write("a.tsv", '"怎么写"\t"他说\\"好\\""\n"再见"\t"再会"\n')) == [
        ["怎么写", '他说"好"'],
        ["再见", "再会"],
    ]


@settings(max_examples=60)
@given(st.lists(st.lists(st.text('好a",\\\n', max_size=5).map("字{}字".format), min_size=2, max_size=2), min_size=1))
def test_csv_reads_back_in_both_ways_of_quoting(turns, write, rows):
    dialects = [{}, {"quoting": csv.QUOTE_ALL}]
    if any('"字' in cell or '"a' in cell for row in rows for cell in row):
        dialects.append({"quoting": csv.QUOTE_ALL, "doublequote": False, "escapechar": "\\"})
    for dialect in dialects:
        csv.writer(file := io.StringIO(), **dialect).writerows([TABLE[0], *rows])
        assert turns(write("a.csv", file.getvalue())) == rows


def test_error_value_in_a_csv_or_a_tsv_is_no_answer(turns, write):
    rows = [*PAIRS, ["库存多少", "#N/A"]]
    assert turns(write("a.csv", delimited([TABLE[0], *rows]))) == turns(write("a.tsv", delimited(rows, "\t"))) == PAIRS


def test_parquet_text_that_is_stored_as_binary(cli, turns, write):
    def stored(encoding):
        rows = [{"question": q.encode(encoding), "answer": a.encode(encoding), "photo": b"\xff"} for q, a in PAIRS]
        return write("a.parquet", as_parquet(rows))

    assert turns(stored("utf-8")) == turns(stored("gbk"), encoding="gbk") == PAIRS
    assert turns(write("b", as_parquet([{"dialog": [turn.encode() for turn in pair]} for pair in PAIRS]))) == PAIRS
    cli("data", "stats", stored("gbk")).fails_with("a.parquet:1", "not utf-8 text", "--encoding")


def labelled_layouts(said):
    labels, texts = map(list, zip(*said, strict=True))
    return {
        "turns": [{"turns": texts, "roles": labels}],
        "messages": [{"messages": [{"role": label, "content": text} for label, text in said]}],
        "sharegpt": [{"conversations": [{"from": label, "value": text} for label, text in said]}],
        "like_kdconv": [{"messages": [{"speaker": label, "message": text} for label, text in said]}],
        "blocks": "".join(f"{label}：{text}\n" for label, text in said),
    }


@pytest.mark.parametrize(
    ("user", "assistant"),
    [
        *(("用户", "客服"), ("客户", "坐席"), ("Customer", "AGENT"), ("client", "counselor"), ("usr", "sys")),
        *(("访客88", "客服小王"), ("张先生", "人工客服"), ("买家", "阿明")),
    ],
)
def test_role_labels_mean_the_same_in_every_layout(read, write, user, assistant):
    said = [("System", "你是客服"), (assistant, "请讲"), (user, "我要投诉"), (user, "快点"), (assistant, "很抱歉")]
    for layout, content in labelled_layouts(said).items():
        (dialogue,) = read(write("a.txt", content))
        assert [message.role for message in dialogue.messages] == ["assistant", "user", "user", "assistant"], layout
        assert (dialogue.system, dialogue.equal_speakers, dialogue.turns[0]) == ("你是客服", False, "请讲"), layout


def test_sys_is_the_system_prompt_beside_another_assistant(read, write):
    (dialogue,) = read(write("a", labelled_layouts([("sys", "你是客服"), ("user", "在吗"), ("bot", "在")])["messages"]))
    assert (dialogue.system, dialogue.labels) == ("你是客服", ["user", "assistant"])


def test_system_is_the_assistant_where_nobody_else_answers(read, write):
    for content in labelled_layouts([("USER", "订个房间"), ("SYSTEM", "哪天入住")]).values():
        assert read(write("a.txt", content))[0].labels == ["user", "assistant"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ([{"id": 0, "turns": PAIRS[0]}], "0"),
        ([{"conversation_id": "c-7", **MESSAGES[0]}], "c-7"),
        ([{"index": 3, "ID": "x", "question": "在吗", "answer": "在"}], "x"),
        (json.dumps({"k1": MESSAGES[0]}, indent=2), "k1"),
        ("序号,工单号,问题,答案\n1,GD-9,在吗,在\n", "GD-9"),
        ("编号,问题,答案\n,在吗,在\n", None),
        (xlsx(Sheet=[["序号", "问题", "答案"], [12, "在吗", "在"]]), "12"),
    ],
    ids=range(7),
)
def test_record_keeps_its_own_id(read, write, content, expected):
    assert read(write("a", content))[0].id == expected


def test_reading_without_cleaning_says_once_what_it_leaves_out(write, capfd):
    tool = {"messages": [{"role": "user", "content": "查天气"}, {"role": "tool", "content": "晴"}]}
    selection = Input(write("a.jsonl", [*MESSAGES, tool, tool, {"messages": 7}])).for_training()
    assert selection.fingerprint and len(list(selection)) == len(list(selection)) == 3
    said = capfd.readouterr().err
    assert said.count("left out 2 of 6 records: tool_use 2") == said.count("skipped a record") == 1


def test_clean_corpus_is_read_without_the_files_beside_its_parts(clean, write):
    folder = clean([*PAIRS, PAIRS[0]]).folder
    packed = zipped(**{str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*.*")})
    for corpus in (Input(folder), Input(write("clean.zip", packed))):
        assert ([record.turns for record in corpus.for_training()], corpus.passed_over) == (PAIRS, [])


def test_parquet_rows_are_built_in_the_workers(clean, write):
    rows = [
        {"id": 7, "question": f"第{n}个问题".encode(), "answer": f"第{n}个回答", "pic": b"\xff"} for n in range(300)
    ]
    rows[200]["question"] = b"\xff"
    cleaned = clean(write("a.parquet", as_parquet(rows)), "--rules", "none", "--workers", 2)
    assert cleaned.turns() == [[f"第{n}个问题", f"第{n}个回答"] for n in range(300) if n != 200]
    assert [bad["line"] for bad in cleaned.report["bad_records"]] == [201]


@pytest.mark.parametrize("is_dictionary", [False, True])
@pytest.mark.parametrize(("rows", "chars", "cause"), [(2, 1_000_001, "over the limit"), (99, 500_000, "100 times")])
def test_parquet_that_unpacks_to_too_much_is_refused(cli, write, is_dictionary, rows, chars, cause):
    answers = pyarrow.array(["a" * chars]).dictionary_encode().take([0] * rows)
    table = pyarrow.table({"question": ["问"] * rows, "answer": answers if is_dictionary else answers.cast("string")})
    parquet.write_table(table, file := io.BytesIO())
    cli("data", "stats", write("a.parquet", file.getvalue())).fails_with(cause)
