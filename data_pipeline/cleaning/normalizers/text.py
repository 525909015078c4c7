"""Rules that change a text: they erase noise, mask personal data, or tidy. Every repeat in a pattern is bounded."""

import html
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import regex
from opencc import OpenCC

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Batch, Flags
from pangu_dialogue.data_pipeline.cleaning.normalizers import masking
from pangu_dialogue.data_pipeline.cleaning.rules import Mask, Patterns, Repeat, Rules
from pangu_dialogue.data_pipeline.readers.spacing import HAN
from pangu_dialogue.errors import ConfigError

Change = Callable[[str], str]
_MAX_PHRASE_CHARS = 20
_PATTERN_SECONDS = 10.0
_ANY_CHARACTER = r"\s\S"


class Eraser(NamedTuple):
    """`needs` is a character class. A text with none of it cannot match, which spares most turns every pattern.

    Where many turns have one, `fast_check` says more closely which turns of a batch might change.
    """

    name: str
    needs: str
    change: Change
    for_prose: bool = True
    fast_check: Callable[[Batch], Flags] | None = None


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


def _erase_markup(text: str) -> str:
    if "<" in text:
        text = _TAG.sub(_erase_tag, _HIDDEN_MARKUP.sub("", text))
    return _ENTITY.sub(_decode_entity, text)


_BREAK_TAG = re.compile(r"<br ?/?>", re.IGNORECASE)
_BREAKS_AFTER_SENTENCE = re.compile(r"(?<=[。！？；…])(?:<br ?/?>){1,9}(?![，。、]|$)", re.IGNORECASE)
_ABOUT_MARKUP = re.compile(r"<[A-Za-z/!]|html|标签|换行|代码", re.IGNORECASE)


def _restore_line_breaks(text: str) -> str:
    """Only where the tag plainly is what is left of a web page, and is not what the text is about."""
    restored = _BREAKS_AFTER_SENTENCE.sub(lambda tags: _BREAK_TAG.sub("\n", tags[0]), text)
    return text if restored == text or _ABOUT_MARKUP.search(_BREAK_TAG.sub("", text)) else restored


# Joiners are part of emoji, and of the spelling of Uyghur, Mongolian and the scripts of India.
_CONTROL = re.compile(
    f"[{masking.INVISIBLE}]|(?<![\u0600-\u0dff\u1800-\u18af])"
    "(?:\u200c|(?<![\u2600-\u2bff\ufe0f\U0001f000-\U0001faff])\u200d)"
)


def _in_gb2312(character: str) -> bool:
    return bool(character.encode("gb2312", errors="ignore"))


def _converted(config: str) -> list[tuple[str, str]]:
    """Each character that OpenCC changes, with what it becomes."""
    characters = list(map(chr, range(0x4E00, 0xA000)))
    pairs = zip(characters, OpenCC(config).convert("\n".join(characters)).split("\n"), strict=True)
    return [(old, new) for old, new in pairs if old != new]


@cache
def _simplifier() -> tuple[str, Change]:
    """The characters that show a text to be traditional, and its converter.

    Names in simplified text keep some: 乾 and 於, which GB2312 has, and 暐, whose simplified form it lacks.
    """
    convert = OpenCC("t2s").convert
    signs = "".join(old for old, new in _converted("t2s") if not _in_gb2312(old) and _in_gb2312(new))
    has_sign = re.compile(f"[{signs}]").search
    # OpenCC would end the text at a NUL.
    return signs, lambda text: "\x00".join(map(convert, text.split("\x00"))) if has_sign(text) else text


@cache
def _other_script() -> re.Pattern[str]:
    simplified = "".join(old for old, _ in _converted("s2t") if _in_gb2312(old) and not old.encode("big5", "ignore"))
    return re.compile(f"[{simplified}\u3041-\u3096\u30a1-\u30fa]")


def mixes_scripts(texts: Sequence[str]) -> bool:
    """Traditional characters beside simplified ones or Japanese are there on purpose: 龙的繁体是龍."""
    _, simplify = _simplifier()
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
_CODE = re.compile(r"(```(?s:.{0,20000}?)```|`[^`\n]{1,200}`)")
_ODD_SPACES = "\t\r\xa0\u2000-\u200a\u2028\u2029\u3000"
_SPACE_RUN = re.compile(rf"(?<=\S)[ {_ODD_SPACES}]++")


def _erase_links(text: str) -> str:
    return _LINK.sub("", _MARKDOWN_LINK.sub(r"\1", text))


def _erase_topic_tag(tag: re.Match[str]) -> str:
    before, after = tag.string[tag.start() - 1 : tag.start()], tag.string[tag.end() : tag.end() + 1]
    # In 我觉得#这部片#很好看, the words belong to the sentence.
    return tag[1] if before.isalnum() and after.isalnum() else ""


def _tidy_whitespace(text: str) -> str:
    """Indentation stays, since it means something in code and lists."""
    lines = [_SPACE_RUN.sub(" ", line.rstrip()) for line in re.split("\r\n|[\n\r\u2028\u2029]", text.strip())]
    return lines[0] if len(lines) == 1 else re.sub("\n{3,}", "\n\n", "\n".join(lines))


def _trim(text: str) -> str:
    """The first line of several keeps its indentation, as the others do."""
    text = text.replace("\r\n", "\n").rstrip()
    trimmed = text.lstrip()
    return text[text.rfind("\n", 0, len(text) - len(trimmed)) + 1 :] if "\n" in trimmed else trimmed


