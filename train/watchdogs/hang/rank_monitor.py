"""A small process beside each rank. It outlives the rank, and acts where a thread inside it could not."""

import json
import os
import select
import signal
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from pangu_dialogue.console import notice
from pangu_dialogue.train.launcher.coordination import INQUIRY, STOP, VERDICT, Board
from pangu_dialogue.train.launcher.launch import is_alive, is_reachable
from pangu_dialogue.train.run.journal import record_event
from pangu_dialogue.train.watchdogs.hang.deadlines import START, STEP, Deadlines
from pangu_dialogue.train.watchdogs.hang.process_state import ObservedRank, manner_of_death
from pangu_dialogue.train.watchdogs.hang.verdict import Collective, Testimony, explain, judge

_POLL_S, _BEAT_S = 0.25, 1.0
_ANSWER_S, _HEARING_S, _LOST_PEER_S, _TO_REFUSE_S = 1.0, 3.5, 2.0, 10.0
# Less than this between two beats is only logging.
_PROGRESS_BYTES = 2**18
_CLAIM, _REFUSAL = "claim", "refusal"


@dataclass
class Assignment:
    run: str
    board: str
    rank: int
    ranks: int
    step_deadline_s: float | None
    stack_file: str
    node: int
    first_host: tuple[str, int] | None
    supervisor: int | None


