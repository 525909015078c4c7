"""From what each rank was doing when a job stood still, to the rank that is to blame."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple


class Collective(NamedTuple):
    name: str
    group: str
    sequence: int
    elements: int

    def __str__(self) -> str:
        return f"{self.name} #{self.sequence} of group {self.group} ({self.elements:,} elements)"


@dataclass
class Testimony:
    """`frozen` says how, if the rank could not answer. `usual` is False if it has never taken this path before."""

    phase: str
    step: int
    frozen: str | None = None
    waits_in: Collective | None = None
    usual: bool = True
    lost_peer: bool = False
    aborted: bool = False
    node: int = 0
    reaches_first_host: bool = True
    stack: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Testimony":
        return cls(**{**values, "waits_in": values["waits_in"] and Collective(*values["waits_in"])})


class Verdict(NamedTuple):
    rank: int | None
    cause: str
    finding: str


def waiting_in(records: Sequence[Mapping[str, Any]]) -> tuple[Collective | None, bool]:
    """The first unfinished collective in a flight recorder's records, and whether it is the usual one at this point."""
    calls = [(each["profiling_name"], each["process_group"][0], _elements(each["input_sizes"])) for each in records]
    for index, record in enumerate(records):
        if not (record["retired"] or record["state"] == "completed"):
            name, group, elements = calls[index]
            usual = any(calls[at - 1 : at + 1] == calls[index - 1 : index + 1] for at in range(1, index))
            return Collective(name.partition(":")[2], group, record["collective_seq_id"], elements), usual
    return None, True


def _elements(shapes: Sequence[Sequence[int]]) -> int:
    return sum(math.prod(shape) for shape in shapes)


def spell_ranks(ranks: Sequence[int]) -> str:
    """Such as `ranks 0-2, 5`."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])]
    spelled = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {spelled}"


def judge(testimonies: Mapping[int, Testimony], ranks: int) -> Verdict:
    """The first rule that singles ranks out decides. Of several, such as those of one host, the lowest is named."""
    answered = sorted(testimonies.items())
    idle = [rank for rank, said in answered if not (said.waits_in or said.lost_peer)]
    rules = {
        "silent": ([rank for rank in range(ranks) if rank not in testimonies], "gave no sign of life"),
        "stopped": ([rank for rank, said in answered if said.frozen == "stopped"], "was stopped by a signal"),
        "frozen": ([rank for rank, said in answered if said.frozen], "is frozen, in code that holds Python's lock"),
        "link": (_cut_off(testimonies), "is cut off from the other hosts"),
        # NCCL aborts a rank whose peer has gone, so an abort is the cause only if no other is found.
        "aborted": ([rank for rank, said in answered if said.aborted], "has aborted"),
        "stuck": (idle if len(idle) < ranks or ranks == 1 else [], "is stuck outside any collective"),
        "behind": (_behind(testimonies), "has not finished a collective that the others are past"),
        "mismatch": (_strays(testimonies), "called another collective than the others"),
    }
    for cause, (suspects, finding) in rules.items():
        if suspects:
            others = f", as did {spell_ranks(suspects[1:])}" if suspects[1:] else ""
            return Verdict(suspects[0], cause, f"Rank {suspects[0]} {finding}{others}")
    if idle:
        return Verdict(
            None, "all stuck", "Every rank is stuck outside the collectives. Suspect what they share: a disk"
        )
    return Verdict(None, "unknown", "No rank stands out. Suspect the network, or a device that has stopped")


def _cut_off(testimonies: Mapping[int, Testimony]) -> list[int]:
    """If several hosts all fail to reach the first, it is the first that is cut off."""
    failing = {said.node for said in testimonies.values() if not said.reaches_first_host}
    if len(failing) > 1 and failing == {said.node for said in testimonies.values()} - {0}:
        failing = {0}
    return sorted(rank for rank, said in testimonies.items() if said.node in failing)


def _behind(testimonies: Mapping[int, Testimony]) -> list[int]:
    calls = {rank: said.waits_in for rank, said in sorted(testimonies.items()) if said.waits_in}
    newest = {call.group: call.sequence for call in sorted(calls.values(), key=lambda call: call.sequence)}
    return [rank for rank, call in calls.items() if call.sequence < newest[call.group]]


def _strays(testimonies: Mapping[int, Testimony]) -> list[int]:
    """The ranks outside the largest party. Between equal parties, habit decides."""
    parties = Counter(said.waits_in for said in testimonies.values() if said.waits_in)
    usual = {said.waits_in for said in testimonies.values() if said.usual}
    standing = {call: (count, call in usual) for call, count in parties.items()}
    best = [call for call in parties if standing[call] == max(standing.values())]
    return [rank for rank, said in sorted(testimonies.items()) if said.waits_in and said.waits_in not in best]


def explain(verdict: Verdict, testimonies: Mapping[int, Testimony]) -> str:
    lines = [f"{verdict.finding}."]
    for call in dict.fromkeys(said.waits_in for _, said in sorted(testimonies.items()) if said.waits_in):
        waiting = [rank for rank, said in testimonies.items() if said.waits_in == call]
        lines.append(f"Waiting in {call}: {spell_ranks(waiting)}.")
    shown = min(testimonies) if verdict.rank is None else verdict.rank
    if shown in testimonies and testimonies[shown].stack:
        lines += [f"The stack of rank {shown}, innermost first:", *testimonies[shown].stack]
    return "\n".join(lines)
