"""The text that Excel shows for a value under a number format (ECMA-376, 18.8.30 and 18.8.31), set to Chinese.

A format that is not understood is refused, since the stored value may mean something else: 46150 is 8 May.
"""

import calendar
import operator
import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple


class UnreadableNumber(Exception):
    """The text that the cell shows cannot be determined. The message says why, and how to fix it."""


_YEAR_MONTH, _MONTH_DAY, _LONG_DATE = 'yyyy"年"m"月"', 'm"月"d"日"', 'yyyy"年"m"月"d"日"'
# A file stores only the id of these formats. Those with a currency sign are left out: it depends on the user's region.
BUILT_IN_FORMATS = {
    0: "General",
    1: "0",
    2: "0.00",
    3: "#,##0",
    4: "#,##0.00",
    9: "0%",
    10: "0.00%",
    11: "0.00E+00",
    12: "# ?/?",
    13: "# ??/??",
    14: "yyyy/m/d",
    15: "d-mmm-yy",
    16: "d-mmm",
    17: "mmm-yy",
    18: "h:mm AM/PM",
    19: "h:mm:ss AM/PM",
    20: "h:mm",
    21: "h:mm:ss",
    22: "yyyy/m/d h:mm",
    30: "m-d-yy",
    31: _LONG_DATE,
    32: 'h"时"mm"分"',
    33: 'h"时"mm"分"ss"秒"',
    45: "mm:ss",
    46: "[h]:mm:ss",
    47: "mm:ss.0",
    48: "##0.0E+0",
    41: '#,##0;-#,##0;"-"',
    43: '#,##0.00;-#,##0.00;"-"',
    49: "@",
    **dict.fromkeys((37, 38), "#,##0"),
    **dict.fromkeys((39, 40), "#,##0.00"),
    **dict.fromkeys((27, 36, 50, 52, 57), _YEAR_MONTH),
    **dict.fromkeys((28, 29, 51, 53, 54, 58), _MONTH_DAY),
    **dict.fromkeys((34, 55), '上午/下午h"时"mm"分"'),
    **dict.fromkeys((35, 56), '上午/下午h"时"mm"分"ss"秒"'),
}
_SYSTEM_FORMATS = {"f800": _LONG_DATE, "x-sysdate": _LONG_DATE, "f400": "h:mm:ss", "x-systime": "h:mm:ss"}
_CHINESE, _ENGLISH = ("804", "zh-cn"), ("", "409", "809", "en-us", "en-gb")
_CHINESE_NUMBERS = ("一", "二", "三", "四", "五", "六", "七", "八", "九", "十", "十一", "十二")
_TOKEN = re.compile(
    r'"(?P<quoted>[^"]*)"|[\\!](?P<escaped>.)|(?P<padding>[_*].)|\[(?P<bracket>(?![hms]+\])[^\]]*)\]'
    r"|(?P<code>general|g/通用格式|am/pm|a/p|上午/下午|\[[hms]+\]|e[+-]|y+|m+|d+|h+|s+|a{3,4}|[0#?.,%@;/])|(?P<other>.)",
    re.IGNORECASE | re.DOTALL,
)
_COLOUR = re.compile(r"black|blue|cyan|green|magenta|red|white|yellow|color ?\d+|.色", re.IGNORECASE)
_CONDITION = re.compile(r"(<=|>=|<>|<|>|=) *(-?\d+\.?\d*)")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    ">": operator.gt,
    ">=": operator.ge,
    "<>": operator.ne,
}
_DEFAULT_CONDITIONS: dict[int, list[tuple[str, Decimal] | None]] = {
    1: [None],
    2: [(">=", Decimal(0)), None],
    3: [(">", Decimal(0)), ("<", Decimal(0)), None],
}
_DIGITS = ("0", "#", "?")
# Excel keeps 15 digits of a number, and shows 11 characters of it unless a format asks for more.
_EXCEL_PRECISION, _GENERAL_CHARS = Context(prec=15, rounding=ROUND_HALF_UP), 11
_EXACT = Context(prec=400, rounding=ROUND_HALF_UP)


class _Token(NamedTuple):
    """A code such as `0` or `yyyy`, or else literal text."""

    code: str
    text: str = ""


class _Section(NamedTuple):
    tokens: list[_Token]
    condition: tuple[str, Decimal] | None = None
    locale: str = ""
    is_known: bool = True

    @property
    def codes(self) -> list[str]:
        return [token.code for token in self.tokens]