def _may_repeat(batch: Batch, max_times: int) -> Flags:
    """In a stretch that repeats too often, several codes in a row equal those one phrase further on."""
    codes = batch.codes
    found = np.zeros(len(codes), dtype=bool)
    for period in range(1, _MAX_PHRASE_CHARS + 1):
        matches, covered, wanted = codes[period:] == codes[:-period], 1, max_times * period
        while covered < wanted and matches.any():
            step = min(covered, wanted - covered)
            matches, covered = matches[step:] & matches[:-step], covered + step
        found[: len(matches)] |= matches
    return batch.turns_with(found)


def _repeat_collapser(rule: Repeat) -> Change:
    pattern = re.compile(rf"(.{{1,{_MAX_PHRASE_CHARS}}}?)\1{{{rule.max_times},}}+", re.DOTALL)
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


def _erasing(pattern: re.Pattern[str]) -> Change:
    return partial(pattern.sub, "")


def _has_long_number(batch: Batch) -> Flags:
    return batch.count_by_turn(batch.matching(r"\d")) >= masking.MIN_DIGITS


def pattern_masker(rule: Patterns) -> Change:
    compiled = [(regex.compile(pattern), mask) for pattern, mask in rule.masks if rule.enabled]

    def replace(mask: str, found: re.Match[str]) -> str:
        # A pattern that goes by what stands before it would find its own mask there.
        is_masked = mask and found.string.startswith(mask, found.start())
        return mask if found[0] and not is_masked else found[0]

    def mask_all(text: str) -> str:
        for pattern, mask in compiled:
            try:
                text = pattern.sub(partial(replace, mask), text, timeout=_PATTERN_SECONDS)
            except TimeoutError:
                raise ConfigError(
                    f"patterns: {pattern.pattern} took over {_PATTERN_SECONDS:g} seconds on one text. "
                    "Rewrite it in the rules file without a repeat of something that can match in several ways."
                ) from None
        return text

    return mask_all


def _masker(
    rule: Mask, pattern: re.Pattern[str], mask: str, is_private: Callable[[re.Match[str]], bool], plain: Change
) -> Change:
    allowed = set(map(plain, rule.allow))

    def is_allowed(text: str) -> bool:
        # An entry such as @example.com allows a whole domain.
        return bool(allowed) and not allowed.isdisjoint((plain(text), "@" + plain(text).partition("@")[2]))

    own_mask = mask if rule.mask is None else rule.mask
    return masking.masker(pattern, own_mask, lambda found: is_private(found) and not is_allowed(found[0]))


def maskers(rules: Rules) -> list[Eraser]:
    is_email = partial(masking.is_private_email, business=rules.email.business)
    is_phone = partial(masking.is_private_phone, business=rules.phone.business)
    email = _masker(rules.email, masking.EMAIL, masking.EMAIL_MASK, is_email, str.lower)
    phone = _masker(rules.phone, masking.PHONE, masking.PHONE_MASK, is_phone, masking.plain_number)
    loose = _masker(
        rules.phone, masking.LOOSE_PHONE, masking.PHONE_MASK, masking.is_called_a_phone, masking.plain_number
    )
    identity = _masker(
        rules.identity_number,
        masking.IDENTITY_NUMBER,
        masking.IDENTITY_MASK,
        masking.is_identity_number,
        masking.plain_number,
    )
    ordered = [
        *([Eraser("patterns", _ANY_CHARACTER, pattern_masker(rules.patterns))] if rules.patterns.masks else []),
        Eraser("email", "@＠", email),
        Eraser("identity_number", r"\d", identity, fast_check=_has_long_number),
        Eraser("phone", r"\d", lambda text: loose(phone(text)), fast_check=_has_long_number),
    ]
    return [eraser for eraser in ordered if getattr(rules, eraser.name).enabled]


def report_masker(rules: Rules) -> Change:
    """Reports travel with the corpus, so they are masked whatever the rules, and by the user's patterns too."""
    mask_own = pattern_masker(rules.patterns)
    if not rules.patterns.masks:
        return masking.mask_personal_data
    return lambda text: masking.mask_personal_data(mask_own(text))


def erasers(rules: Rules) -> list[Eraser]:
    """The enabled ones, in the order in which they run."""
    signs, simplify = _simplifier() if rules.traditional.enabled else ("", str)
    may_repeat = partial(_may_repeat, max_times=rules.repeat.max_times)
    ordered = [
        Eraser("markup", "<&", _outside_code(_erase_markup)),
        Eraser("line_break", "<", _outside_code(_restore_line_breaks)),
        Eraser("control_character", masking.INVISIBLE + "\u200c\u200d", _erasing(_CONTROL)),
        Eraser("traditional", signs, simplify),
        Eraser("repost_chain", "@＠", _erasing(_REPOST_CHAIN), for_prose=False),
        Eraser("reply_prefix", "@＠", _erasing(REPLY_PREFIX), for_prose=False),
        Eraser("link", "/_wWkK", _outside_code(_erase_links)),
        *maskers(rules),
        Eraser("mention", "@＠", _outside_code(_erasing(_MENTION)), for_prose=False),
        Eraser("topic_tag", "#＃", _outside_code(partial(_TOPIC_TAG.sub, _erase_topic_tag)), for_prose=False),
        Eraser("emoticon", r"\[", _outside_code(_erasing(_EMOTICON)), for_prose=False),
        Eraser("whitespace", r"\s", _tidy_whitespace),
        Eraser("trim", r"\s", _trim),
        Eraser("repeat", _ANY_CHARACTER, _repeat_collapser(rules.repeat), fast_check=may_repeat),
    ]
    return [eraser for eraser in ordered if getattr(rules, eraser.name).enabled]
