"""Rules that change a text: they erase noise, mask personal data, or tidy. Every repeat in a pattern is bounded."""

import html
import re
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from opencc import OpenCC

from pangu_dialogue.data_pipeline.cleaning.rules import Repeat, Rules
from pangu_dialogue.data_pipeline.reading.spacing import HAN

Change = Callable[[str], str]
MAX_PHRASE_CHARS = 20


class Eraser(NamedTuple):
    """`needs` is a character class. A text with none of it cannot match, which spares most turns every pattern."""

    name: str
    needs: str
    change: Change
    for_prose: bool = True


_VALUE = r"""=(?:"[^"<>]{0,2000}"|'[^'<>]{0,2000}'|[^\s"'<>]{1,2000}+)"""
_TAG = re.compile(
    r"</?(br|p|div|li|tr|h[1-6]|hr|blockquote|a|b|i|u|s|em|strong|span|font|img|ul|ol|table|tbody|thead|td|th|sup|sub"
    r"|small|big|center|pre|code|figure|figcaption|noscript|section|article|header|footer|html|body|video|iframe|o:p)"
    # An attribute without a value counts only after one that has one, so that x<a and b>y stays.
    rf"(?:\s{{1,9}}[\w:-]{{1,40}}{_VALUE}(?:\s{{1,9}}[\w:-]{{1,40}}+(?:{_VALUE})?){{0,20}})?\s{{0,9}}/?>",
    re.IGNORECASE | re.ASCII,
)
_BREAKING_TAGS = frozenset(("br", "p", "div", "li", "tr", "hr", "blockquote", *(f"h{level}" for level in range(1, 7))))
_HIDDEN_MARKUP = re.compile(r"<(script|style)\b[^<>]{0,200}>[^<]{0,20000}+</\1>|<!--[^<>]{0,2000}-->", re.IGNORECASE)
_ENTITY = re.compile(r"&(?:[A-Za-z]{2,8}|#[0-9]{1,6}|#[xX][0-9A-Fa-f]{1,5});")


def _erase_tag(tag: re.Match[str]) -> str:
    before, after = tag.string[tag.start() - 1 : tag.start()], tag.string[tag.end() : tag.end() + 1]
    # a<b>c is a comparison, unless the tag is closed later.
    is_comparison = len(tag[0]) == 3 and (before + after).isascii() and before.isalnum() and after.isalnum()
    if is_comparison and f"</{tag[1]}>" not in tag.string[tag.end() : tag.end() + 2000]:
        return tag[0]
    return "\n" if tag[1].lower() in _BREAKING_TAGS else ""


def _decode_entity(entity: re.Match[str]) -> str:
    decoded = html.unescape(entity[0])
    # `unescape` also takes a prefix, and would turn &notes; into ¬es;.
    return entity[0] if len(decoded) > 2 else decoded.replace("\xa0", " ")


def erase_markup(text: str) -> str:
    if "<" in text:
        text = _TAG.sub(_erase_tag, _HIDDEN_MARKUP.sub("", text))
    return _ENTITY.sub(_decode_entity, text)


_INVISIBLE = (
    "\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\u200b\u200c\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\ufffc\ufffd"
)
# A zero-width joiner after an emoji is part of it.
_CONTROL = re.compile(f"[{_INVISIBLE}]|(?<![\u2600-\u2bff\ufe0f\U0001f000-\U0001faff])\u200d")


def erase_invisible(text: str) -> str:
    return _CONTROL.sub("", text)


def _in_gb2312(character: str) -> bool:
    return bool(character.encode("gb2312", errors="ignore"))


@cache
def _simplifier() -> tuple[str, Change]:
    """The characters that show a text to be traditional, and its converter.

    Names in simplified text keep some: 乾 and 於, which GB2312 has, and 暐, whose simplified form it lacks.
    """
    convert = OpenCC("t2s").convert
    characters = list(map(chr, range(0x4E00, 0xA000)))
    pairs = zip(characters, convert("\n".join(characters)).split("\n"), strict=True)
    signs = "".join(old for old, new in pairs if old != new and not _in_gb2312(old) and _in_gb2312(new))
    has_sign = re.compile(f"[{signs}]").search
    # OpenCC would end the text at a NUL.
    return signs, lambda text: "\x00".join(map(convert, text.split("\x00"))) if has_sign(text) else text


