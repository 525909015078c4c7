import gzip
import io
import json
import zipfile
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from pangu_dialogue.data_pipeline.readers.containers import json_files
from pangu_dialogue.data_pipeline.readers.inputs import Input, Selection
from pangu_dialogue.data_pipeline.readers.layouts.registry import FORMAT_NAMES
from pangu_dialogue.data_pipeline.readers.options import ReadOptions
from pangu_dialogue.data_pipeline.records import to_line
from pangu_dialogue.errors import CorpusError

GOOD = [[f"第{index}个问题", f"第{index}个回答"] for index in range(40)]
LINES = [json.dumps(turns, ensure_ascii=False).encode() for turns in GOOD]
ARRAY = b"[\n" + b",\n".join(LINES) + b"\n]"


def zipped_members(members):
    """Without the time in it, so that the seeded tests see the same bytes in every run."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def zipped(name, content):
    return zipped_members({name: content})


def workbook():
    book = Workbook()
    for row in [["问题", "答案"], *GOOD]:
        book.active.append(row)
    book.save(file := io.BytesIO())
    with zipfile.ZipFile(file) as saved:
        return zipped_members({name: saved.read(name) for name in saved.namelist() if name != "docProps/core.xml"})


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'["a", 7]', "expected text for a turn, found a number"),
        (b'["a", "b', "cut short"),
        (b'["\xe4\xbd", "b"]', "invalid in the file's encoding"),
        (b'["\\ud800", "b"]', "not valid JSON"),
        (b"[" * 5000 + b"]" * 5000, "nested deeper than the limit of 100"),
        (b"null", "found nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("line", [1, 21])
def test_bad_record_is_counted_and_located_and_the_run_goes_on(clean, write, bad, cause, line):
    path = write("a.jsonl", b"\n".join([*LINES[: line - 1], bad, *LINES[line - 1 :]]))
    cleaned = clean(path, "--rules", "none")
    assert (cleaned.turns(), cleaned.report["dropped"]) == (GOOD, {"bad_record": 1})
    (located,) = cleaned.report["bad_records"]
    assert (located["file"], located["line"]) == (str(path), line) and cause in located["cause"]
    assert f"{path}:{line}" in cleaned.messages


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (ARRAY.replace(LINES[9], b"7"), 11),
        (json.dumps(GOOD, indent=2).replace('",', '"', 1).encode(), 2),
        (json.dumps(GOOD * 9, indent=2).replace('",', '"', 300).replace('"\n    "', '",\n    "', 299).encode(), 1198),
        ("问题,答案\n一,二\n三,四,五\n六,七\n".encode(), 3),
        ('问题,答案\n一,二\n三,"四'.encode(), 3),
    ],
    ids=["array", "broken_first", "broken_later", "extra_cell", "open_quote"],
)
def test_bad_records_of_arrays_and_tables_have_lines_too(clean, write, content, line):
    assert [bad["line"] for bad in clean(write("a", content)).report["bad_records"]] == [line]


def test_stray_quote_costs_only_its_own_row(clean, write):
    rows = [",".join(turns) for turns in GOOD]
    cleaned = clean(write("a.csv", "\n".join(["问题,答案", *rows[:5], '"怎么退货,申请', *rows[5:]])), "--rules", "none")
    assert (cleaned.turns(), [bad["line"] for bad in cleaned.report["bad_records"]]) == (GOOD, [7])


def test_too_many_bad_records_stop_the_run_and_leave_nothing(cli, clean, write, tmp_path):
    path = write("in/a.jsonl", b"\n".join([*LINES, *[b"{oops"] * 10]))
    cli("data", "clean", path, "--out", tmp_path / "out").fails_with(f"{path}:41", "10 bad records", "--max-bad-share")
    assert [entry.name for entry in tmp_path.iterdir()] == ["in"]
    assert clean(path, "--max-bad-share", 0.2).report["dropped"]["bad_record"] == 10


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (ARRAY[:-1], "cut short"),
        (ARRAY[:-9], ":41: the file is cut short"),
        (b'{"train": ' + ARRAY, "cut short"),
        (gzip.compress(ARRAY)[:-30], "cut short"),
        (zipped("a.json", ARRAY)[:-30], "cut short"),
        (workbook()[:-30], "cut short"),
        (b"PAR1" + bytes(100), "cut short"),
        (ARRAY.replace(LINES[9], b'["a" "b"]').replace(b"\n", b""), ":1: the JSON is broken"),
        (b"[" * 100_000, "nested deeper"),
        (b'["a", "b"]\n["' + b"a" * 1_000_001 + b'"]', ":2: this record is over the limit"),
        (b'[["' + b"a" * 3_000_000, "over the limit"),
        (b"a" * 3_000_000, "over the limit"),
        (gzip.compress(b"\n" * 40_000_000, 1), "100 times its size"),
        (zipped("a.txt", bytes(40_000_000)), "100 times its size"),
        (zipped("inner.zip", zipped("a.json", ARRAY)), "archive inside an archive"),
        (bytes(range(256)) * 20, "not Chinese text"),
        (b"\xd0\xcf\x11\xe0" + bytes(100), ".xlsx"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (f"```json\n{json.dumps(GOOD, indent=2)}\n```", "code fence"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_or_oversized_file_is_refused_with_its_cause(cli, write, content, cause):
    path = write("data", content)
    cli("data", "stats", path).fails_with(path, cause)


KEYS = [
    *("turns", "text", "messages", "message", "attrs", "role", "content", "conversations", "conversation", "from"),
    *("value", "goal", "knowledge", "history", "response", "instruction", "output", "question", "answer", "title"),
    *("desc", "qid", "answer_id", "dialog_id", "roles", "system", "train", "turn"),
]
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(
            st.sampled_from(KEYS),
            inner,
            max_size=4,
        )
    ),
)


@given(values=st.lists(json_values, max_size=8), chunk=st.integers(1, 40), indent=st.sampled_from([None, 1]))
def test_array_streams_to_the_same_values_wherever_its_chunks_end(values, chunk, indent):
    text = json.dumps(values, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK_CHARS", chunk)
        found = list(json_files.array_frames(io.StringIO(text), "a.json"))
    assert [json.loads(value) for _, _, value in found] == values
    assert all(value.split("\n")[0] in text.split("\n")[line - 1] for line, _, value in found)


SEEDS = [
    ARRAY[:200] + b"]",
    '问题,答案\n你好,"你好呀"\n'.encode(),
    "1\t你 好\t好\n0\t你 好\t不\n".encode("utf-16"),
    "A：你好\nB：好\n\nA：走\nB：不\n".encode("gb18030"),
    gzip.compress(LINES[0], mtime=0),
    zipped("a.json", LINES[0]),
    workbook(),
]


@st.composite
def damaged(draw):
    content = bytearray(draw(st.sampled_from(SEEDS)))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        content[start : start + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(content)


@settings(max_examples=1500)
@given(
    content=st.binary(max_size=80) | damaged() | json_values.map(lambda value: json.dumps(value).encode()),
    layout=st.none() | st.sampled_from(FORMAT_NAMES),
)
def test_no_bytes_crash_a_reader(tmp_path, content, layout):
    (tmp_path / "data").write_bytes(content)
    with suppress(CorpusError):
        for record in Selection(Input(tmp_path / "data", ReadOptions(layout)), None):
            assert all(isinstance(text, str) for text in record.texts) and json.loads(to_line(record))


@pytest.mark.parametrize("layout", ["blocks", "tsv"])
def test_table_cannot_be_read_in_a_layout_of_text(cli, write, layout):
    cli("data", "stats", write("book.xlsx", workbook()), "--format", layout).fails_with("this is a table")
