"""Text-to-text functions that remove noise. Every repeat in a pattern is bounded, so no input makes one slow."""

import html
import re
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from opencc import OpenCC

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Batch, Flags
from pangu_dialogue.data_pipeline.cleaning.normalizers.masking import INVISIBLE, Transform
from pangu_dialogue.data_pipeline.cleaning.rules import Repeat
from pangu_dialogue.data_pipeline.readers.spacing import HAN

_MAX_PHRASE_CHARS = 20
_CODE = re.compile(r"(```(?s:.{0,20000}?)```|`[^`\n]{1,200}`)")


def _outside_code(transform: Transform) -> Transform:
    """Make a function skip text between backticks, which is quoted on purpose."""

    def skipping_code(text: str) -> str:
        if "`" not in text:
            return transform(text)
        return "".join(part if index % 2 else transform(part) for index, part in enumerate(_CODE.split(text)))

    return skipping_code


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


def _replace_tag(tag: re.Match[str]) -> str:
    before, after = tag.string[tag.start() - 1 : tag.start()], tag.string[tag.end() : tag.end() + 1]
    # a<b>c is a comparison, unless the tag is closed later.
    is_comparison = len(tag[0]) == 3 and (before + after).isascii() and before.isalnum() and after.isalnum()
    if is_comparison and f"</{tag[1]}>" not in tag.string[tag.end() : tag.end() + 2000]:
        return tag[0]
    return "\n" if tag[1].lower() in _BREAKING_TAGS else ""


def _decode_entity(entity: re.Match[str]) -> str:
    decoded = html.unescape(entity[0])
    # `unescape` also decodes a prefix of the name, and would turn &notes; into ¬es;.
    return entity[0] if len(decoded) > 2 else decoded.replace("\xa0", " ")


@_outside_code
def remove_markup(text: str) -> str:
    if "<" in text:
        text = _TAG.sub(_replace_tag, _HIDDEN_MARKUP.sub("", text))
    return _ENTITY.sub(_decode_entity, text)


_BREAK_TAG = re.compile(r"<br ?/?>", re.IGNORECASE)
_BREAKS_AFTER_SENTENCE = re.compile(r"(?<=[。！？；…])(?:<br ?/?>){1,9}(?![，。、]|$)", re.IGNORECASE)
_ABOUT_MARKUP = re.compile(r"<[A-Za-z/!]|html|标签|换行|代码", re.IGNORECASE)


@_outside_code
def restore_line_breaks(text: str) -> str:
    """Turn a <br> that follows a sentence into a line break, unless the text is about HTML."""
    restored = _BREAKS_AFTER_SENTENCE.sub(lambda tags: _BREAK_TAG.sub("\n", tags[0]), text)
    return text if restored == text or _ABOUT_MARKUP.search(_BREAK_TAG.sub("", text)) else restored


# Joiners are part of emoji, and of the spelling of Uyghur, Mongolian and the scripts of India.
_CONTROL = re.compile(
    f"[{INVISIBLE}]|(?<![\u0600-\u0dff\u1800-\u18af])(?:\u200c|(?<![\u2600-\u2bff\ufe0f\U0001f000-\U0001faff])\u200d)"
)


def remove_control_characters(text: str) -> str:
    return _CONTROL.sub("", text)


def _in_gb2312(character: str) -> bool:
    return bool(character.encode("gb2312", errors="ignore"))


def _converted(config: str) -> list[tuple[str, str]]:
    """Pairs of each character that this OpenCC configuration changes and its replacement."""
    characters = list(map(chr, range(0x4E00, 0xA000)))
    pairs = zip(characters, OpenCC(config).convert("\n".join(characters)).split("\n"), strict=True)
    return [(old, new) for old, new in pairs if old != new]


@cache
def simplifier() -> tuple[str, Transform]:
    """Returns the characters that mark a text as traditional Chinese, and a function that converts such a text.

    Some traditional characters are no evidence, because simplified text uses them in names. These are the ones that
    GB2312 includes (乾, 於), and the ones whose simplified form it lacks (暐).
    """
    convert = OpenCC("t2s").convert
    markers = "".join(old for old, new in _converted("t2s") if not _in_gb2312(old) and _in_gb2312(new))
    has_marker = re.compile(f"[{markers}]").search
    # OpenCC stops at a NUL character, so the parts between them are converted separately.
    return markers, lambda text: "\x00".join(map(convert, text.split("\x00"))) if has_marker(text) else text


@cache
def _other_script() -> re.Pattern[str]:
    simplified = "".join(old for old, _ in _converted("s2t") if _in_gb2312(old) and not old.encode("big5", "ignore"))
    return re.compile(f"[{simplified}\u3041-\u3096\u30a1-\u30fa]")


def mixes_scripts(texts: Sequence[str]) -> bool:
    """Whether traditional characters appear with simplified or Japanese ones. That is deliberate: 龙的繁体是龍."""
    _, simplify = simplifier()
    return any(simplify(text) != text for text in texts) and any(map(_other_script().search, texts))