_REPOST_CHAIN = re.compile(r"(?://|／／) {0,2}[@＠].*", re.DOTALL)
_REPLY_PREFIX = re.compile(r"^\s{0,9}(?:回复|回覆|[Rr]eply) {0,2}[@＠] ?[^\s:：@]{1,30}(?: {0,2}[:：]| )")
_EMAIL = re.compile(r"(?<![\w.%+-])[\w.%+-]{1,64}+[@＠](?:[A-Za-z0-9-]{1,63}+\.){1,5}[A-Za-z]{2,24}", re.ASCII)
_ADDRESS_CHARS = r"[A-Za-z0-9\-._~:/?#@$&*+=%;!,]"
_LINK = re.compile(
    rf"(?:(?:https?|ftp)://|(?<![A-Za-z0-9@.])(?:www\.(?=[A-Za-z0-9])|(?:[a-z0-9-]{{1,30}}\.){{1,3}}(?:com|cn|org|tv|ly)/))"
    rf"(?:{_ADDRESS_CHARS}{{0,2000}}[A-Za-z0-9/=_-])?"
    r"|_url_|(?<![A-Za-z])alink(?![A-Za-z])",  # The placeholders of Douban and LCCC.
    re.IGNORECASE | re.ASCII,
)
_MARKDOWN_LINK = re.compile(r"!?\[([^\[\]\n]{0,200})\]\(https?://[^\s()]{1,2000}\)")
# Digits on either side make it part of a longer number, and a unit after it makes it an amount.
_NUMBER_START, _NUMBER_END = r"(?<!\d)(?<!\d[.．])", r"(?!\d|[元块亿吨]|[万千]元|[美日欧港]元|人民币|公里)"
_BIRTH_DATE = r"\d\d(?:[0０][1-9１-９]|[1１][0-2０-２])[0-3０-３]\d"
_IDENTITY_NUMBER = re.compile(
    rf"{_NUMBER_START}[1-8１-８]\d{{5}}"
    rf"(?:[ -]?(?:19|20|１９|２０){_BIRTH_DATE}[ -]?\d{{3}}[\dXxＸ]|{_BIRTH_DATE}\d{{3}}){_NUMBER_END}"
)
_PHONE = re.compile(
    rf"{_NUMBER_START}(?:(?:(?:\+|00)?86[ -]?)?[1１][3-9３-９]\d(?:[ .－-]?\d{{4}}){{2}}"
    rf"|(?:[0０][1-9１-９]\d{{1,2}}[ －—-]|[0０](?=\d{{10}})[1-9１-９]\d{{1,2}}|[(（][0０]\d{{2,3}}[)）] ?)"
    rf"[1-9１-９]\d{{2,3}}[ -]?\d{{4}}"
    rf"|[48]00[ -]\d{{3,4}}[ -]\d{{3,4}}|400\d{{7}}(?<!0000)){_NUMBER_END}"
)
_MENTION = re.compile(
    r"(?<![A-Za-z0-9])[@＠](?![你他她它了]|我[^\w]|我$|我[一们的就吧啊呀哦]|一下|符号|\d{1,4}(?![\dA-Za-z_]))(?:"
    r"[\w·-]{1,30}+(?:[:：] ?| |(?=[@＠]))"  # A space, a colon or the next mention ends a name for certain.
    r"|(?<=\W[@＠])[\w·-]{1,15}+$"  # So does the end of the turn, if the mention stands apart.
    rf"|[{HAN}]{{0,4}}+[A-Za-z0-9_-]{{0,20}}+(?<![@＠])(?=[，。！？,!?～~]|$)"  # Otherwise only a short name is safe,
    rf"|(?=[A-Za-z]{{1,29}}[\d_])[A-Za-z0-9_-]{{2,30}}+(?=[{HAN}]))"  # or one that is plainly a handle.
)
# C#, 3#楼 and #1 are not the ends of a tag.
_TOPIC_TAG = re.compile(
    r"(?<![A-Za-z#＃])(?<!\d(?=[#＃][楼栋线号门]))[#＃](?! |\d{1,3}[\W和与跟到比])"
    r"([^#＃\n，。]{1,40})"
    r"(?<! )(?<!(?<![A-Za-z])[A-G])[#＃](?![0-9A-Fa-f]{6}(?![0-9A-Za-z]))"
)
_EMOTICON = re.compile(
    rf"(?<![A-Za-z_](?=\[.\]))\[(?:[A-Za-z]{{0,4}}[{HAN}]{{1,4}}R?|doge(?:脸|_金箍)?|good|ok|no|haha|cry|lol|omg|emm|smile|rose|heart"
    r"|love|wow|yeah|666|笑cry|打call|允悲|[Ee]moji|[Ff]acepalm)\](?!\()",
    re.IGNORECASE,
)
_CODE = re.compile(r"(```(?s:.{0,20000}?)```|`[^`\n]{1,200}`)")
_ODD_SPACES = "\t\r\xa0\u2000-\u200a\u2028\u2029\u3000"
_SPACE_RUN = re.compile(rf"(?<=\S)[ {_ODD_SPACES}]++")