@lru_cache(maxsize=1024)
def _sections(number_format: str) -> list[_Section]:
    """Split a format at its semicolons. The sections are for positive numbers, negative ones, zero and text."""
    sections = [_Section([])]
    for match in _TOKEN.finditer(number_format or "General"):
        kind, section = match.lastgroup or "", sections[-1]
        text = match[kind]
        if kind == "code" and text == ";":
            sections.append(_Section([]))
        elif kind == "code":
            section.tokens.append(_Token("general" if text.endswith("格式") else text.lower(), text))
        elif kind == "bracket" and (condition := _CONDITION.fullmatch(text)):
            sections[-1] = section._replace(condition=(condition[1], Decimal(condition[2])))
        elif kind == "bracket" and text.startswith("$"):
            currency, _, locale = text[1:].partition("-")
            section.tokens.append(_Token("", currency))
            # A locale id of five or more digits names another calendar or other numerals.
            is_known = section.is_known and not re.fullmatch(r"[\da-f]{5,}|.*,.*", locale.lower().lstrip("0"))
            sections[-1] = section._replace(locale=locale.lower().lstrip("0"), is_known=is_known)
        elif (kind == "bracket" and not _COLOUR.fullmatch(text)) or (kind == "other" and text in 'begBEG"['):
            sections[-1] = section._replace(is_known=False)
        elif kind not in ("bracket", "padding"):
            section.tokens.append(_Token("", text))
    return sections


def shown_text(text: str, number_format: str) -> str:
    sections = _sections(number_format)
    if len(sections) < 4 and "@" not in sections[-1].codes:
        return text
    return "".join(text if token.code in ("@", "general") else token.text for token in sections[-1].tokens)


def shown_number(number: Decimal, number_format: str, *, from_1904: bool = False) -> str:
    if not number.is_finite() or number.adjusted() >= _EXCEL_PRECISION.prec:
        raise UnreadableNumber("is a number of over 15 digits, of which Excel keeps only 15. Enter it as text")
    number = _EXCEL_PRECISION.plus(number)
    section, has_own_sign = _section_for(number, _sections(number_format))
    if system_format := _SYSTEM_FORMATS.get(section.locale):
        section = _sections(system_format)[0]
    try:
        if not section.is_known:
            raise LookupError
        if any(re.match(r"[ymdhsa\[上]", code) for code in section.codes):
            return _date_and_time(number, section, from_1904)
        text = _quantity(abs(number), section.tokens)
    except (LookupError, ValueError, ArithmeticError):
        raise UnreadableNumber(
            f"has the format {number_format}, under which {number} cannot be read. Enter it as text"
        ) from None
    return f"-{text}" if number < 0 and not has_own_sign and re.search("[1-9]", text) else text


def _section_for(number: Decimal, sections: list[_Section]) -> tuple[_Section, bool]:
    """The section that applies, and whether it is only for negative numbers. Such a section writes its own sign."""
    sections = [section for section in sections[:3] if "@" not in section.codes] or _sections("General")
    is_conditional = any(section.condition for section in sections)
    for index, (section, default) in enumerate(zip(sections, _DEFAULT_CONDITIONS[len(sections)], strict=True)):
        condition = section.condition or default
        if condition is None:
            return section, index == 1 and not is_conditional
        if _COMPARISONS[condition[0]](number, condition[1]):
            return section, condition[0] in ("<", "<=", "=") and condition[1] <= 0
    return _sections("General")[0], False


def _rounded(number: Decimal, decimals: int) -> Decimal:
    return number.quantize(Decimal(1).scaleb(-decimals), context=_EXACT)


def _general(number: Decimal) -> str:
    """An order number keeps all its digits, although a cell shows 2.02401E+14 until it is clicked."""
    whole_digits = max(number.adjusted() + 1, 1)
    rounded = number if whole_digits > _GENERAL_CHARS else _rounded(number, max(_GENERAL_CHARS - whole_digits - 1, 0))
    if rounded != number and number < Decimal("1e-4"):
        return re.sub(r"\.?0*E", "E", f"{float(number):.5E}")
    return f"{rounded.normalize():f}"


def _quantity(number: Decimal, tokens: list[_Token]) -> str:
    codes = [token.code for token in tokens]
    number *= 100 ** codes.count("%")
    if "general" in codes or not set(codes) & set(_DIGITS):
        return "".join(_general(number) if token.code == "general" else token.text for token in tokens)
    if "/" in codes and "?" in codes:
        return _fraction(number, "".join(token.text for token in tokens))
    if mark := next((index for index, code in enumerate(codes) if code in ("e+", "e-")), None):
        return _scientific(number, tokens[:mark], tokens[mark], tokens[mark + 1 :])
    return _decimal(number, tokens)


