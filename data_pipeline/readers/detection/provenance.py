"""Whether a file is a published corpus. Only such text may stay unmasked, so a common shape alone is no evidence."""

import re

from pangu_dialogue.data_pipeline.readers.detection.candidates import Reading
from pangu_dialogue.data_pipeline.readers.sources import Source
from pangu_dialogue.data_pipeline.readers.spacing import Spacing
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, TEST

# The keys that a publisher's records have, and a user's records of the same shape do not.
_PUBLISHERS_KEYS = {
    "kdconv": ("attrs", "attrname", "attrvalue"),
    "crosswoz": ("sys-usr", "dialog_act"),
    "naturalconv": ("dialog_id", "document_id"),
    "duconv": ("goal", "knowledge"),
    "webtext": ("qid", "answer_id", "answerer_tags"),
    "baike": ("qid", "category", "desc"),
}
_LCCC_OR_STC = r"lcc[cd]([_.-].*)?|stc(_test)?\.json(\.\w+)?|toy_(data\.json|train\.txt|valid\.txt)"
# People segment their own data too, and keep it in these layouts.
_COMMON_LAYOUTS = ("lccc", "tsv", "turns", "luge")
# The layouts in which the Weibo and Douban corpora circulate, with the names that their publishers gave the files.
_SOCIAL_NAMES = {
    **dict.fromkeys(_COMMON_LAYOUTS, _LCCC_OR_STC),
    "stc": r"stc_weibo_.*",
    "douban": r"douban([_.-].*)?",
    "estc": r"(ecm|ecg|estc)([_.-].*)?",
    "rgc": r"rgc([_.-].*)?",
}


def is_social(source: Source, reading: Reading, spacing: Spacing) -> bool:
    """`spacing` is what was detected: these corpora are segmented, and people's own chats are not."""
    layout = reading.layout.name
    # LUGE's layout also holds corpora that are grounded in knowledge, and a clean corpus names its sources.
    if layout not in _SOCIAL_NAMES or _has_keys(reading, "knowledge") or _has_keys(reading, "turns", "source"):
        return False
    is_segmented = spacing is Spacing.CHARACTER or (spacing is Spacing.WORD and layout not in _COMMON_LAYOUTS)
    return is_segmented or _has_publishers_name(source, reading)


def is_published(source: Source, reading: Reading, spacing: Spacing) -> bool:
    if keys := _PUBLISHERS_KEYS.get(reading.layout.name):
        return _has_keys(reading, *keys)
    if reading.layout.name == "luge" and spacing is not Spacing.NONE and _has_keys(reading, "knowledge"):
        return True
    if source.split == TEST and (report := CLEAN_CORPUS.read_manifest(source.path.absolute().parent.parent)):
        return report.get("published_test") is True
    if reading.layout.name in _COMMON_LAYOUTS and not _has_publishers_name(source, reading):
        return False
    return is_social(source, reading, spacing)


def _has_publishers_name(source: Source, reading: Reading) -> bool:
    return bool(re.fullmatch(_SOCIAL_NAMES[reading.layout.name], source.name, re.IGNORECASE))


def _has_keys(reading: Reading, *keys: str) -> bool:
    return any(all(f'"{key}"' in text for key in keys) for _, _, text in reading.sample)
