"""Mask personal data: phone numbers, identity numbers, e-mail addresses and the user's own patterns.

The words around a match decide whether it is personal. An order number or a company hotline is left alone.
Every repeat in a pattern is bounded, so no input makes a search slow.
"""

import html
import re
import unicodedata
from collections.abc import Callable
from functools import partial

import regex

from pangu_dialogue.data_pipeline.cleaning.rules import ContactMask, Mask, Patterns, Rules
from pangu_dialogue.data_pipeline.readers.spacing import HAN
from pangu_dialogue.errors import ConfigError

Transform = Callable[[str], str]
_MatchTest = Callable[[re.Match[str]], bool]
_PATTERN_SECONDS = 10.0
_EMAIL_MASK, _IDENTITY_MASK, _PHONE_MASK = "<邮箱>", "<证件号>", "<电话>"
# No phone or identity number is shorter.
MIN_DIGITS = 10
INVISIBLE = "\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\ufffc\ufffd"

# Before matching, full-width forms, wide spaces and dashes are mapped to ASCII one for one, so positions do not shift.
_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | str.maketrans(
    "\t\xa0\u2002\u2003\u2009\u202f\u3000\u2010\u2011\u2012\u2013\u2014\u2212", " " * 7 + "-" * 6
)

_EMAIL = re.compile(r"(?<![\w.%+-])([\w.%+-]{1,64}+)@(?:[A-Za-z0-9-]{1,63}+\.){1,5}[A-Za-z]{2,24}", re.ASCII)
_DEPARTMENT = re.compile(
    r"(?:support|service|services|help|helpdesk|kefu|kf|cs|customer|customerservice|care|shouhou|tousu|info|contact"
    r"|hello|sales|marketing|business|bd|hr|jobs?|careers|zhaopin|admin|office|feedback|privacy|legal|security|abuse"
    r"|billing|invoice|fapiao|finance|orders?|refunds?|returns|press|tech|no-?reply|git|root)(?:[._-](?:cn|china|team))?",
    re.IGNORECASE,
)
_PLACEHOLDER_OR_IMAGE = re.compile(r"(?:your[._-]?(?:e?mail|name)|email|x{3,})@.*|.*@\dx\.(?:png|jpe?g|webp|gif|svg)")

_BIRTH_DATE = r"\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
# Digits on either side would make it part of a longer number.
_IDENTITY_NUMBER = re.compile(
    r"(?<!\d)(?:\d{6}(?:(?:[ -]{0,3}\d{4}){2}[ -]{0,3}\d{3}[\dXx]|[ -]?\d{6}[ -]?\d{3})|(?:\d{4}[ -]){4}\d[\dXx])(?!\d)"
)
_PROVINCE = r"(?:1[1-5]|2[1-3]|3[1-7]|4[1-6]|5[0-4]|6[1-5]|71|8[1-3])"
_IDENTITY_SHAPE = re.compile(rf"{_PROVINCE}\d{{4}}(?:(?:19|20){_BIRTH_DATE}\d{{3}}[\dx]|{_BIRTH_DATE}\d{{3}})")
# If the check digit is wrong and the date is later than this, the number is more likely an order number.
_LAST_LIKELY_BIRTH_YEAR = 2009

_GAP = "(?:[ .-]|&nbsp;|</?[a-z]{1,6}>)"
_PHONE = re.compile(
    r"(?<!\d)(?:(?P<mobile>(?:(?:\+|00)?86[ -]?|0)?1(?:[3-9]\d"
    rf"(?:(?:{_GAP}{{0,3}}\d{{4}}){{2}}|\d[ -]\d{{3}}[ -]\d{{4}}|\d[ -]\d{{4}}[ -]\d{{3}})| [3-9](?: \d){{9}}))"
    r"|(?P<landline>(?:0[1-9]\d{1,2}[ -]|0(?=\d{10})[1-9]\d{1,2}|\(0\d{2,3}\) ?)[1-9]\d{2,3}[ -]?\d{4})"
    r"|[48]00[ -]\d{3,4}[ -]\d{3,4}|400\d{7}(?<!0000))(?!\d)"
)
# A phone number that is oddly grouped, mistyped or foreign. This matches much else, so it needs a label before it.
_LOOSE_PHONE = re.compile(r"(?<!\d)(?:1[ -]?[3-9]|\+\d\d|09)(?:[ ._/-]?\d){8,11}(?!\d)")
# 手机 alone is not such a label: it may name a product, followed by its prices.
_OWN_PHONE_LABEL = re.compile(r"(?:手[机機][号號]|我的?(?:手[机機]|[电電][话話])[号號]?)[码碼]?[是为為 :]{0,3}\Z")

