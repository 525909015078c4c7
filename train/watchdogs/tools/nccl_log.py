"""Find the rank at fault in a raw log of NCCL timeouts, in torch's old or current wording."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pangu_dialogue.train.watchdogs.hang.verdict import format_ranks

# The prefix `[rank3]:` is the rank in the job. Without it, as in old logs, there is only the rank in the group.
_JOB_RANK, _GROUP_RANK = re.compile(r"\[rank(\d{1,6})\]:"), re.compile(r"Rank (\d{1,6})\]")
_TIMEOUT = re.compile(r"caught collective operation timeout: WorkNCCL\((.{1,300}?)\) ran for (\d{1,12})")
_PROGRESS = re.compile(
    r"\[(?:PG (?:ID )?(\d+))?[^\[\]]{0,200}\].{0,300}?"
    r"last enqueued (?:NCCL )?work: (-?\d{1,12}),.{0,80}?last completed (?:NCCL )?work: (-?\d{1,12})",
    re.IGNORECASE,
)


class Operation(NamedTuple):
    kind: str
    sequence: str | None
    elements: str | None

    def __str__(self) -> str:
        sequence, size = (
            f" #{self.sequence}" if self.sequence else "",
            f" of {self.elements} elements" if self.elements else "",
        )
        return f"{self.kind}{sequence}{size}"


class Diagnosis(NamedTuple):
    """`rank` is None unless the log shows which rank is at fault."""

    rank: int | None
    findings: list[str]


def diagnose_log(lines: Iterable[str], ranks: int | None = None) -> Diagnosis | None:
    """Returns None if the log has no timeout."""
    # A dying process logs the same timeout again. The time waited distinguishes that from a second operation.
    timeouts: dict[int, dict[tuple[Operation, str], None]] = defaultdict(dict)
    enqueued: dict[str, dict[int, int]] = defaultdict(dict)
    for line in lines:
        if not (who := _JOB_RANK.search(line) or _GROUP_RANK.search(line)):
            continue
        if timeout := _TIMEOUT.search(line):
            fields = dict(re.findall(r"(\w+)=(\w+)", timeout[1]))
            operation = Operation(fields.get("OpType", "a collective"), fields.get("SeqNum"), fields.get("NumelIn"))
            timeouts[int(who[1])][operation, timeout[2]] = None
        elif progress := _PROGRESS.search(line[line.find("[PG") :] if "[PG" in line else line):
            enqueued[progress[1] or ""][int(who[1])] = int(progress[2])
    if not timeouts:
        return None
    first = {rank: next(iter(operations))[0] for rank, operations in sorted(timeouts.items())}
    seen = first.keys() | {rank for group in enqueued.values() for rank in group}
    count = max(ranks or 0, max(seen) + 1)
    findings = []
    for operation in dict.fromkeys(first.values()):
        waiting = [rank for rank in first if first[rank] == operation]
        who_waited = f"All {count} ranks" if len(waiting) == count > 1 else format_ranks(waiting).capitalize()
        findings.append(f"{who_waited} waited in {operation} until the timeout.")
    usual = Counter(map(len, timeouts.values())).most_common(1)[0][0]
    for rank in (rank for rank in first if len(timeouts[rank]) > usual):
        findings.append(
            f"Rank {rank} shows more pending operations ({len(timeouts[rank])}, against {usual}). "
            "It may have run ahead or called others, or only have logged more before it died."
        )
    culprit, conclusion = _conclude(first, enqueued, [rank for rank in range(count) if rank not in first])
    if ranks is None:
        findings.append(f"Any rank above {count - 1} has left no line. --ranks gives the job's size.")
    return Diagnosis(culprit, [*findings, conclusion])


def _conclude(
    first: Mapping[int, Operation], enqueued: Mapping[str, Mapping[int, int]], absent: list[int]
) -> tuple[int | None, str]:
    sequences = {
        rank: int(operation.sequence)
        for rank, operation in first.items()
        if operation.sequence and operation.sequence.isdecimal()
    }
    for group in enqueued.values():
        if waiting := group.keys() & sequences.keys():
            stalled = min(sequences[rank] for rank in waiting)
            if behind := sorted(rank for rank, last in group.items() if last < stalled):
                return behind[0], f"To blame: {format_ranks(behind)}, which never started #{stalled}."
    (common, size), *others = Counter(first.values()).most_common()
    mismatched = [rank for rank, operation in first.items() if operation != common]
    if (
        mismatched
        and size > others[0][1]
        and common.sequence
        and all(first[rank].sequence == common.sequence for rank in mismatched)
    ):
        return mismatched[
            0
        ], f"To blame: {format_ranks(mismatched)}, which called another collective as #{common.sequence}."
    if absent:
        return None, (
            f"The log cannot identify the rank at fault, but look first at {format_ranks(absent)}: no timeout there "
            "means a rank that never reached the collective, or a log that lacks its lines."
        )
    return None, (
        "The log cannot identify the rank at fault: it does not say which rank, device or link failed to do its part. "
        "A run's own watchdog records that."
    )
