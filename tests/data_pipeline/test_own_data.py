"""Users' own layouts, saved as people really save them."""

import gzip
import io
import json
import zipfile

import pyarrow
import pytest
from openpyxl import Workbook
from pyarrow import parquet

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
