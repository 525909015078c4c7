"""Answers a turn that is only an arithmetic question. The arithmetic is exact, and the text is never executed."""

import ast
import operator
import re
import unicodedata
from collections.abc import Mapping
from decimal import Context, Decimal
from fractions import Fraction

_MAX_CHARS, _MAX_BITS, _SHOWN_DIGITS = 100, 256, 10
_NUMBER = r"[0-9零一二两三四五六七八九十][0-9.点零一二两三四五六七八九十百千万亿]*"
_OPERATORS = {
    **dict.fromkeys(("加上", "加", "+"), "+"),
    **dict.fromkeys(("减去", "减", "负", "-", "−"), "-"),
    **dict.fromkeys(("的平方",), "^2"),
    **dict.fromkeys(("的立方",), "^3"),
    **dict.fromkeys(("**", "^"), "^"),
    **dict.fromkeys(("乘以", "乘上", "乘", "*", "×", "x"), "×"),
    **dict.fromkeys(("除以", "除", "/", "÷"), "÷"),
    **{sign: sign for sign in "()"},
}
_THEN = "再"
_TOKEN = re.compile("|".join([_NUMBER, _THEN, *map(re.escape, _OPERATORS)]))
_QUESTION = re.compile(
    r"(?P<before>(?:请问|请|那么|那|你知道|你|帮我|帮忙|告诉我|计算|算|一下|一算|下|[,:])*)"
    rf"(?P<sum>(?>{_TOKEN.pattern})+)"
    r"(?P<after>(?:的结果|结果|等于|=|是|得|多少|几|吗|呢|呀|啊|[,?!。])*)"
)
_ASKS = re.compile("算|等于|=|多少|几")
_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_AS_PYTHON = str.maketrans({"×": "*", "÷": "/", "^": "**"})


def calculate(turn: str) -> str | None:
    """The answer, or None if the turn may be something else, such as a date, a phone number or a range of hours."""
    if len(turn) > _MAX_CHARS:
        return None
    # NFKC would turn 2² into 22.
    text = unicodedata.normalize("NFKC", turn.replace("²", "^2").replace("³", "^3"))
    match = None if re.search(r"\d\s+\d", text) else _QUESTION.fullmatch("".join(text.lower().split()))
    if not match or not _ASKS.search(match["before"] + match["after"]):
        return None
    # Skip dates, phone numbers, and a power of a power, which is bracketed differently in speech and in notation.
    if re.fullmatch(r"(19|20)\d\d([-/]\d\d?){2}|0\d+-.*|\d{3}-\d{3,4}-\d{4}|.*(方|\^\w+)的.方.*", match["sum"]):
        return None
    # 负 belongs to its number, and 再 applies to all that came before it.
    first, *later = re.sub(f"负({_NUMBER})", r"(-\1)", match["sum"]).split(_THEN)
    tokens = _TOKEN.findall("(" * len(later) + ")".join([first, *later]))
    try:
        numbers = {f"n{at}": _number(token) for at, token in enumerate(tokens) if token not in _OPERATORS}
        expression = " ".join(_OPERATORS.get(token, f"n{at}") for at, token in enumerate(tokens))
        tree = ast.parse(expression.translate(_AS_PYTHON))
        (statement,) = tree.body
        if not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.BinOp)):
            return None
        result = _evaluate(statement.value, numbers)
    except ZeroDivisionError:
        return "除数不能是0。"
    except (ValueError, SyntaxError, ArithmeticError):
        return None
    shown = "".join(_OPERATORS.get(token) or _format(numbers[f"n{at}"]) for at, token in enumerate(tokens))
    return f"{shown}{'=' if Fraction(_format(result)) == result else '≈'}{_format(result)}。"


def _number(text: str) -> Fraction:
    if text.isascii():
        return Fraction(text)
    import cn2an  # Slow to import, and seldom needed.

    return Fraction(str(cn2an.cn2an(text, "smart")))


def _evaluate(node: ast.expr, numbers: Mapping[str, Fraction]) -> Fraction:
    match node:
        case ast.Name(name):
            return numbers[name]
        case ast.Constant(int(number)):
            return Fraction(number)
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return _evaluate(operand, numbers) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left, ast.Pow(), right):
            base, power = _evaluate(left, numbers), _evaluate(right, numbers)
            if power.denominator == 1 and abs(power) * max(map(int.bit_length, base.as_integer_ratio())) <= _MAX_BITS:
                return base ** int(power)
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATIONS:
            return Fraction(_OPERATIONS[type(operation)](_evaluate(left, numbers), _evaluate(right, numbers)))
    raise ValueError


def _format(number: Fraction) -> str:
    if number.denominator == 1:
        return str(number)
    wide = Context(prec=4 * _MAX_BITS)
    exact = wide.divide(number.numerator, number.denominator)
    digits = max(_SHOWN_DIGITS, exact.adjusted() + 3)
    return f"{Decimal(f'{exact:.{digits}g}').normalize(wide):f}"
