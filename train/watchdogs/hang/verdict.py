"""Decide which rank caused a hang, from a snapshot of each rank. These are pure functions."""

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
class RankSnapshot:
    """What a rank was doing when the job stopped making progress."""

    phase: str
    step: int
    unresponsive: str | None = None  # "stopped" or "frozen", if the rank did not answer its monitor.
    pending_collective: Collective | None = None
    is_usual_call: bool = True  # See find_pending_collective.
    lost_peer: bool = False
    aborted: bool = False
    node: int = 0
    reaches_first_host: bool = True
    stack: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "RankSnapshot":
        collective = values["pending_collective"]
        return cls(**{**values, "pending_collective": collective and Collective(*collective)})


class Verdict(NamedTuple):
    """`rank` is None if no rank stands out. docs/watchdogs.md lists the causes."""

    rank: int | None
    cause: str
    finding: str


def find_pending_collective(records: Sequence[Mapping[str, Any]]) -> tuple[Collective | None, bool]:
    """The first unfinished collective in the flight recorder's records, and whether it is a usual call.

    A call is usual if the records show the same collective, after the same previous one, at an earlier time.
    """
    calls = [
        (record["profiling_name"], record["process_group"][0], sum(map(math.prod, record["input_sizes"])))
        for record in records
    ]
    for index, record in enumerate(records):
        if not (record["retired"] or record["state"] == "completed"):
            name, group, elements = calls[index]
            is_usual = any(calls[at - 1 : at + 1] == calls[index - 1 : index + 1] for at in range(1, index))
            return Collective(name.partition(":")[2], group, record["collective_seq_id"], elements), is_usual
    return None, True


def format_ranks(ranks: Sequence[int]) -> str:
    """For example, `ranks 0-2, 5`."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])]
    ranges = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {ranges}"


def find_culprit(snapshots: Mapping[int, RankSnapshot], ranks: int) -> Verdict:
    """Try the rules in order, and stop at the first that matches a rank. If it matches several, blame the lowest."""
    states = sorted(snapshots.items())
    idle = [rank for rank, state in states if not (state.pending_collective or state.lost_peer)]
    stopped = [rank for rank, state in states if state.unresponsive == "stopped"]
    frozen = [rank for rank, state in states if state.unresponsive]
    rules = {
        "silent": ([rank for rank in range(ranks) if rank not in snapshots], "gave no sign of life"),
        "stopped": (stopped, "was stopped by a signal"),
        "frozen": (frozen, "is frozen, in code that holds Python's GIL"),
        "link": (_unreachable_ranks(snapshots), "is cut off from the other hosts"),
        # NCCL aborts a rank that has lost a peer, so an abort is the cause only if the rules above find nothing.
        "aborted": ([rank for rank, state in states if state.aborted], "has aborted"),
        "stuck": (idle if len(idle) < ranks or ranks == 1 else [], "is stuck outside any collective"),
        "behind": (_lagging_ranks(snapshots), "has not finished a collective that the others are past"),
        "mismatch": (_mismatched_ranks(snapshots), "called another collective than the others"),
    }
    for cause, (suspects, finding) in rules.items():
        if suspects:
            others = f", as did {format_ranks(suspects[1:])}" if suspects[1:] else ""
            return Verdict(suspects[0], cause, f"Rank {suspects[0]} {finding}{others}")
    if idle:
        return Verdict(None, "all stuck", "Every rank is stuck outside the collectives. Check their shared storage")
    return Verdict(None, "unknown", "No rank stands out. Suspect the network, or a device that has stopped")


def _pending_calls(snapshots: Mapping[int, RankSnapshot]) -> dict[int, Collective]:
    return {rank: state.pending_collective for rank, state in sorted(snapshots.items()) if state.pending_collective}


def _unreachable_ranks(snapshots: Mapping[int, RankSnapshot]) -> list[int]:
    """The ranks that cannot reach the first host. If none of several other hosts can, the first host's own ranks."""
    failing = {state.node for state in snapshots.values() if not state.reaches_first_host}
    if len(failing) > 1 and failing == {state.node for state in snapshots.values()} - {0}:
        failing = {0}
    return sorted(rank for rank, state in snapshots.items() if state.node in failing)


def _lagging_ranks(snapshots: Mapping[int, RankSnapshot]) -> list[int]:
    """The ranks that wait in an earlier collective than another rank of the same process group."""
    calls = _pending_calls(snapshots)
    newest = {call.group: call.sequence for call in sorted(calls.values(), key=lambda call: call.sequence)}
    return [rank for rank, call in calls.items() if call.sequence < newest[call.group]]


def _mismatched_ranks(snapshots: Mapping[int, RankSnapshot]) -> list[int]:
    """The ranks that wait in a different collective than most ranks do.

    In a tie, such as with two ranks, a usual call is taken to be right and an unusual one to be wrong.
    """
    calls = _pending_calls(snapshots)
    usual_calls = {state.pending_collective for state in snapshots.values() if state.is_usual_call}
    scores = {call: (count, call in usual_calls) for call, count in Counter(calls.values()).items()}
    expected = [call for call, score in scores.items() if score == max(scores.values())]
    return [rank for rank, call in calls.items() if call not in expected]


def explain(verdict: Verdict, snapshots: Mapping[int, RankSnapshot]) -> str:
    """The message for the user: the finding, which ranks wait in which collective, and the culprit's stack."""
    lines, calls = [f"{verdict.finding}."], _pending_calls(snapshots)
    for call in dict.fromkeys(calls.values()):
        lines.append(f"Waiting in {call}: {format_ranks([rank for rank in calls if calls[rank] == call])}.")
    shown = min(snapshots) if verdict.rank is None else verdict.rank
    if shown in snapshots and snapshots[shown].stack:
        lines += [f"The stack of rank {shown}, innermost first:", *snapshots[shown].stack]
    return "\n".join(lines)
