"""Decide whether a file is a published corpus, and whether its text comes from Weibo or Douban.

Cleaning leaves a published test split as it is, personal details included. A user's own data can have the same layout
as a published corpus, so the layout alone is never enough evidence.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.detection.candidates import Candidate
from pangu_dialogue.data_pipeline.readers.frames import decode
from pangu_dialogue.data_pipeline.readers.sources import SourceFile
from pangu_dialogue.data_pipeline.readers.spacing import Spacing
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, TEST

_LCCC_OR_STC = r"lcc[cd]([_.-].*)?|stc(_test)?\.json(\.\w+)?|toy_(data\.json|train\.txt|valid\.txt)"
# Users keep their own word-segmented data in these layouts too.
_COMMON_LAYOUTS = ("lccc", "tsv", "turns", "luge")
# The layouts of the Weibo and Douban corpora, each with the file names that the publishers use.
_SOCIAL_FILE_NAMES = {
    **dict.fromkeys(_COMMON_LAYOUTS, _LCCC_OR_STC),
    "stc": r"stc_weibo_.*",
    "douban": r"douban([_.-].*)?",
    "estc": r"(ecm|ecg|estc)([_.-].*)?",
    "rgc": r"rgc([_.-].*)?",
}


def is_social(source: SourceFile, chosen: Candidate, spacing: Spacing) -> bool:
    """`spacing` is the detected one. These corpora have spaces between words or characters, and real chats do not."""
    layout = chosen.layout.name
    # LUGE's layout also holds corpora that are grounded in knowledge, and a clean corpus names its sources.
    if layout not in _SOCIAL_FILE_NAMES or _has_keys(chosen, "knowledge") or _has_keys(chosen, "turns", "source"):
        return False
    is_segmented = spacing is Spacing.CHARACTER or (spacing is Spacing.WORD and layout not in _COMMON_LAYOUTS)
    return is_segmented or _has_publishers_name(source, chosen)


def is_published(source: SourceFile, chosen: Candidate, spacing: Spacing) -> bool:
    if chosen.layout.publisher_keys:
        return _has_keys(chosen, *chosen.layout.publisher_keys)
    if chosen.layout.name == "luge" and spacing is not Spacing.NONE and _has_keys(chosen, "knowledge"):
        return True
    if source.split == TEST and (report := CLEAN_CORPUS.read_manifest(source.path.absolute().parent.parent)):
        return report.get("published_test") is True
    if chosen.layout.name in _COMMON_LAYOUTS and not _has_publishers_name(source, chosen):
        return False
    return is_social(source, chosen, spacing)


def _has_publishers_name(source: SourceFile, chosen: Candidate) -> bool:
    return bool(re.fullmatch(_SOCIAL_FILE_NAMES[chosen.layout.name], source.name, re.IGNORECASE))


def _has_keys(chosen: Candidate, *keys: str) -> bool:
    """Whether one of the sampled records has all the keys, at any depth."""
    for _, _, raw in chosen.sample:
        with suppress(BadRecord, SkippedRecord):
            if set(_keys_in(decode(raw, is_json=chosen.layout.is_json))).issuperset(keys):
                return True
    return False


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys_in(item)
