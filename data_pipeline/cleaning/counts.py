"""What the rules did, counted. Shards keep their own tallies, which add up in order."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

EXAMPLES_PER_RULE = 5


@dataclass
class Tally:
    """`dropped` counts whole records, so that read = kept + dropped. The `_turns` counters count turns.

    A key of `by_file` is a file's index, `dropped` or `cut`, and a rule, with spaces between them.
    """

    read: int = 0
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    by_file: Counter[str] = field(default_factory=Counter)
    removed_turns: Counter[str] = field(default_factory=Counter)
    changed_turns: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def note_change(self, rule: str, place: str, before: str, after: str) -> None:
        self.changed_turns[rule] += 1
        if self._wants_example(rule):
            self.examples[rule].append({"place": place, "before": [before], "after": after})

    def note_removal(self, rule: str, place: str, shown: Sequence[str], turns: int) -> None:
        self.removed_turns[rule] += turns
        if self._wants_example(rule):
            self.examples[rule].append({"place": place, "before": list(shown[-4:]), "after": None})

    def _wants_example(self, rule: str) -> bool:
        return len(self.examples.setdefault(rule, [])) < EXAMPLES_PER_RULE

    def add(self, other: "Tally") -> None:
        self.read += other.read
        self.kept += other.kept
        self.dropped.update(other.dropped)
        self.by_file.update(other.by_file)
        self.removed_turns.update(other.removed_turns)
        self.changed_turns.update(other.changed_turns)
        for rule, examples in other.examples.items():
            self.examples[rule] = [*self.examples.get(rule, ()), *examples][:EXAMPLES_PER_RULE]

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Tally":
        counters: dict[str, Any] = {
            name: Counter(values[name]) for name in ("dropped", "by_file", "removed_turns", "changed_turns")
        }
        return cls(**(values | counters))
