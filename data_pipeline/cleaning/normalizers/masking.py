"""Find phone numbers, identity numbers and e-mail addresses, and tell a person's from a company's or from an order's.

Every repeat in a pattern is bounded, so no text can make a search slow.
"""

import html
import re
import unicodedata
from collections.abc import Callable

from pangu_dialogue.data_pipeline.readers.spacing import HAN

EMAIL_MASK, IDENTITY_MASK, PHONE_MASK = "<邮箱>", "<证件号>", "<电话>"
# No phone or identity number is shorter.
MIN_DIGITS = 10
INVISIBLE = "\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\xad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff\ufffc\ufffd"

# The patterns below see a text in which full-width forms, wide spaces and dashes are ASCII, at the same places.
_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | str.maketrans(
    "\t\xa0\u2002\u2003\u2009\u202f\u3000\u2010\u2011\u2012\u2013\u2014\u2212", " " * 7 + "-" * 6
)

EMAIL = re.compile(r"(?<![\w.%+-])([\w.%+-]{1,64}+)@(?:[A-Za-z0-9-]{1,63}+\.){1,5}[A-Za-z]{2,24}", re.ASCII)
_DEPARTMENT = re.compile(
    r"(?:support|service|services|help|helpdesk|kefu|kf|cs|customer|customerservice|care|shouhou|tousu|info|contact"
    r"|hello|sales|marketing|business|bd|hr|jobs?|careers|zhaopin|admin|office|feedback|privacy|legal|security|abuse"
    r"|billing|invoice|fapiao|finance|orders?|refunds?|returns|press|tech|no-?reply|git|root)(?:[._-](?:cn|china|team))?",
    re.IGNORECASE,
)
_PLACEHOLDER_OR_IMAGE = re.compile(r"(?:your[._-]?(?:e?mail|name)|email|x{3,})@.*|.*@\dx\.(?:png|jpe?g|webp|gif|svg)")

_BIRTH_DATE = r"\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"
# Digits on either side would make it part of a longer number.
IDENTITY_NUMBER = re.compile(
    r"(?<!\d)(?:\d{6}(?:(?:[ -]{0,3}\d{4}){2}[ -]{0,3}\d{3}[\dXx]|[ -]?\d{6}[ -]?\d{3})|(?:\d{4}[ -]){4}\d[\dXx])(?!\d)"
)
_PROVINCE = r"(?:1[1-5]|2[1-3]|3[1-7]|4[1-6]|5[0-4]|6[1-5]|71|8[1-3])"
_IDENTITY_SHAPE = re.compile(rf"{_PROVINCE}\d{{4}}(?:(?:19|20){_BIRTH_DATE}\d{{3}}[\dx]|{_BIRTH_DATE}\d{{3}})")
# A later date in a number with a wrong check digit is more likely an order's than a birthday.
_LAST_LIKELY_BIRTH_YEAR = 2009

_GAP = "(?:[ .-]|&nbsp;|</?[a-z]{1,6}>)"
PHONE = re.compile(
    r"(?<!\d)(?:(?P<mobile>(?:(?:\+|00)?86[ -]?|0)?1(?:[3-9]\d"
    rf"(?:(?:{_GAP}{{0,3}}\d{{4}}){{2}}|\d[ -]\d{{3}}[ -]\d{{4}}|\d[ -]\d{{4}}[ -]\d{{3}})| [3-9](?: \d){{9}}))"
    r"|(?P<landline>(?:0[1-9]\d{1,2}[ -]|0(?=\d{10})[1-9]\d{1,2}|\(0\d{2,3}\) ?)[1-9]\d{2,3}[ -]?\d{4})"
    r"|[48]00[ -]\d{3,4}[ -]\d{3,4}|400\d{7}(?<!0000))(?!\d)"
)
# Grouped in any way, mistyped or foreign. Only a label tells this from a row of other numbers.
LOOSE_PHONE = re.compile(r"(?<!\d)(?:1[ -]?[3-9]|\+\d\d|09)(?:[ ._/-]?\d){8,11}(?!\d)")
# 手机 alone may be a product, followed by its prices.
_OWN_PHONE_LABEL = re.compile(r"(?:手[机機][号號]|我的?(?:手[机機]|[电電][话話])[号號]?)[码碼]?[是为為 :]{0,3}\Z")