def _erase_links(text: str) -> str:
    return _LINK.sub("", _MARKDOWN_LINK.sub(r"\1", text))


def _erase_topic_tag(tag: re.Match[str]) -> str:
    before, after = tag.string[tag.start() - 1 : tag.start()], tag.string[tag.end() : tag.end() + 1]
    # In 我觉得#这部片#很好看, the words belong to the sentence.
    return tag[1] if before.isalnum() and after.isalnum() else ""


def tidy_whitespace(text: str) -> str:
    """Indentation stays, since it means something in code and lists."""
    lines = [_SPACE_RUN.sub(" ", line.rstrip()) for line in re.split("\r\n|[\n\r\u2028\u2029]", text.strip())]
    return lines[0] if len(lines) == 1 else re.sub("\n{3,}", "\n\n", "\n".join(lines))


def repeat_collapser(rule: Repeat) -> Change:
    pattern = re.compile(rf"(.{{1,{MAX_PHRASE_CHARS}}}?)\1{{{rule.max_times},}}+", re.DOTALL)
    part_of_number = re.compile(r"[ -~]*\d[ -~]*|\d+|\s+|[零〇]")
    within_hex = re.compile(r"(?:0[xX]|#)[0-9A-Fa-f]*$")

    def collapse(run: re.Match[str]) -> str:
        is_hex = run[1].isascii() and within_hex.search(run.string, max(0, run.start() - 64), run.start())
        return run[0] if is_hex or part_of_number.fullmatch(run[1]) else run[1] * rule.keep

    change = _outside_code(partial(pattern.sub, collapse))
    return lambda text: change(text) if len(text) - len(set(text)) >= rule.max_times else text


def _outside_code(change: Change) -> Change:
    """What stands between backticks is quoted on purpose, whatever it looks like."""

    def sparing_code(text: str) -> str:
        if "`" not in text:
            return change(text)
        return "".join(part if index % 2 else change(part) for index, part in enumerate(_CODE.split(text)))

    return sparing_code


def _replacing(pattern: re.Pattern[str], replacement: str = "") -> Change:
    return partial(pattern.sub, replacement.replace("\\", r"\\"))


def maskers(rules: Rules) -> list[Eraser]:
    defaults = (
        ("email", "@＠", _EMAIL, "<邮箱>"),
        ("identity_number", r"\d", _IDENTITY_NUMBER, "<证件号>"),
        ("phone", r"\d", _PHONE, "<电话>"),
    )
    return [
        Eraser(name, needs, _replacing(pattern, mask if (own := getattr(rules, name).mask) is None else own))
        for name, needs, pattern, mask in defaults
        if getattr(rules, name).enabled
    ]


def erasers(rules: Rules) -> list[Eraser]:
    """The enabled ones, in the order in which they run."""
    signs, simplify = _simplifier() if rules.traditional.enabled else ("", str)
    ordered = [
        Eraser("markup", "<&", _outside_code(erase_markup)),
        Eraser("control_character", _INVISIBLE + "\u200d", erase_invisible),
        Eraser("traditional", signs, simplify),
        Eraser("repost_chain", "@＠", _replacing(_REPOST_CHAIN), for_prose=False),
        Eraser("reply_prefix", "@＠", _replacing(_REPLY_PREFIX), for_prose=False),
        Eraser("link", "/._kK", _outside_code(_erase_links)),
        *maskers(rules),
        Eraser("mention", "@＠", _outside_code(_replacing(_MENTION)), for_prose=False),
        Eraser("topic_tag", "#＃", _outside_code(partial(_TOPIC_TAG.sub, _erase_topic_tag)), for_prose=False),
        Eraser("emoticon", r"\[", _outside_code(_replacing(_EMOTICON)), for_prose=False),
        Eraser("whitespace", r"\s", tidy_whitespace),
    ]
    return [eraser for eraser in ordered if getattr(rules, eraser.name).enabled]