class Sentinel:
    """The rank writes a JSON line to standard input at each change, and answers a line on standard output."""

    def __init__(self, assignment: Assignment) -> None:
        self._job, self._board = assignment, Board(Path(assignment.board))
        self._rank = ObservedRank(os.getppid(), Path(assignment.stack_file))
        self._deadlines = Deadlines(assignment.step_deadline_s)
        self._state: dict[str, Any] = {"phase": START, "step": 0, "sequence": 0, "time": time.monotonic()}
        self._unread, self._rank_has_ended, self._asked_to_stop = b"", False, False
        self._idle_s = self._stopped_s = self._lost_peer_s = self._since_beat_s = self._refused_s = 0.0
        self._slow_work = self._others_slow_work = self._bytes = 0

    def watch(self) -> None:
        clock = time.monotonic()
        while True:
            self._listen(_POLL_S)
            # A long gap means that this process stood still too, as on a laptop that slept.
            passed, clock = min(time.monotonic() - clock, 2 * _BEAT_S), time.monotonic()
            notices = self._board.notices()
            if "ended" in self._state:
                return self._see_off(**self._state["ended"])
            self._refused_s += passed * (_REFUSAL in notices)
            # A rank that has not met the same mistake by now is waiting for the one that has.
            if VERDICT in notices or self._refused_s > _TO_REFUSE_S:
                return self._rank.kill()
            if self._rank_has_ended:
                return self._report_death(notices)
            self._pass_on_stop(notices)
            if (self._is_overdue(passed) or INQUIRY in notices) and _REFUSAL not in notices:
                self._hold_inquiry()
                return self._rank.kill()

    def _listen(self, seconds: float) -> None:
        if self._rank_has_ended or not select.select([0], [], [], seconds)[0]:
            return
        chunk = os.read(0, 2**16)
        *lines, self._unread = (self._unread + chunk).split(b"\n")
        self._rank_has_ended = not chunk
        for message in map(json.loads, lines):
            if "phase" in message:
                self._deadlines.record(self._state["phase"], message["time"] - self._state["time"])
            if "phase" in message or "progress" in message:
                self._idle_s = 0.0
                self._slow_work += "progress" in message
            self._state |= message

    def _pass_on_stop(self, notices: set[str]) -> None:
        is_orphan = self._job.supervisor is not None and not is_alive(self._job.supervisor)
        if (STOP in notices or is_orphan) and not self._asked_to_stop:
            self._asked_to_stop = True
            self._rank.send(signal.SIGTERM)

    def _is_overdue(self, passed: float) -> bool:
        self._idle_s += passed
        self._since_beat_s += passed
        self._stopped_s = self._stopped_s + passed if self._rank.is_stopped() else 0.0
        self._lost_peer_s += passed * self._state.get("lost_peer", False)
        if self._since_beat_s >= _BEAT_S:
            self._beat()
        is_late = self._idle_s > self._deadlines.of(self._state["phase"])
        return is_late or self._stopped_s > self._deadlines.of(STEP) or self._lost_peer_s > _LOST_PEER_S

    def _beat(self) -> None:
        """Outside the steps, reading or writing is progress, and so is another rank's slow work."""
        self._since_beat_s, phase = 0.0, self._state["phase"]
        moved, self._bytes = self._rank.bytes_moved() - self._bytes, self._rank.bytes_moved()
        if phase != STEP and moved > _PROGRESS_BYTES:
            self._idle_s, self._slow_work = 0.0, self._slow_work + 1
        beat = {key: self._state[key] for key in ("phase", "step", "sequence")} | {"slow_work": self._slow_work}
        self._board.post(f"heartbeat-{self._job.rank}", beat)
        if self._idle_s > self._deadlines.of(phase) / 2:
            beats = self._board.of_ranks("heartbeat", self._job.ranks).values()
            work = sum(each["slow_work"] for each in beats if each["phase"] != STEP)
            if self._others_slow_work and work > self._others_slow_work:
                self._idle_s = self._deadlines.of(phase) / 2
            self._others_slow_work = work
        else:
            self._others_slow_work = 0

    def _testify(self) -> Testimony:
        said = Testimony(self._state["phase"], self._state["step"], lost_peer=self._state.get("lost_peer", False))
        said.node = self._job.node
        said.reaches_first_host = self._job.first_host is None or is_reachable(*self._job.first_host)
        if self._rank_has_ended:
            return replace(said, aborted=True, stack=self._rank.last_stack())
        with suppress(OSError):
            os.write(1, b"\n")
        give_up = time.monotonic() + _ANSWER_S
        while "waits_in" not in self._state and not self._rank_has_ended and time.monotonic() < give_up:
            self._listen(0.05)
        if "waits_in" in self._state:
            said.waits_in = self._state["waits_in"] and Collective(*self._state["waits_in"])
            said.usual = self._state["usual"]
        else:
            said.frozen = "stopped" if self._rank.is_stopped() else "frozen"
        said.stack = self._rank.stack()
        return said

    def _hold_inquiry(self) -> None:
        job, give_up = self._job, time.monotonic() + _HEARING_S
        self._board.announce(INQUIRY)
        own = self._testify()
        self._board.post(f"testimony-{job.rank}", asdict(own))
        while len(notes := self._board.of_ranks("testimony", job.ranks)) < job.ranks and time.monotonic() < give_up:
            if _CLAIM in self._board.notices():
                break
            time.sleep(_POLL_S)
        testimonies = {rank: Testimony.from_json(note) for rank, note in notes.items()} | {job.rank: own}
        verdict = judge(testimonies, job.ranks)
        scene = own if verdict.rank is None else testimonies.get(verdict.rank, own)
        kind, verb = ("crash", "has failed") if verdict.cause == "aborted" else ("hang", "hangs")
        opening = (
            f"The job {verb} at step {scene.step:,} ({scene.phase}), {self._idle_s:.0f} s after its last progress. "
        )
        self._convict(kind, verdict.rank, scene.step, verdict.cause, opening + explain(verdict, testimonies))

    def _see_off(self, how: str, error: str = "") -> None:
        rank, step = self._job.rank, self._state["step"]
        if how == "crash":
            self._convict("crash", rank, step, "exception", f"Rank {rank} has crashed at step {step:,}: {error}")
        elif how == "exit":
            self._convict("crash", rank, step, "exit", f"Rank {rank} has exited early, at step {step:,} ({error}).")
        elif how == "refusal" and self._board.announce(_REFUSAL):
            with suppress(OSError):
                record_event(Path(self._job.run), "error", rank, step, message=error)

    def _report_death(self, notices: set[str]) -> None:
        rank, step, status = self._job.rank, self._state["step"], self._rank.exit_status()
        # These are no faults: someone has ended the start-up, or the launcher is clearing up after a refusal.
        if _REFUSAL in notices or status == -signal.SIGTERM or self._asked_to_stop:
            self._board.announce(_REFUSAL)
        elif status == -signal.SIGABRT and self._job.ranks > 1:
            self._hold_inquiry()
        else:
            cause, how = manner_of_death(status)
            self._convict(
                "crash",
                rank,
                step,
                cause,
                "\n".join([f"Rank {rank} {how} at step {step:,}.", *self._rank.last_stack()]),
            )

    def _convict(self, kind: str, rank: int | None, step: int, cause: str, message: str) -> None:
        """Only the first sentinel to get here speaks. The verdict then has every rank ended."""
        if self._board.announce(_CLAIM):
            with suppress(OSError):
                record_event(Path(self._job.run), kind, rank, step, cause=cause, message=message)
            notice(message, "red")
            self._board.announce(VERDICT)
        give_up = time.monotonic() + _ANSWER_S
        while VERDICT not in self._board.notices() and time.monotonic() < give_up:
            time.sleep(0.02)


def main() -> None:
    assignment = Assignment(**json.loads(sys.argv[1]))
    try:
        Sentinel(assignment).watch()
    finally:
        Path(assignment.stack_file).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