_CLAUSE_CHARS = 24
# An earlier number or its mask ends a clause too: the words before it were about that one.
_CLAUSE_END = re.compile(r"[。,!?;>]|(?<!:)\n|\d{7}")
# A label is about the whole of a list.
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
# 下单号码 is the phone from which an order was placed, and 名单号码 is one on a list.
_OTHER_LABEL = re.compile(
    r"(?:(?:(?<![下名])[单單]|流水|[编編货貨型书学工群]|序列|交易|发票|合同|批次?|快递|物流)[号號][码碼]?|[订訂运運工][单單]"
    r"|(?:[条條编編序][形列]?|验证|取件)[码碼]|(?:订单|商品) ?id|时间戳|金额|总额|总计|共计|等于|[¥￥$]"
    r"|\b(?:orders?|item|sku|sn|isbn|imei|sf|yt|jd|jt|zto?|sto|ems|po)(?:[ _]?(?:id|no\.?|number))?)"
    r"(?:(?:就|应该|好像)?[是为為]|[ \n:#=/“\"「【(]){0,4}\Z",
    re.IGNORECASE | re.ASCII,
)
# A unit of one character may start a name or a word instead, as in 米先生 or 元旦. Others need a round number.
_UNIT = re.compile(
    rf" ?(?:[元块亿吨米](?:[的整]|左右|(?![{HAN}]))|[万千美日欧港]元|人民币|公[里斤]|千[米克]|[平立]方|光年|字节"
    r"|(?:bytes?|km|kg|rmb|cny|usd)\b)|(?<=00000) ?[元块亿吨米个次人年秒条件倍万克股台]|(?<=0{9})|\.\d\d?(?![\d.])",
    re.IGNORECASE | re.ASCII,
)
_DECIMAL_POINT = re.compile(r"(?<=\d\.)")
# After one of these, 2.13900139000 is an item and no fraction.
_LIST_OF_PHONES = re.compile(rf"{_PHONE_WORD.pattern}|\d{{11}}[ ,、]?\d{{0,2}}\.\Z", re.IGNORECASE)
# A hash or a UUID can hold eleven digits in a row by chance.
_HASH = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|[\da-f]{24,200}", re.IGNORECASE)
_HASH_CHARS = 64


def plain_number(text: str) -> str:
    """Its digits, in ASCII and without a country code."""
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
    return any(each.start() <= start and end <= each.end() for each in hashes)


def is_private_email(found: re.Match[str], *, business: bool = False) -> bool:
    """With `business`, a department's address counts too."""
    return not _PLACEHOLDER_OR_IMAGE.fullmatch(found[0]) and (business or not _DEPARTMENT.fullmatch(found[1]))


def is_private_phone(found: re.Match[str], *, business: bool = False) -> bool:
    """A mobile number, or a landline that is said to be somebody's own. With `business`, any landline or hotline."""
    before, after = _clause_around(found)
    if not (found["mobile"] or business or (found["landline"] and _HOME_WORD.search(before))):
        return False
    if _OTHER_LABEL.search(before):
        return bool(_PHONE_OR.search(before) or _IS_A_PHONE.match(after))
    return bool(_PHONE_WORD.search(before)) or not _is_amount(found)


def is_called_a_phone(found: re.Match[str]) -> bool:
    return bool(_OWN_PHONE_LABEL.search(_before(found)))


def is_identity_number(found: re.Match[str]) -> bool:
    """A mistyped one gives away as much as a right one, so a wrong check digit alone does not clear a number."""
    number, (before, _) = plain_number(found[0]), _clause_around(found)
    has_shape = _has_identity_shape(found)
    if has_shape and _has_right_check_digit(number):
        return True
    if _OTHER_LABEL.search(_IDENTITY_LABEL.sub("", before)) or _is_amount(found):
        return False
    is_likely = has_shape and (len(number) == 15 or int(number[6:10]) <= _LAST_LIKELY_BIRTH_YEAR)
    return is_likely or bool(_IDENTITY_LABEL.search(before))


def _has_identity_shape(found: re.Match[str]) -> bool:
    return bool(_IDENTITY_SHAPE.fullmatch(plain_number(found[0])))


def _has_right_check_digit(number: str) -> bool:
    """ISO 7064 MOD 11-2, as GB 11643 prescribes."""
    weighted = ((10 if digit == "x" else int(digit)) * 2**place for place, digit in enumerate(reversed(number)))
    return len(number) == 18 and sum(weighted) % 11 == 1


def masker(pattern: re.Pattern[str], mask: str, is_private: Callable[[re.Match[str]], bool]) -> Callable[[str], str]:
    def mask_all(text: str) -> str:
        parts, end = [], 0
        for found in pattern.finditer(text.translate(_TO_ASCII)):
            if is_private(found) and not _is_in_a_hash(found):
                parts += [text[end : found.start()], mask]
                end = found.end()
        return "".join([*parts, text[end:]])

    return mask_all


_MAY_BE_PERSONAL = re.compile(rf"[@＠]|&#|&commat;|\d(?:\D{{0,40}}+\d){{{MIN_DIGITS - 1}}}")
_DISGUISE = re.compile(rf"[{INVISIBLE}\u200c\u200d]|<!--[^<>]{{0,200}}-->|</?[A-Za-z][^<>]{{0,200}}>")
_STRICT_MASKERS = (
    masker(EMAIL, EMAIL_MASK, lambda _: True),
    masker(IDENTITY_NUMBER, IDENTITY_MASK, lambda found: _has_identity_shape(found) or is_identity_number(found)),
    masker(PHONE, PHONE_MASK, lambda found: bool(found["mobile"] or found["landline"])),
    masker(LOOSE_PHONE, PHONE_MASK, is_called_a_phone),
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