def _decimal(number: Decimal, tokens: list[_Token]) -> str:
    codes = [token.code for token in tokens]
    point = codes.index(".") if "." in codes else len(codes)
    places = [index for index, code in enumerate(codes) if code in _DIGITS]
    whole_places, decimal_places = (
        [place for place in places if place < point],
        [place for place in places if place > point],
    )
    texts, is_grouped = [token.text for token in tokens], False
    for index in (index for index, code in enumerate(codes) if code == "," and index > places[0]):
        # Between digits a comma groups thousands, and after them it divides by a thousand.
        if whole_places and index < whole_places[-1]:
            texts[index], is_grouped = "", True
        elif codes[index - 1] in (*_DIGITS, ",", "."):
            texts[index], number = "", number / 1000
    whole, _, decimals = f"{_rounded(number, len(decimal_places)):f}".partition(".")
    zeros = [place for place in whole_places if codes[place] == "0"]
    whole = whole.lstrip("0").zfill(len(zeros))
    digits = re.findall(r"\d,?", re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", whole) if is_grouped else whole)
    for place in reversed(whole_places):
        texts[place] = "".join(digits) if place == whole_places[0] else digits.pop() if digits else ""
    if not whole_places:
        texts[point] = f"{whole}."
    for order, place in enumerate(decimal_places):
        texts[place] = decimals[order] if codes[place] == "0" or decimals[order:].strip("0") else ""
    return "".join(texts)


def _scientific(number: Decimal, mantissa: list[_Token], mark: _Token, exponent: list[_Token]) -> str:
    whole, _, decimals = "".join(token.code for token in mantissa if token.code in (*_DIGITS, ".")).partition(".")
    power = number.adjusted() // len(whole) * len(whole) if number else 0
    if _rounded(number.scaleb(-power), len(decimals)) >= 10 ** len(whole):
        power += len(whole)
    sign = "-" if power < 0 else mark.text[1].strip("-")
    return _decimal(number.scaleb(-power), mantissa) + mark.text[0] + sign + _decimal(Decimal(abs(power)), exponent)


def _fraction(number: Decimal, pattern: str) -> str:
    match = re.fullmatch(r"(# +)?\?+/(\?+|[1-9]\d*) *", pattern)
    if not match:
        raise LookupError
    whole, rest = divmod(number, 1) if match[1] else (Decimal(0), number)
    if match[2].isdigit():
        numerator, denominator = int(_rounded(rest * int(match[2]), 0)), int(match[2])
    else:
        numerator, denominator = Fraction(rest).limit_denominator(10 ** len(match[2]) - 1).as_integer_ratio()
        if abs(Decimal(numerator) / denominator - rest) > Decimal("1e-9"):
            raise ValueError  # Spreadsheets differ in the fraction that they round it to.
    if match[1] and numerator in (0, denominator):
        return str(int(whole) + bool(numerator))
    return f"{int(whole) or ''} {numerator}/{denominator}".strip()


def _date_and_time(days: Decimal, section: _Section, from_1904: bool) -> str:
    codes = section.codes
    ticks = int(_rounded(days * 86400 * 10 ** codes.count("0"), 0))
    seconds, fraction = divmod(ticks, 10 ** codes.count("0"))
    decimals = iter(str(fraction).zfill(codes.count("0")))
    moment = (datetime(1904, 1, 1) if from_1904 else datetime(1899, 12, 30)) + timedelta(seconds=seconds)
    units = [(index, code.strip("[")[0]) for index, code in enumerate(codes) if re.match(r"\[?[ymdhs]", code)]
    padded = ["", *(unit for _, unit in units), ""]
    # `m` is the minute after hours or before seconds, and otherwise the month.
    minutes = {index for order, (index, _) in enumerate(units) if padded[order] == "h" or padded[order + 2] == "s"}
    has_date = any(
        unit in "yd" or (unit == "m" and index not in minutes and "[" not in codes[index]) for index, unit in units
    )
    # Excel counts a 29 February 1900, which did not exist. An earlier date is likely a misformatted number.
    if days < 0 or (has_date and days < 61):
        raise ValueError
    hour = (moment.hour + 11) % 12 + 1 if {"am/pm", "a/p", "上午/下午"} & set(codes) else moment.hour
    texts = []
    for index, (code, text) in enumerate(section.tokens):
        if code.startswith("["):
            text = str(seconds // {"h": 3600, "m": 60, "s": 1}[code[1]]).zfill(len(code) - 2)
        elif code.startswith("y"):
            text = str(moment.year) if len(code) > 2 else f"{moment:%y}"
        elif re.fullmatch("mm?|dd?|h+|s+", code):
            month_or_minute = moment.minute if index in minutes else moment.month
            value = {"m": month_or_minute, "d": moment.day, "h": hour, "s": moment.second}[code[0]]
            text = str(value).zfill(min(len(code), 2))
        elif code == "0":
            text = next(decimals)
        elif code not in ("", ".", ",", "/"):
            text = _word(code, moment, section.locale)
        texts.append(text)
    return "".join(texts)


def _word(code: str, moment: datetime, locale: str) -> str:
    """The name of a month, a weekday or half a day."""
    weekday, is_afternoon = "一二三四五六日"[moment.weekday()], moment.hour >= 12
    words = {"上午/下午": ("上午", "下午")[is_afternoon], "aaa": weekday, "aaaa": f"星期{weekday}"}
    if locale in _CHINESE:
        words |= {"am/pm": words["上午/下午"], "aaa": f"周{weekday}", "ddd": f"周{weekday}", "dddd": words["aaaa"]}
        words |= {"mmm": f"{moment.month}月", "mmmm": f"{_CHINESE_NUMBERS[moment.month - 1]}月"}
    elif locale in _ENGLISH:
        month, day = calendar.month_name[moment.month], calendar.day_name[moment.weekday()]
        words |= {"am/pm": ("AM", "PM")[is_afternoon], "a/p": "AP"[is_afternoon], "ddd": day[:3], "dddd": day}
        words |= {"mmm": month[:3], "mmmm": month, "mmmmm": month[0]}
    return words[code]