_REPOST_CHAIN = re.compile(r"(?://|／／) {0,2}[@＠].*", re.DOTALL)
REPLY_PREFIX = re.compile(r"^\s{0,9}(?:回复|回覆|[Rr]eply) {0,2}[@＠] ?[^\s:：@]{1,30}(?: {0,2}[:：]| )")
_ADDRESS_CHARS = r"[A-Za-z0-9\-._~:/?#@$&*+=%;!,]"
_LINK = re.compile(
    rf"(?:(?:https?|ftp)://|(?<![A-Za-z0-9@.])(?:www\.(?=[A-Za-z0-9])|(?:[a-z0-9-]{{1,30}}\.){{1,3}}(?:com|cn|org|tv|ly)/))"
    rf"(?:{_ADDRESS_CHARS}{{0,2000}}[A-Za-z0-9/=_-])?"
    r"|_url_|(?<![A-Za-z])alink(?![A-Za-z])",  # The placeholders of Douban and LCCC.
    re.IGNORECASE | re.ASCII,
)
_MARKDOWN_LINK = re.compile(r"!?\[([^\[\]\n]{0,200})\]\(https?://[^\s()]{1,2000}\)")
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
_ODD_SPACES = "\t\r\xa0\u2000-\u200a\u2028\u2029\u3000"
_SPACE_RUN = re.compile(rf"(?<=\S)[ {_ODD_SPACES}]++")


def remove_repost_chain(text: str) -> str:
    return _REPOST_CHAIN.sub("", text)


def remove_reply_prefix(text: str) -> str:
    return REPLY_PREFIX.sub("", text)


@_outside_code
def remove_mentions(text: str) -> str:
    return _MENTION.sub("", text)


@_outside_code
def remove_emoticons(text: str) -> str:
    return _EMOTICON.sub("", text)


@_outside_code
def remove_links(text: str) -> str:
    return _LINK.sub("", _MARKDOWN_LINK.sub(r"\1", text))


@_outside_code
def remove_topic_tags(text: str) -> str:
    return _TOPIC_TAG.sub(_replace_topic_tag, text)


def _replace_topic_tag(tag: re.Match[str]) -> str:
    before, after = tag.string[tag.start() - 1 : tag.start()], tag.string[tag.end() : tag.end() + 1]
    # In 我觉得#这部片#很好看, the words belong to the sentence.
    return tag[1] if before.isalnum() and after.isalnum() else ""


def collapse_whitespace(text: str) -> str:
    """Collapse runs of spaces and blank lines. Indentation is kept, since it has meaning in code and lists."""
    lines = [_SPACE_RUN.sub(" ", line.rstrip()) for line in re.split("\r\n|[\n\r\u2028\u2029]", text.strip())]
    return lines[0] if len(lines) == 1 else re.sub("\n{3,}", "\n\n", "\n".join(lines))


def trim(text: str) -> str:
    """Strip both ends. In a text of several lines, the first line keeps its indentation like the others."""
    text = text.replace("\r\n", "\n").rstrip()
    trimmed = text.lstrip()
    return text[text.rfind("\n", 0, len(text) - len(trimmed)) + 1 :] if "\n" in trimmed else trimmed


def may_repeat(batch: Batch, max_times: int) -> Flags:
    """Mark the turns in which a phrase may repeat more than `max_times` times.

    If a phrase of `period` characters does, then `max_times * period` characters in a row equal those `period` later.
    """
    codes = batch.codes
    found = np.zeros(len(codes), dtype=bool)
    for period in range(1, _MAX_PHRASE_CHARS + 1):
        matches, covered, wanted = codes[period:] == codes[:-period], 1, max_times * period
        while covered < wanted and matches.any():
            step = min(covered, wanted - covered)
            matches, covered = matches[step:] & matches[:-step], covered + step
        found[: len(matches)] |= matches
    return batch.turns_with(found)


def repeat_collapser(rule: Repeat) -> Transform:
    pattern = re.compile(rf"(.{{1,{_MAX_PHRASE_CHARS}}}?)\1{{{rule.max_times},}}+", re.DOTALL)
    part_of_number = re.compile(r"[ -~]*\d[ -~]*|\d+|\s+|[零〇]")
    within_hex = re.compile(r"(?:0[xX]|#)[0-9A-Fa-f]*$")

    def collapse(run: re.Match[str]) -> str:
        is_hex = run[1].isascii() and within_hex.search(run.string, max(0, run.start() - 64), run.start())
        return run[0] if is_hex or part_of_number.fullmatch(run[1]) else run[1] * rule.keep

    collapse_all = _outside_code(partial(pattern.sub, collapse))
    return lambda text: collapse_all(text) if len(text) - len(set(text)) >= rule.max_times else text
