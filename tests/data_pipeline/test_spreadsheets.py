"""A workbook is read as it looks on the screen."""

import io
import json
import zipfile
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from openpyxl.utils.datetime import MAC_EPOCH, from_excel

from pangu_dialogue.data_pipeline.conversation import Fact
from pangu_dialogue.data_pipeline.readers.containers.xlsx_number_formats import UnreadableNumber, shown_number
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.readers.knowledge_file import read_knowledge
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.eval.data.openers import read_openers

HEADER, PAIR = ["问题", "答案"], ["几点开门？", "早上九点。"]


def sheet_of(*rows, merged=(), **formats):
    sheet = Workbook().active
    for row in rows:
        sheet.append(row)
    for cells in merged:
        sheet.merge_cells(cells)
    for cell, number_format in formats.items():
        sheet[cell].number_format = number_format
    return sheet


@pytest.fixture
def save(write):
    """`edits` replace text in the XML, for what Excel writes and openpyxl does not."""

    def save(sheet, *edits):
        sheet.parent.save(file := io.BytesIO())
        with zipfile.ZipFile(file) as saved, zipfile.ZipFile(edited := io.BytesIO(), "w") as archive:
            for name in saved.namelist():
                xml = saved.read(name).decode()
                for old, new in edits:
                    xml = xml.replace(old, new)
                archive.writestr(name, xml)
        return write("faq.xlsx", edited.getvalue())

    return save


SHOWN = [
    (0.3, "0%", "30%"),
    (0.035, "0.0%", "3.5%"),
    (10, "000", "010"),
    (2.675, "0.00", "2.68"),
    (1234567.5, "#,##0", "1,234,568"),
    (1299, '"¥"#,##0.00;"¥"\\-#,##0.00', "¥1,299.00"),
    (-12.5, '_ "¥"* #,##0.00_ ;_ "¥"* \\-#,##0.00_ ;_ "¥"* "-"??_ ;_ @_ ', "¥-12.50"),
    (-3, "0.00_);[Red]\\(0.00\\)", "(3.00)"),
    (8, "[$€-407]0.0#", "€8.0"),
    (12, '0"元"', "12元"),
    (123456, '0\\.0,"万"', "12.3万"),
    (13800138000, "000\\-0000\\-0000", "138-0013-8000"),
    (8208820, "[<=9999999]000\\-0000;0", "820-8820"),
    (1.5, "# ?/?", "1 1/2"),
    (12345, "0.00E+00", "1.23E+04"),
    (0.1 + 0.2, "General", "0.3"),
    (1 / 3, "General", "0.333333333"),
    (0.00001, "General", "0.00001"),
    (202401011200345, "General", "202401011200345"),
    (True, "General", "TRUE"),
    ("九点", '@"整"', "九点整"),
    ("第一行_x000D__x000A_第二行", "General", "第一行\n第二行"),
    (46150, 'm"月"d"日"', "5月8日"),
    (46150, "[$-804]aaaa;@", "星期五"),
    (46150, "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", "2026年5月8日"),
    (46150, "[$-409]d\\-mmm\\-yy;@", "8-May-26"),
    (date(2026, 5, 8), "mm-dd-yy", "2026/5/8"),  # openpyxl's name for the region's own short date.
    (datetime(2026, 5, 8, 14, 5), "yyyy-mm-dd hh:mm", "2026-05-08 14:05"),
    (time(9), "h:mm", "9:00"),
    (time(14, 30), '上午/下午h"时"mm"分"', "下午2时30分"),
    (timedelta(hours=48), "[h]:mm", "48:00"),
]


def test_values_read_as_their_formats_show_them(turns, save):
    formats = {f"B{row}": number_format for row, (_, number_format, _) in enumerate(SHOWN, start=2)}
    sheet = sheet_of(HEADER, *(["多少？", value] for value, _, _ in SHOWN), **formats)
    assert [answer for _, answer in turns(save(sheet))] == [shown for _, _, shown in SHOWN]