_CLAUSE_CHARS = 24
# An earlier number or its mask ends a clause too: the words before it were about that one.
_CLAUSE_END = re.compile(r"[。,!?;>]|(?<!:)\n|\d{7}")
# A label before a list of numbers applies to all of them, so the earlier items are skipped.
_EARLIER_ITEMS = re.compile(r"(?:\d{11,18}[、和]){1,9}\Z")
_LIST_CHARS = 120
_PHONE_WORD = re.compile(
    r"手[机機]|[电電][话話]|[致来回]电|[拨撥打]|联系|聯[繫絡]|微信|phone|tel|mobile", re.IGNORECASE
)
_PHONE_OR = re.compile(r"(?:手[机機]|[电電][话話])[号號]?[码碼]?(?:或者?|[/、和查搜])")
_IS_A_PHONE = re.compile(r" ?[就也]?是.{0,6}(?:手[机機]|[电電][话話])")
_IDENTITY_LABEL = re.compile(r"(?:身[份分][证證]|[证證]件)(?:[编編][号號])?")
_HOME_WORD = re.compile(
    r"(?<![你您])家[里裡中庭]|我家|住宅|宅电|本人|[打给找系][我他她](?![们們])|我的?(?:电话|座机|固话|号码|联系)"
)
# Labels of numbers that are not personal. 下单号码 and 名单号码 are excluded, since both mean a phone number.
_OTHER_LABEL = re.compile(
    r"(?:(?:(?<![下名])[单單]|流水|[编編货貨型书学工群]|序列|交易|发票|合同|批次?|快递|物流)[号號][码碼]?|[订訂运運工][单單]"
    r"|(?:[条條编編序][形列]?|验证|取件)[码碼]|(?:订单|商品) ?id|时间戳|金额|总额|总计|共计|等于|[¥￥$]"
    r"|\b(?:orders?|item|sku|sn|isbn|imei|sf|yt|jd|jt|zto?|sto|ems|po)(?:[ _]?(?:id|no\.?|number))?)"
    r"(?:(?:就|应该|好像)?[是为為]|[ \n:#=/“\"「【(]){0,4}\Z",
    re.IGNORECASE | re.ASCII,
)
# A unit after a number marks it as an amount. A one-character unit may also start a name or a word (米先生, 元旦),
# so it counts only if no Chinese word continues it, or if the number is round.
_UNIT = re.compile(
    rf" ?(?:[元块亿吨米](?:[的整]|左右|(?![{HAN}]))|[万千美日欧港]元|人民币|公[里斤]|千[米克]|[平立]方|光年|字节"
    r"|(?:bytes?|km|kg|rmb|cny|usd)\b)|(?<=00000) ?[元块亿吨米个次人年秒条件倍万克股台]|(?<=0{9})|\.\d\d?(?![\d.])",
    re.IGNORECASE | re.ASCII,
)
_DECIMAL_POINT = re.compile(r"(?<=\d\.)")
# After one of these, 2.13900139000 is the second item of a list of phone numbers rather than a decimal fraction.
_LIST_OF_PHONES = re.compile(rf"{_PHONE_WORD.pattern}|\d{{11}}[ ,、]?\d{{0,2}}\.\Z", re.IGNORECASE)
# A hash or a UUID can hold eleven digits in a row by chance.
_HASH = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|[\da-f]{24,200}", re.IGNORECASE)
_HASH_CHARS = 64


def _plain_number(text: str) -> str:
    """The number's digits, in ASCII and without a country code."""
    digits = re.sub(r"[^\dx]", "", unicodedata.normalize("NFKC", text).lower())
    return re.sub(r"^(?:(?:00)?86|0)(?=1\d{10}$)", "", digits)


def _before(found: re.Match[str], chars: int = _CLAUSE_CHARS) -> str:
    return found.string[max(0, found.start() - chars) : found.start()]


def _clause_around(found: re.Match[str]) -> tuple[str, str]:
    before = _EARLIER_ITEMS.sub("", _before(found, _LIST_CHARS))[-_CLAUSE_CHARS:]
    after = found.string[found.end() : found.end() + _CLAUSE_CHARS]
    return _CLAUSE_END.split(before)[-1], _CLAUSE_END.split(after)[0]


def _is_amount(found: re.Match[str]) -> bool:
    is_fraction = _DECIMAL_POINT.match(found.string, found.start()) and not _LIST_OF_PHONES.search(_before(found))
    return bool(is_fraction or _UNIT.match(found.string, found.end()))


def _is_in_a_hash(found: re.Match[str]) -> bool:
    start, end = found.span()
    hashes = _HASH.finditer(found.string, max(0, start - _HASH_CHARS), end + _HASH_CHARS)
    return any(digest.start() <= start and end <= digest.end() for digest in hashes)


def _is_private_email(found: re.Match[str], *, business: bool = False) -> bool:
    """With `business`, a department's address counts too."""
    return not _PLACEHOLDER_OR_IMAGE.fullmatch(found[0]) and (business or not _DEPARTMENT.fullmatch(found[1]))


def _is_private_phone(found: re.Match[str], *, business: bool = False) -> bool:
    """A mobile number, or a landline that is said to be somebody's own. With `business`, any landline or hotline."""
    before, after = _clause_around(found)
    if not (found["mobile"] or business or (found["landline"] and _HOME_WORD.search(before))):
        return False
    if _OTHER_LABEL.search(before):
        return bool(_PHONE_OR.search(before) or _IS_A_PHONE.match(after))
    return bool(_PHONE_WORD.search(before)) or not _is_amount(found)


