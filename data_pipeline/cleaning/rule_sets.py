"""Which set of rules each file gets."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pangu_dialogue.data_pipeline.cleaning.normalizers.text import REPLY_PREFIX
from pangu_dialogue.data_pipeline.cleaning.rules import DEFAULT, NONE, SOCIAL, Rules, base_of, load_rules
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.corpus_file import CorpusFile
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, TEST, VALID

_SAMPLE_RECORDS = 2000
_SOCIAL_SHARE, _SOCIAL_DIALOGUES = 0.05, 2
# The colon tells it from a comment in code, such as // @param.
_REPOST = re.compile(r"(?:// ?|／／)[@＠][\w·-]{1,30} ?[:：]")


class RuleSet(NamedTuple):
    """`name` is that of the set from which the rules start."""

    name: str
    rules: Rules


class RuleChoice:
    """What `--rules` says: nothing, a set's name, or a YAML file that changes a set."""

    def __init__(self, choice: str | None = None) -> None:
        base = base_of(choice) if choice else None
        self.file = None if choice == base else choice
        names = [base] if base else [DEFAULT, SOCIAL]
        self.sets = [RuleSet(name, load_rules(choice or name, name)) for name in names]

    def for_files_of(self, source: Input) -> list[RuleSet]:
        """Each file is judged by itself, since a folder may hold an FAQ beside a crawl."""
        if len(self.sets) == 1 or _was_cleaned(source.path):
            return [self.sets[0]] * len(source.files)
        is_social = [file.is_social or (not file.is_published and _has_many_reposts(file)) for file in source.files]
        training = [
            social
            for file, social in zip(source.files, is_social, strict=True)
            if file.source.split not in (VALID, TEST)
        ]
        # A held-out file must be treated as its training data is, or their copies would not match.
        if training and len(set(training)) == 1:
            is_social = training[:1] * len(is_social)
        default, social = self.sets
        return [social if chosen else default for chosen in is_social]


def _was_cleaned(path: Path) -> bool:
    """What the chosen rules have left in a clean corpus was meant to stay."""
    report = CLEAN_CORPUS.read_manifest(path) or CLEAN_CORPUS.read_manifest(path.resolve().parent)
    return report is not None and list(report.get("rule_sets", [NONE])) != [NONE]


def _first_dialogues(file: CorpusFile) -> Iterator[Conversation]:
    for _, _, raw in islice(file.frames(), _SAMPLE_RECORDS):
        with suppress(BadRecord, SkippedRecord):
            yield from (record for record in file.parse(raw) if isinstance(record, Conversation))


def _has_many_reposts(file: CorpusFile) -> bool:
    marked = [
        any(_REPOST.search(turn) or REPLY_PREFIX.match(turn) for turn in dialogue.turns)
        for dialogue in _first_dialogues(file)
    ]
    return sum(marked) >= max(_SOCIAL_DIALOGUES, _SOCIAL_SHARE * len(marked))