@pytest.mark.parametrize(
    ("number", "shown"), [(58, "5月8日"), (57, "2026年5月"), (31, "2026年5月8日"), (32, "9时00分")]
)
def test_chinese_excel_gives_only_the_id_of_a_format(turns, save, number, shown):
    sheet = sheet_of(HEADER, ["哪天？", 46150.375], B2="0%")
    assert turns(save(sheet, ('numFmtId="9"', f'numFmtId="{number}"'))) == [["哪天？", shown]]


@pytest.mark.parametrize(("setting", "value"), [("epoch", MAC_EPOCH), ("iso_dates", True)])
def test_dates_that_are_stored_in_another_way(turns, save, setting, value):
    sheet = sheet_of(HEADER, ["哪天？", date(2026, 5, 8)])
    setattr(sheet.parent, setting, value)
    assert turns(save(sheet)) == [["哪天？", "2026-05-08"]]


@given(st.integers(61 * 86400, 80_000 * 86400), st.integers(-(10**11), 10**11))
def test_formats_agree_with_openpyxl_and_python(seconds, cents):
    moment = from_excel(seconds / 86400)
    assert shown_number(Decimal(seconds) / 86400, "yyyy-mm-dd hh:mm:ss") == f"{moment:%Y-%m-%d %H:%M:%S}"
    assert shown_number(Decimal(cents) / 100, "#,##0.00") == f"{Decimal(cents) / 100:,.2f}"


@settings(max_examples=500)
@given(st.text('0#?.,%;/@"\\[]$-<=1Eeymdhsa_* 元', max_size=9), st.decimals())
def test_any_format_is_shown_or_refused(number_format, number):
    with suppress(UnreadableNumber):
        assert isinstance(shown_number(number, number_format), str)


@pytest.mark.parametrize(
    ("value", "number_format", "cause"),
    [
        ("#N/A", "General", "shows the error #N/A"),
        ("=1+2", "General", "never calculated"),
        (110101199003071234, "0", "over 15 digits"),
        (120, "[DBNum2][$-804]General", "has the format [DBNum2]"),
        (46150, "[$-130000]yyyy/m/d", "has the format"),
        (-1, "h:mm", "has the format"),
        (5, '"$"#,##0_);("$"#,##0)', "depends on the computer's region"),
    ],
)
def test_cell_that_cannot_be_shown_is_located_and_not_learned(cli, turns, save, value, number_format, cause):
    book = save(sheet_of(HEADER, [*PAIR, value], ["多少？", value], B3=number_format, C2=number_format))
    said = cli("data", "stats", book).err
    assert "faq.xlsx:3: skipped a record: the cell Sheet!B3" in said and cause in said
    assert turns(book) == [PAIR]


def test_formula_reads_as_its_result_unless_that_is_a_placeholder(turns, save):
    sheet, calculated = sheet_of(HEADER, PAIR, ["多少？", "=1-1"]), (' fullCalcOnLoad="1"', "")
    assert turns(save(sheet, ("<v />", "<v>0</v>"), calculated)) == [PAIR, ["多少？", "0"]]
    assert turns(save(sheet, ("<v />", "<v>0</v>"))) == [PAIR]


@pytest.mark.parametrize(
    ("rows", "merged", "expected"),
    [
        ([["甲", "一"], ["乙"], ["丙"], ["丁", "二"]], ["B2:B4"], ["甲一", "乙一", "丙一", "丁二"]),
        ([["甲", "一"], [None, "二"]], ["A2:A3"], ["甲一", "甲二"]),
        ([["甲", "一"], [], ["乙", "二"]], ["A2:A3", "B2:B3"], ["甲一", "乙二"]),
        ([["小标题"], ["甲", "一"]], ["A2:B2"], ["甲一"]),
        ([["甲", "一"], ["乙"]], ["B2:D3"], ["甲一", "乙一"]),
        ([[None, "简答"], ["甲", "一"]], ["A1:A2"], ["甲一"]),
    ],
    ids=["answer", "question", "tall_row", "heading", "block", "tall_header"],
)
def test_merged_cell_counts_for_each_row_that_it_covers(turns, save, rows, merged, expected):
    assert turns(save(sheet_of(HEADER, *rows, merged=merged))) == list(map(list, expected))


