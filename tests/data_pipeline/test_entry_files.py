"""Knowledge, replies to score and other files that are read with EntryFile."""

import json

import pytest

from pangu_dialogue.data_pipeline.conversation import Fact
from pangu_dialogue.data_pipeline.readers.entry_file import EntryFile, parse_entries
from pangu_dialogue.data_pipeline.readers.knowledge_file import read_knowledge
from pangu_dialogue.errors import CorpusError

RECORDS = [{"reference": "你好"}, {"reference": "再见"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def values(path):
    return list(parse_entries(EntryFile(path).json_entries(), lambda value: value, "Mend it."))


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a"])
@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES),
        "".join(f"{line},\r\n" for line in LINES).encode("gb18030"),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2).encode("utf-16"),
        "".join(f"[{line},]\n" for line in LINES),
    ],
    ids=["lines", "lines_with_commas", "array", "indented_array", "arrays_in_a_row"],
)
def test_json_entries_are_the_same_in_every_form(write, name, content):
    assert values(write(name, content)) == RECORDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINES[0]}\n\n{LINES[1][:-2]}", ":3: .*cut short"),
        (f'[\n{LINES[0]},\n{{"a" 1}},\n{LINES[1]}\n]', ":3: .*broken|:3: .*not valid JSON"),
        (f'{{\n"甲": "{"你好" * 9}",\n"b": "'.encode() + b'\xff"\n}', ":3: .*invalid in the file's encoding"),
        ('["a" "b", "c"]\n["d", "e", "f"]', ":1: it is not valid JSON"),
        ("[" * 5000, "nested deeper"),
    ],
    ids=["cut_line", "broken_item", "bad_byte", "broken_first_line", "deep"],
)
def test_bad_entry_is_an_error_that_gives_its_line(write, content, message):
    with pytest.raises(CorpusError, match=message):
        values(write("a", content))


def test_knowledge_keeps_long_numbers_and_passages(write):
    assert read_knowledge(write("a.jsonl", f'["卡", "号码", {10**24 + 1}]')) == [Fact(str(10**24 + 1), "卡", "号码")]
    book = "红" * 1_500_000
    for path in (write("b.txt", book), write("b.json", json.dumps([{"text": book}], ensure_ascii=False))):
        assert read_knowledge(path) == [Fact(book)]


def test_lines_with_unknown_keys_are_not_taken_for_subjects_and_passages(write):
    with pytest.raises(CorpusError, match=r"a\.json:1"):
        read_knowledge(write("a.json", '{"name": "故宫"}\n{"name": "天坛"}'))