def _is_called_a_phone(found: re.Match[str]) -> bool:
    return bool(_OWN_PHONE_LABEL.search(_before(found)))


def _is_identity_number(found: re.Match[str]) -> bool:
    """A wrong check digit does not rule a number out, because a mistyped number reveals nearly as much."""
    number, (before, _) = _plain_number(found[0]), _clause_around(found)
    has_shape = _has_identity_shape(found)
    if has_shape and _has_right_check_digit(number):
        return True
    if _OTHER_LABEL.search(_IDENTITY_LABEL.sub("", before)) or _is_amount(found):
        return False
    is_likely = has_shape and (len(number) == 15 or int(number[6:10]) <= _LAST_LIKELY_BIRTH_YEAR)
    return is_likely or bool(_IDENTITY_LABEL.search(before))


def _has_identity_shape(found: re.Match[str]) -> bool:
    return bool(_IDENTITY_SHAPE.fullmatch(_plain_number(found[0])))


def _has_right_check_digit(number: str) -> bool:
    """ISO 7064 MOD 11-2, as GB 11643 prescribes."""
    weighted = ((10 if digit == "x" else int(digit)) * 2**place for place, digit in enumerate(reversed(number)))
    return len(number) == 18 and sum(weighted) % 11 == 1


def _masker(pattern: re.Pattern[str], mask: str, is_private: _MatchTest) -> Transform:
    def mask_all(text: str) -> str:
        parts, end = [], 0
        for found in pattern.finditer(text.translate(_TO_ASCII)):
            if is_private(found) and not _is_in_a_hash(found):
                parts += [text[end : found.start()], mask]
                end = found.end()
        return "".join([*parts, text[end:]])

    return mask_all


def _rule_masker(
    rule: Mask, pattern: re.Pattern[str], default_mask: str, is_private: _MatchTest, canonical: Transform
) -> Transform:
    """A masker that follows the rule's `mask` and `allow` settings. Entries of `allow` match in `canonical` form."""
    allowed = set(map(canonical, rule.allow))

    def is_allowed(text: str) -> bool:
        # An entry such as @example.com allows a whole domain.
        return bool(allowed) and not allowed.isdisjoint((canonical(text), "@" + canonical(text).partition("@")[2]))

    mask = default_mask if rule.mask is None else rule.mask
    return _masker(pattern, mask, lambda found: is_private(found) and not is_allowed(found[0]))


def email_masker(rule: ContactMask) -> Transform:
    return _rule_masker(rule, _EMAIL, _EMAIL_MASK, partial(_is_private_email, business=rule.business), str.lower)


def identity_masker(rule: Mask) -> Transform:
    return _rule_masker(rule, _IDENTITY_NUMBER, _IDENTITY_MASK, _is_identity_number, _plain_number)


def phone_masker(rule: ContactMask) -> Transform:
    regular = _rule_masker(rule, _PHONE, _PHONE_MASK, partial(_is_private_phone, business=rule.business), _plain_number)
    loose = _rule_masker(rule, _LOOSE_PHONE, _PHONE_MASK, _is_called_a_phone, _plain_number)
    return lambda text: loose(regular(text))


def pattern_masker(rule: Patterns) -> Transform:
    compiled = [(regex.compile(pattern), mask) for pattern, mask in rule.masks if rule.enabled]

    def replace(mask: str, found: re.Match[str]) -> str:
        # A pattern with a lookbehind can match the mask that it inserted earlier. That mask is left as it is.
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


_MAY_BE_PERSONAL = re.compile(rf"[@＠]|&#|&commat;|\d(?:\D{{0,40}}+\d){{{MIN_DIGITS - 1}}}")
_DISGUISE = re.compile(rf"[{INVISIBLE}\u200c\u200d]|<!--[^<>]{{0,200}}-->|</?[A-Za-z][^<>]{{0,200}}>")
_STRICT_MASKERS = (
    _masker(_EMAIL, _EMAIL_MASK, lambda _: True),
    _masker(_IDENTITY_NUMBER, _IDENTITY_MASK, lambda found: _has_identity_shape(found) or _is_identity_number(found)),
    _masker(_PHONE, _PHONE_MASK, lambda found: bool(found["mobile"] or found["landline"])),
    _masker(_LOOSE_PHONE, _PHONE_MASK, _is_called_a_phone),
)


def _mask_strictly(text: str) -> str:
    for mask in _STRICT_MASKERS:
        text = mask(text)
    return text


def mask_personal_data(text: str) -> str:
    """For logs and reports. It masks whatever has the form of personal data, even if it is called an order number."""
    if not _MAY_BE_PERSONAL.search(text):
        return text
    # Markup or an invisible character inside a number would hide it.
    masked = _mask_strictly(text)
    plain = _DISGUISE.sub("", html.unescape(masked))
    return masked if plain == masked or (revealed := _mask_strictly(plain)) == plain else revealed


def report_masker(rules: Rules) -> Transform:
    """Reports get shared along with the corpus, so they are always masked, with the user's patterns as well."""
    if not rules.patterns.masks:
        return mask_personal_data
    mask_patterns = pattern_masker(rules.patterns)
    return lambda text: mask_personal_data(mask_patterns(text))
