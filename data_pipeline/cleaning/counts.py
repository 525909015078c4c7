"""Counts and examples of what each rule did. Every shard has its own, and they are added up for the report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

EXAMPLES_PER_RULE = 5
# Where a shard's summary holds its `RuleCounts`.
SUMMARY_KEY = "tally"


@dataclass
class RuleCounts:
    """`dropped` counts whole records, so that read = kept + dropped. The `_turns` counters count turns.

    The keys of `by_file` look like "0 dropped echo": the index of a file, `dropped` or `cut`, and a rule.
    """

    read: int = 0
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    by_file: Counter[str] = field(default_factory=Counter)
    removed_turns: Counter[str] = field(default_factory=Counter)
    changed_turns: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def add_change(self, rule: str, location: str, before: str, after: str) -> None:
        self.changed_turns[rule] += 1
        if self._wants_example(rule):
            self.examples[rule].append({"place": location, "before": [before], "after": after})

    def add_removal(self, rule: str, location: str, shown: Sequence[str], turns: int) -> None:
        self.removed_turns[rule] += turns
        if self._wants_example(rule):
            self.examples[rule].append({"place": location, "before": list(shown[-4:]), "after": None})

    def _wants_example(self, rule: str) -> bool:
        return len(self.examples.setdefault(rule, [])) < EXAMPLES_PER_RULE

    def add(self, other: "RuleCounts") -> None:
        self.read += other.read
        self.kept += other.kept
        self.dropped.update(other.dropped)
        self.by_file.update(other.by_file)
        self.removed_turns.update(other.removed_turns)
        self.changed_turns.update(other.changed_turns)
        for rule, examples in other.examples.items():
            self.examples[rule] = [*self.examples.get(rule, ()), *examples][:EXAMPLES_PER_RULE]

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "RuleCounts":
        counters: dict[str, Any] = {
            name: Counter(values[name]) for name in ("dropped", "by_file", "removed_turns", "changed_turns")
        }
        return cls(**(values | counters))
