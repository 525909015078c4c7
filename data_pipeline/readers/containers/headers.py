"""Find a table's header, and use it to turn the rows below into records."""

import re
from collections import Counter
from collections.abc import Sequence

from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.columns import Columns, normalized_name, qa_keys
from pangu_dialogue.data_pipeline.readers.frames import RawRecord

# A row's number, and its cells or the reason why they cannot be read.
Row = tuple[int, list[str] | BadRecord]

# Titles and notes may stand above the header.
HEADER_WITHIN_ROWS = 30
COLUMNS_ADVICE = (
    "Add a header such as question,answer or 问题,答案, or name the two columns with `data clean --columns`, "
    "by header or by number (--columns 1,2)."
)
_ALPACA_NAMES = ("instruction", "input", "output", "system")
_NAME_CHARS, _LATIN_NAME_CHARS, _SENTENCE_CHARS = 8, 24, 9
# Signs that a cell is something that a person said.
_SPEECH = re.compile(
    r"[，。？！、,?!~…]|[我你您吗呢吧啊呀哦嗯哈了请有没不好谢安见]|什么|怎么|多少|如何|可以|快乐|[^ -~] [^ -~]"
    r"|\b(hi|hello|hey|ok|okay|bye|thanks?|yes|you|good|morning|night|lol|haha)\b",
    re.IGNORECASE,
)
# Words that are typical of column names.
_FIELD = re.compile(
    r"[a-z][a-z\d]*|(.*(问题|问法|提问|疑问|咨询|诉求|留言|反馈|内容|描述|详情|文本|原文|原话|消息|发言|标题|主题|话术|答复|回复"
    r"|原因|经过|记录|情况"
    r"|回答|答案|解答|回应|意见|方案|办法|结果|说明|备注|姓名|名称|时间|日期|编号|序号|工号|类型|类别|分类|状态|渠道|来源|部门"
    r"|客服|坐席|客户|顾客|用户|买家|卖家|患者|医生|[员者方句说问答轮列]|id)|字段|列"
    r"|(处理|受理|负责|经办|接待|提问|咨询|回答|回复|答复|创建|提交|记录|发送|说话|发言)人)[a-z]?\d*"
)
# Column names that describe the two speakers, such as 客户问了什么 and 客服怎么答.
_SIDES = [
    re.compile(rf"({side})[^我你您]{{,10}}")
    for side in ("客户|顾客|用户|访客|买家|玩家|患者", "客服|坐席|卖家|医生|我们的|gm")
]


def is_header(cells: Sequence[str], columns: Columns | None) -> bool:
    """Whether the row names a question and an answer column. `csv.Sniffer` finds no header above Chinese text."""
    keys = qa_keys(tuple(cells), columns)
    return len(cells) > 1 and bool(keys.questions and keys.answers)


def is_unknown_header(cells: Sequence[str], below: Sequence[Sequence[str]] = ()) -> bool:
    """Whether a first row looks like a header, although it has no column name that we know.

    The evidence is either its wording, or that it has short words above columns of whole sentences.
    """
    names = [name for cell in cells if (name := normalized_name(cell))]
    if len(names) < 2 or any(len(row) > len(cells) for row in below):
        return False
    if all(any(side.fullmatch(name) for name in names) for side in _SIDES) and not re.search(
        "[，。？！]", "".join(cells)
    ):
        return True
    for cell in cells:
        is_long = len(normalized_name(cell)) > (_LATIN_NAME_CHARS if normalized_name(cell).isascii() else _NAME_CHARS)
        # Ignore notes in brackets, and column names that only contain a character of _SPEECH (见 in 意见).
        if is_long or _SPEECH.search(re.sub(r"[(（].*[)）]|意见|请求|申请", "", cell)):
            return False
    if sum(bool(_FIELD.fullmatch(name)) for name in names) >= max(2, len(names) / 2):
        # In a table that is all English, any single word would match _FIELD.
        return not ("".join(names).isascii() and below and all(cell.isascii() for row in below for cell in row))
    columns = zip(*(row for row in below if len(row) == len(cells)), strict=True)
    return sum(len(column) > 2 and sum(map(_is_sentence, column)) >= 0.95 * len(column) for column in columns) > 1


def _is_sentence(cell: str) -> bool:
    return len(cell) >= _SENTENCE_CHARS or cell.endswith(("。", "？", "！", "?"))


def text_columns(header: Sequence[str] | None, columns: Columns | None) -> list[int]:
    """The indices of the columns whose text is used. Without a header, `columns` numbers them."""
    if header is None:
        return sorted(int(column) - 1 for column in columns or ())
    used = {key for keys in qa_keys(tuple(header), columns) for key in keys}
    return [index for index, cell in enumerate(header) if cell in used]


class RowRecords:
    """Makes the records of the rows below a header, or of all rows if the columns are given by number."""

    def __init__(self, header: Sequence[str] | None) -> None:
        self._header, self._keys, self._is_first = header, _keys(header or ()), True

    def record(self, cells: Sequence[str]) -> RawRecord | None:
        """None for a repeated header. Concatenated files have those, as do templates in two languages."""
        is_first, self._is_first = self._is_first, False
        if cells == self._header or ((is_first or self._header is None) and is_header(cells, None)):
            return None
        if self._header is not None:
            return dict(zip(self._keys, [*cells, *[""] * len(self._keys)], strict=False))
        if is_first and is_unknown_header(cells):
            return SkippedRecord("header_row")
        return {str(number): cell for number, cell in enumerate(cells, start=1)}


def _keys(header: Sequence[str]) -> list[str]:
    """A repeated header gets a suffix, so that it is reported as ambiguous instead of overwriting the first."""
    keys, seen = [], Counter[str]()
    for cell in header:
        key = normalized_name(cell) if normalized_name(cell) in _ALPACA_NAMES else cell
        seen[key] += 1
        keys.append(key if seen[key] == 1 else f"{key} ({seen[key]})")
    return keys
