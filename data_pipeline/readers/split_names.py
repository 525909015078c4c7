"""Work out the split (train, valid or test) from the name of a file, a folder, a sheet or a JSON key.

The same words also name topics, as in `driving_test_chats.json`, so the other words in the name count too.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from pangu_dialogue.console import warn_once
from pangu_dialogue.data_pipeline.records import TEST, TRAIN, VALID

_CHINESE_STEMS = {
    **dict.fromkeys(("训练", "訓練"), TRAIN),
    **dict.fromkeys(("验证", "驗證", "开发", "開發"), VALID),
    **dict.fromkeys(("测试", "測試"), TEST),
}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training", "trainset", "traindata", "训练"), TRAIN),
    **dict.fromkeys(("valid", "validation", "val", "dev", "devset", "validset", "valset", "验证"), VALID),
    **dict.fromkeys(("test", "testing", "testset", "testdata"), TEST),
    **{f"{stem}集": split for stem, split in _CHINESE_STEMS.items()},
}
_STEM = "|".join(_CHINESE_STEMS)
# 测试集 is a split wherever it stands, but 测试集群 is a cluster. 测试数据 and a bare 测试 may be either.
_CHINESE_SET = rf"(?:{_STEM})(?:数据|數據)?集(?![群成团團中训訓])"
_CHINESE_DATA = rf"(?:{_STEM})(?:数据|數據|语料|語料|样本)|(?<![^\W\d_a-z])(?:{_STEM})(?![^\W\d_a-z])"
_WORD = re.compile(rf"{_CHINESE_SET}|{_CHINESE_DATA}|[a-z]+|(?:(?!{_STEM})[^\W\d_a-z])+|{_STEM}")
# Words that describe a file's format, size or origin, and say nothing about its topic.
_FORM_WORDS = """
    set sets split splits data dataset corpus part shard of v sample samples subset full all final new clean cleaned raw
    base large small mini toy tiny my own copy public private seen unseen human annotated labeled labelled gold zh cn en
    post response src tgt source target sft class lccc lccd stc weibo douban kdconv duconv crosswoz
    json jsonl ndjson txt text tsv csv xlsx xlsm parquet gz zip 副本 数据 语料
