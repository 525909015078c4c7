"""What a user asks `data clean` to do, and the files and rules that follow from it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pangu_dialogue.data_pipeline.cleaning.passes.prepare import Assignment
from pangu_dialogue.data_pipeline.cleaning.rule_sets import RuleChoice, RuleSet
from pangu_dialogue.data_pipeline.cleaning.rules import InTest
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Role
from pangu_dialogue.data_pipeline.readers.corpus_file import CorpusFile
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import CLEAN_CORPUS, TEST, VALID
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.folders import json_digest


@dataclass(frozen=True)
class CleaningJob:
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
        """What the output folder records of where it came from."""
        train_only = [{"train_only": source.path} for source in self.train_only]
        return [*(source.path for source in self.inputs), *train_only]

    @cached_property
    def assignments(self) -> list[Assignment]:
        # A file named by --train-only may also lie in an input's folder.
        train_only = {_identity(file) for source in self.train_only for file in source.files}
        chosen = [
            Assignment(file, self._guarding(rule_set), self.relabel or {}, role)
            for sources, role in ((self.inputs, None), (self.train_only, Role.TRAIN_ONLY))
            for source in sources
            for file, rule_set in zip(source.files, self.rules.for_files_of(source), strict=True)
            if role or _identity(file) not in train_only
        ]
        # Excluded text is tidied by each set in use, so that it matches what that set leaves of its copies.
        return chosen + [
            Assignment(file, rule_set, {}, Role.GUARD)
            for rule_set in dict.fromkeys(each.rule_set for each in chosen)
            for source in self.excluded
            for file in source.files
        ]

    def _guarding(self, rule_set: RuleSet) -> RuleSet:
        if not self.excluded or rule_set.rules.in_test.enabled:
            return rule_set
        return rule_set._replace(rules=rule_set.rules.model_copy(update={"in_test": InTest()}))

    @cached_property
    def rule_sets(self) -> list[RuleSet]:
        """Those in use."""
        return list({each.rule_set.name: each.rule_set for each in self.assignments}.values())

    def fingerprint(self) -> str:
        """Changes whenever finished shards could be out of date."""
        paths = [part.path for each in self.assignments for part in (each.file.source, *each.file.container.companions)]
        paths += [path for _, rules in self.rule_sets for path in rules.word_files()]
        parts = {
            "release": [version("pangu-dialogue"), CLEAN_CORPUS.version],
            "files": [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths],
            "read_as": [(source.path.absolute(), asdict(source.options)) for source in self.sources],
            "assigned": [(each.rule_set.name, each.role) for each in self.assignments],
            "rules": [rules.model_dump(mode="json") for _, rules in self.rule_sets],
            "splits": [self.holdout, list((self.relabel or {}).items())],
        }
        return json_digest(parts, default=str)


def _identity(file: CorpusFile) -> tuple[Path, str | None]:
    return file.source.path.resolve(), file.source.member
