"""The options of a cleaning run, and the list of files to read that follows from them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from pangu_dialogue.data_pipeline.cleaning.rule_sets import RuleChoice, RuleSet
from pangu_dialogue.data_pipeline.cleaning.rules import InTest
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Usage
from pangu_dialogue.data_pipeline.readers.corpus_file import CorpusFile
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, TEST, VALID
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.folders import json_digest

# Raise this when the shard files change, so that an interrupted run starts again instead of misreading them.
_SHARD_FORMAT = 2


class InputFile(NamedTuple):
    """A file to read, with its rules. If `usage` is set, it applies to all records, whatever their split."""

    file: CorpusFile
    rule_set: RuleSet
    relabel: dict[str | None, str]
    usage: Usage | None = None


@dataclass(frozen=True)
class CleaningConfig:
    """`relabel` renames splits as they are read, for example to train on a corpus's dev split."""

    inputs: Sequence[Input]
    rules: RuleChoice = field(default_factory=RuleChoice)
    excluded: Sequence[Input] = ()
    holdout: float = 0.0
    relabel: dict[str | None, str] | None = None
    train_only: Sequence[Input] = ()

    def __post_init__(self) -> None:
        for source in self.train_only:
            for split in sorted(source.splits & {VALID, TEST}, key=str):
                raise CorpusError(
                    f"--train-only {source.path}: it holds a {split} split, which is not trained on. "
                    "Name only its training data, or rename the file if it is not such a split."
                )

    @property
    def sources(self) -> list[Input]:
        return [*self.inputs, *self.train_only, *self.excluded]

    @property
    def origin(self) -> list[Any]:
        """The inputs as the output folder records them, so that only the same command may replace it."""
        train_only = [{"train_only": source.path} for source in self.train_only]
        return [*(source.path for source in self.inputs), *train_only]

    @cached_property
    def files(self) -> list[InputFile]:
        # A file named by --train-only may also lie in an input's folder.
        train_only = {_identity(file) for source in self.train_only for file in source.files}
        chosen = [
            InputFile(file, self._with_in_test(rule_set), self.relabel or {}, usage)
            for sources, usage in ((self.inputs, None), (self.train_only, Usage.TRAIN_ONLY))
            for source in sources
            for file, rule_set in zip(source.files, self.rules.for_files_of(source), strict=True)
            if usage or _identity(file) not in train_only
        ]
        # An excluded file is read once per rule set in use, so that it is normalized like the data it must match.
        return chosen + [
            InputFile(file, rule_set, {}, Usage.EXCLUDED)
            for rule_set in dict.fromkeys(input_file.rule_set for input_file in chosen)
            for source in self.excluded
            for file in source.files
        ]

    def _with_in_test(self, rule_set: RuleSet) -> RuleSet:
        """--exclude works through the `in_test` rule, so it switches that rule on."""
        if not self.excluded or rule_set.rules.in_test.enabled:
            return rule_set
        return rule_set._replace(rules=rule_set.rules.model_copy(update={"in_test": InTest()}))

    @cached_property
    def rule_sets(self) -> list[RuleSet]:
        """The rule sets that at least one file uses."""
        return list({input_file.rule_set.name: input_file.rule_set for input_file in self.files}.values())

    def fingerprint(self) -> str:
        """A hash of the inputs and settings. A run resumes only from shards that have the same fingerprint."""
        paths = [part.path for file, *_ in self.files for part in (file.source, *file.container.companions)]
        paths += [path for _, rules in self.rule_sets for path in rules.word_files()]
        parts = {
            "release": [version("pangu-dialogue"), CLEAN_CORPUS.version, _SHARD_FORMAT],
            "files": [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths],
            "read_as": [(source.path.absolute(), asdict(source.options)) for source in self.sources],
            "assigned": [(input_file.rule_set.name, input_file.usage) for input_file in self.files],
            "rules": [rules.model_dump(mode="json") for _, rules in self.rule_sets],
            "splits": [self.holdout, list((self.relabel or {}).items())],
        }
        return json_digest(parts, default=str)


def _identity(file: CorpusFile) -> tuple[Path, str | None]:
    return file.source.path.resolve(), file.source.member