def test_cell_that_is_merged_sideways_counts_for_the_column_that_it_covers(turns, save):
    sheet = sheet_of(["分类", *HEADER], [PAIR[0], None, PAIR[1]], merged=["A2:B2"])
    assert turns(save(sheet)) == [PAIR]


def test_what_is_hidden_is_counted_and_not_learned(cli, clean, save):
    sheet = sheet_of([*HEADER, "回复"], ["旧问题", "旧答案"], ["扁的", "看不见"], [*PAIR, "内部底稿"])
    sheet.row_dimensions[2].hidden, sheet.row_dimensions[3].height = True, 1
    sheet.column_dimensions["C"].hidden = True
    secret = sheet.parent.create_sheet("内部", 0)
    for row in [HEADER, *[["底价？", "八十元"]] * 300]:
        secret.append(row)
    secret.sheet_state, sheet.parent.active = "veryHidden", sheet
    book = save(sheet, ('ht="1"', 'ht="0"'))
    cleaned = clean(book)
    assert (cleaned.turns(), cleaned.report["dropped"]) == ([PAIR], {"hidden_sheet": 300, "hidden_row": 2})
    assert "left out 302 of 303 records: hidden_sheet 300, hidden_row 2" in cli("data", "stats", book).err
    cli("data", "stats", book, "--columns", "1,3").fails_with("column 3 of the sheet Sheet is hidden")


def test_workbook_with_every_row_filtered_out_says_so(cli, save):
    sheet = sheet_of(HEADER, PAIR)
    sheet.auto_filter.ref, sheet.row_dimensions[2].hidden = "A1:B2", True
    cli("data", "stats", save(sheet)).fails_with("all of its rows are hidden")


def test_columns_that_are_not_learned_from_keep_the_text_that_stored_runs_hashed(save):
    rows = [["分类", *HEADER, "更新", "序号"], ["门店", *PAIR, date(2026, 5, 8), 1], [None, *PAIR, "#N/A", 2]]
    (file,) = Input(save(sheet_of(*rows, merged=["A2:A3"], E2="000"))).files
    assert [list(row.values()) for _, _, row in file.frames()] == [
        ["门店", *PAIR, "2026-05-08", "1"],
        ["", *PAIR, "#N/A", "2"],
    ]


def test_knowledge_and_prompts_are_read_in_the_same_way(save):
    rows = [["实体", "属性", "值"], ["会员", "折扣", 0.3], [None, "期限", "一年"], ["旧卡", "折扣", "作废"]]
    sheet = sheet_of(*rows, merged=["A2:A3"], C2="0%")
    sheet.row_dimensions[4].hidden = True
    assert read_knowledge(save(sheet)) == [Fact("30%", "会员", "折扣"), Fact("一年", "会员", "期限")]
    sheet = sheet_of(["领域", "提示"], ["体育", "看球吗"], [None, "跑步吗"], merged=["A2:A3"])
    assert [opener.domain for opener in read_openers(save(sheet))] == ["体育", "体育"]
    with pytest.raises(CorpusError, match="Sheet!A2 shows the error"):
        read_openers(save(sheet_of(["提示"], ["#REF!"])))


@pytest.mark.parametrize("name", ["xlsx-hidden.xlsx", "xlsx-merged.xlsx", "xlsx-percent.xlsx", "faq-one-answer.tsv"])
def test_shared_samples_give_their_expected_turns(turns, shared, name):
    assert turns(shared / "inputs" / name) == json.loads((shared / "inputs/expected.json").read_text())[name]