"""
_RECORD_WORDS = (
    "chat chats dialog dialogs dialogue dialogues conversation conversations qa faq pairs messages 对话 问答"
)
_FORM, _RECORDS = frozenset(_FORM_WORDS.split()), frozenset(_RECORD_WORDS.split())
_TOPICS = re.compile(
    r"\b(driving|driver|drivers|road|psych|psychology|psychological|personality|mbti|iq|eq|aptitude|placement|blood"
    r"|sugar|glucose|covid|pcr|antigen|pregnancy|allergy|drug|dna|eye|vision|hearing|lab|fitness|speed|stress"
    r"|crash|unit|ab|beta|pen|penetration|turing|ielts|toefl|hsk|mock) test(ing)?\b"
    r"|\btest (drives?|rides?|prep|results?|reports?|scores?|kits?|strips?|cent(er|re)s?|teams?|engineers?|cases?)\b"
    r"|\b(web|game|app|ios|android|software|frontend|backend|biz) dev\b|\bdev (teams?|ops|tools?|group|support|log)\b"
    r"|\b(bullet|speed|night) train\b|\btrain (tickets?|stations?|times?|schedules?|bookings?|travel|delays?)\b"
    r"|\b(staff|employee|sales|dog|pet|weight|fitness) training\b|\b(email|form|address|input) validation\b"
)


class _Confidence(IntEnum):
    """How likely a name is to mean its split, judged by itself."""

    CERTAIN = auto()
    LIKELY = auto()
    UNLIKELY = auto()
    # As in psych_test and 血糖测试, which could also be the test splits of data on those subjects.
    FINAL_TOPIC = auto()
    TOPIC = auto()


class _Mention(NamedTuple):
    """A word for a split inside a name. `other_words` are the remaining words that could name a topic."""

    split: str
    confidence: _Confidence
    other_words: tuple[str, ...]


def decoded_name(raw: bytes) -> str:
    """Decode a file name of unknown encoding. If several encodings fit, prefer one that yields the name of a split."""
    readings = []
    for encoding in ("utf-8", "gb18030", "cp950", "cp437"):
        with suppress(UnicodeError):
            readings.append(raw.decode(encoding))
    return next((name for name in readings if re.search(_STEM, name)), readings[0])


@lru_cache(maxsize=2**16)
def _mention(name: str) -> _Mention | None:
    # An archive that was unpacked on another system leaves its names undecoded, or wrongly decoded.
    with suppress(UnicodeError):
        name = decoded_name(os.fsencode(name) if re.search("[\udc80-\udcff]", name) else name.encode("cp437"))
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = _WORD.findall(spaced)
    mentions = []
    for index, word in enumerate(words):
        before, after = words[:index], words[index + 1 :]
        if re.match(_STEM, word):
            split, confidence = (
                _CHINESE_STEMS[word[:2]],
                _Confidence.CERTAIN if word.endswith("集") else _Confidence.UNLIKELY,
            )
            if word in _CHINESE_STEMS and word not in re.findall(_CHINESE_DATA, spaced):
                if not _FORM.issuperset(after):
                    continue
                confidence = _Confidence.FINAL_TOPIC
        elif word in SPLIT_NAMES:
            split, confidence = SPLIT_NAMES[word], _confidence(before, word, after)
        else:
            continue
        mentions.append(_Mention(split, confidence, tuple(other for other in (*before, *after) if other not in _FORM)))
    return min(reversed(mentions), key=lambda mention: mention.confidence, default=None)


def _confidence(before: list[str], word: str, after: list[str]) -> _Confidence:
    is_topic = _TOPICS.search(" ".join([*before[-1:], word, *after[:1]]))
    before, after = ([other for other in words if other not in _FORM and len(other) > 1] for words in (before, after))
    if is_topic:
        return _Confidence.TOPIC if after else _Confidence.FINAL_TOPIC
    if word.endswith("set") or (_RECORDS.issuperset(after) and (not before or before[-1] in _RECORDS)):
        return _Confidence.CERTAIN
    if word == TEST and not before:
        return _Confidence.LIKELY
    return _Confidence.UNLIKELY if after or word in ("testing", "training") else _Confidence.LIKELY


def mentions_split(name: str) -> bool:
    return _mention(name) is not None


def split_in_name(name: str, place: object, *, beside: Iterable[str] = (), nearby: Iterable[str] = ()) -> str | None:
    """The split that a name stands for, or None. An ambiguous name gets a warning that mentions `place`.

    Other names can resolve the ambiguity. `beside` are those in the same input, and help if any names another split.
    `nearby` are outside the input, and help only if one differs just in its split, as `train_film` and `test_film` do.
    """
    mention = _mention(name)
    if mention is None or mention.confidence is _Confidence.CERTAIN:
        return mention and mention.split
    siblings = list(_other_splits(beside, mention))
    if any(other.other_words == mention.other_words for other in (*siblings, *_other_splits(nearby, mention))):
        return mention.split
    is_among_splits = any(other.confidence in (_Confidence.CERTAIN, _Confidence.LIKELY) for other in siblings)
    is_split = mention.confidence is _Confidence.LIKELY or (
        mention.confidence is _Confidence.UNLIKELY and is_among_splits
    )
    is_settled = mention.confidence is (_Confidence.LIKELY if is_among_splits else _Confidence.TOPIC)
    if mention.split != TRAIN and not is_settled:
        fix = f"take {mention.split} out of its name" if is_split else f"call it {mention.split}set"
        warn_once(
            f"{place}: its name may or may not mean a {mention.split} split, and it is {'' if is_split else 'not '}"
            f"taken for one. If that is wrong, {fix}."
        )
    return mention.split if is_split else None


def splits_in_names(names: Iterable[str], folder: str) -> dict[str, str | None]:
    """The split of each name in one folder or workbook. Numbered shards share one decision and one warning."""
    mentions = {name: _mention(name) for name in sorted(names)}
    first_names = {mention: name for name, mention in reversed(mentions.items())}
    splits = {
        mention: split_in_name(name, folder + name, beside=first_names.values())
        for mention, name in first_names.items()
    }
    return {name: splits[mention] for name, mention in mentions.items()}


def _other_splits(names: Iterable[str], mention: _Mention) -> Iterator[_Mention]:
    return (other for other in map(_mention, names) if other and other.split != mention.split)
