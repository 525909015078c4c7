"""The named rule sets, the YAML files that change them, and the choice of a set for each input file."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pangu_dialogue.data_pipeline.cleaning.normalizers.text import REPLY_PREFIX
from pangu_dialogue.data_pipeline.cleaning.rules import Rules, WordListRule
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.corpus_file import CorpusFile
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, TEST, VALID
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.settings import read_yaml

DEFAULT, SOCIAL, NONE = "default", "social", "none"
# These are off even in `social`. A good reply can share no character with its context, or use rare words.
_ONLY_ON_REQUEST = ("relevance", "fluency")
_BASES: dict[str, dict[str, dict[str, Any]]] = {
    DEFAULT: {},
    SOCIAL: {name: {} for name in Rules.model_fields if name not in _ONLY_ON_REQUEST}
    | {"traditional": {"mixed": True}, "email": {"business": True}, "phone": {"business": True}},
    NONE: {name: {"enabled": False} for name in Rules.model_fields},
}


def base_of(choice: str) -> str | None:
    """The set that `--rules` names, or that its file starts from."""
    if choice in _BASES:
        return choice
    if not Path(choice).is_file():
        raise ConfigError(f"--rules {choice}: no such file. Give default, social, none or a YAML file.")
    base: str | None = read_yaml(Path(choice)).get("base")
    if base not in (None, *_BASES):
        raise ConfigError(f"{choice}: base is {base!r}. Use default, social or none.")
    return base


def load_rules(choice: str, fallback: str = DEFAULT) -> Rules:
    """Load a named set or a rules file. A file changes the set that its `base` key names, or else `fallback`."""
    path, values = Path(choice), dict[str, Any](_BASES[base_of(choice) or fallback])
    for name, change in ({} if choice in _BASES else read_yaml(path)).items():
        if name != "base":
            settings = {"enabled": change} if isinstance(change, bool) else change
            is_mapping = isinstance(settings, dict)  # Anything else is passed on for validation to explain.
            values[name] = values.get(name, {}) | {"enabled": True} | settings if is_mapping else change
    rules = Rules.parse(values, choice)
    # Paths of word lists are relative to the rules file.
    located = {
        name: rule.model_copy(
            update={"files": tuple((path.parent / file.expanduser()).absolute() for file in rule.files)}
        )
        for name, rule in rules
        if isinstance(rule, WordListRule)
    }
    return rules.model_copy(update=located)


# A file counts as social media if enough of its first records carry a repost or a reply prefix.
_SAMPLE_RECORDS = 2000
_SOCIAL_SHARE, _SOCIAL_DIALOGUES = 0.05, 2
# Requiring the colon rules out a comment in code, such as // @param.
_REPOST = re.compile(r"(?:// ?|／／)[@＠][\w·-]{1,30} ?[:：]")


class RuleSet(NamedTuple):
    """`name` is the named set that the rules are based on."""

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
        """The set is chosen per file, since one folder may hold both an FAQ and a crawl."""
        if len(self.sets) == 1 or _was_cleaned(source.path):
            return [self.sets[0]] * len(source.files)
        is_social = [file.is_social or (not file.is_published and _has_many_reposts(file)) for file in source.files]
        training = [
            social
            for file, social in zip(source.files, is_social, strict=True)
            if file.source.split not in (VALID, TEST)
        ]
        # Valid and test files get the same set as their training data. Otherwise their duplicates would not match.
        if training and len(set(training)) == 1:
            is_social = training[:1] * len(is_social)
        default, social = self.sets
        return [social if chosen else default for chosen in is_social]


def _was_cleaned(path: Path) -> bool:
    """Whether rules were already applied. Reposts in such a corpus were kept on purpose, so it never gets `social`."""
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
