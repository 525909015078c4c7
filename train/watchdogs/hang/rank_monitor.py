"""The monitor process next to each rank. It detects a hang or a crash, reports the culprit, and kills its rank.

It is a process rather than a thread, so that it still works when the rank is stopped, holds the GIL, or has died.
"""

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
from pangu_dialogue.train.launcher.coordination import STOP_REQUESTED, SharedFolder
from pangu_dialogue.train.launcher.launch import is_alive, is_reachable, wait_until
from pangu_dialogue.train.run.journal import record_event
from pangu_dialogue.train.watchdogs.hang.deadlines import START, STEP, Deadlines
from pangu_dialogue.train.watchdogs.hang.process_state import RankProcess, describe_exit
from pangu_dialogue.train.watchdogs.hang.verdict import Collective, RankSnapshot, explain, find_culprit

_POLL_S, _PUBLISH_EVERY_S = 0.25, 1.0
_REPLY_TIMEOUT_S = 1.0  # For the rank's answer to a request, and for another monitor's report.
_SNAPSHOTS_TIMEOUT_S = 3.5  # For the other monitors' snapshots.
_LOST_PEER_TIMEOUT_S = 2.0  # For a dead rank's own monitor to report the crash.
_USER_ERROR_TIMEOUT_S = 10.0  # For this rank to exit by itself after another rank's user error.
# A rank that reads or writes less than this in a second is only logging, which is not progress.
_MIN_PROGRESS_BYTES = 2**18

# The flags through which the monitors coordinate. When a job hangs, the first three are set in this order.
_SNAPSHOTS_REQUESTED, _REPORTER_CHOSEN, _FAULT_REPORTED = "snapshots-requested", "reporter-chosen", "fault-reported"
_ENDING_WITHOUT_FAULT = "ending-without-fault"


@dataclass
class MonitorConfig:
    """`first_host` is the address and port of rank 0's host, or None on that host."""

    run: str
    shared_folder: str
    rank: int
    ranks: int
    step_deadline_s: float | None
    stack_file: str
    node: int
    first_host: tuple[str, int] | None
    supervisor_pid: int | None


class RankMonitor:
    """Watches its parent process, the rank, which sends these JSON messages to standard input, one per line:

    phase, step, sequence, time        a new phase has begun
    progress                           slow work outside a step has advanced
    pending_collective, is_usual_call  the answer to a request, which is a newline on standard output
    lost_peer                          a collective has failed, because another rank is gone
    ended                              the rank is about to exit, and why
    """

    def __init__(self, config: MonitorConfig) -> None:
        self._config, self._shared = config, SharedFolder(Path(config.shared_folder))
        self._rank = RankProcess(os.getppid(), Path(config.stack_file))
        self._deadlines = Deadlines(config.step_deadline_s)
        # The latest value of each key that the rank has sent.
        self._state: dict[str, Any] = {"phase": START, "step": 0, "sequence": 0, "time": time.monotonic()}
        self._partial_line, self._rank_has_exited, self._stop_was_forwarded = b"", False, False
        self._idle_s = self._stopped_s = self._lost_peer_s = self._since_publish_s = self._ending_s = 0.0
        self._progress_count = self._job_progress_count = self._io_bytes = 0

    def watch(self) -> None:
        clock = time.monotonic()
        while True:
            self._read_messages(_POLL_S)
            # A long gap means that the monitor was suspended too, as on a sleeping laptop. It does not count.
            elapsed_s, clock = min(time.monotonic() - clock, 2 * _PUBLISH_EVERY_S), time.monotonic()
            flags = self._shared.flags()
            if "ended" in self._state:
                return self._handle_announced_exit(**self._state["ended"])
            self._ending_s += elapsed_s * (_ENDING_WITHOUT_FAULT in flags)
            # A rank that is still running long after another's user error is blocked in a collective with it.
            if _FAULT_REPORTED in flags or self._ending_s > _USER_ERROR_TIMEOUT_S:
                return self._rank.kill()
            if self._rank_has_exited:
                return self._handle_sudden_exit(flags)
            self._forward_stop_request(flags)
            self._advance_timers(elapsed_s)
            if (self._is_overdue() or _SNAPSHOTS_REQUESTED in flags) and _ENDING_WITHOUT_FAULT not in flags:
                self._diagnose_hang()
                return self._rank.kill()

    def _read_messages(self, timeout_s: float) -> None:
        if self._rank_has_exited or not select.select([0], [], [], timeout_s)[0]:
            return
        chunk = os.read(0, 2**16)
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        self._rank_has_exited = not chunk
        for message in map(json.loads, lines):
            if "phase" in message:
                self._deadlines.record(self._state["phase"], message["time"] - self._state["time"])
            if "phase" in message or "progress" in message:
                self._idle_s = 0.0
                self._progress_count += "progress" in message
            self._state |= message

    def _forward_stop_request(self, flags: set[str]) -> None:
        """SIGTERM makes the rank save and exit. It is also sent if the supervisor has died."""
        is_orphan = self._config.supervisor_pid is not None and not is_alive(self._config.supervisor_pid)
        if (STOP_REQUESTED in flags or is_orphan) and not self._stop_was_forwarded:
            self._stop_was_forwarded = True
            self._rank.send_signal(signal.SIGTERM)

    def _advance_timers(self, elapsed_s: float) -> None:
        self._idle_s += elapsed_s
        self._since_publish_s += elapsed_s
        self._stopped_s = self._stopped_s + elapsed_s if self._rank.is_stopped() else 0.0
        self._lost_peer_s += elapsed_s * self._state.get("lost_peer", False)
        if self._since_publish_s >= _PUBLISH_EVERY_S:
            self._since_publish_s = 0.0
            self._publish_progress()
            self._credit_progress_of_other_ranks()

    def _is_overdue(self) -> bool:
        is_late = self._idle_s > self._deadlines.of(self._state["phase"])
        return is_late or self._stopped_s > self._deadlines.of(STEP) or self._lost_peer_s > _LOST_PEER_TIMEOUT_S

    def _publish_progress(self) -> None:
        """Outside a step, reading or writing files counts as progress."""
        earlier_bytes, self._io_bytes = self._io_bytes, self._rank.io_bytes()
        if self._state["phase"] != STEP and self._io_bytes - earlier_bytes > _MIN_PROGRESS_BYTES:
            self._idle_s, self._progress_count = 0.0, self._progress_count + 1
        status = {key: self._state[key] for key in ("phase", "step", "sequence")}
        self._shared.write("heartbeat", self._config.rank, status | {"progress_count": self._progress_count})

    def _credit_progress_of_other_ranks(self) -> None:
        """A rank that waits while another one works, such as rank 0 writing a checkpoint, is not hanging."""
        half_deadline_s = self._deadlines.of(self._state["phase"]) / 2
        if self._idle_s <= half_deadline_s:  # There is no need to read every rank's file yet.
            self._job_progress_count = 0
            return
        statuses = self._shared.read_all("heartbeat", self._config.ranks).values()
        count = sum(status["progress_count"] for status in statuses if status["phase"] != STEP)
        if self._job_progress_count and count > self._job_progress_count:
            self._idle_s = half_deadline_s
        self._job_progress_count = count

    def _diagnose_hang(self) -> None:
        """Exchange snapshots with the other monitors, and report the rank that they point to."""
        rank, ranks, give_up = self._config.rank, self._config.ranks, time.monotonic() + _SNAPSHOTS_TIMEOUT_S
        self._shared.set_flag(_SNAPSHOTS_REQUESTED)
        local_snapshot = self._take_snapshot()
        self._shared.write("snapshot", rank, asdict(local_snapshot))
        while len(written := self._shared.read_all("snapshot", ranks)) < ranks and time.monotonic() < give_up:
            if _REPORTER_CHOSEN in self._shared.flags():
                break
            time.sleep(_POLL_S)
        snapshots = {other: RankSnapshot.from_json(values) for other, values in written.items()}
        snapshots[rank] = local_snapshot
        verdict = find_culprit(snapshots, ranks)
        shown = local_snapshot if verdict.rank is None else snapshots.get(verdict.rank, local_snapshot)
        kind, verb = ("crash", "has failed") if verdict.cause == "aborted" else ("hang", "hangs")
        when = f"at step {shown.step:,} ({shown.phase}), {self._idle_s:.0f} s after its last progress"
        message = f"The job {verb} {when}. {explain(verdict, snapshots)}"
        self._report_fault(kind, verdict.rank, shown.step, verdict.cause, message)

    def _take_snapshot(self) -> RankSnapshot:
        snapshot = RankSnapshot(
            self._state["phase"],
            self._state["step"],
            lost_peer=self._state.get("lost_peer", False),
            node=self._config.node,
            reaches_first_host=self._config.first_host is None or is_reachable(*self._config.first_host),
        )
        if self._rank_has_exited:
            return replace(snapshot, aborted=True, stack=self._rank.last_stack())
        with suppress(OSError):
            os.write(1, b"\n")  # Ask the rank's background thread which collective is pending.
        give_up = time.monotonic() + _REPLY_TIMEOUT_S
        while "pending_collective" not in self._state and not self._rank_has_exited and time.monotonic() < give_up:
            self._read_messages(0.05)
        if "pending_collective" in self._state:
            collective = self._state["pending_collective"]
            snapshot.pending_collective = collective and Collective(*collective)
            snapshot.is_usual_call = self._state["is_usual_call"]
        else:
            snapshot.unresponsive = "stopped" if self._rank.is_stopped() else "frozen"
        snapshot.stack = self._rank.dump_stack()
        return snapshot

    def _handle_announced_exit(self, how: str, error: str = "") -> None:
        rank, step = self._config.rank, self._state["step"]
        if how == "crash":
            self._report_fault("crash", rank, step, "exception", f"Rank {rank} has crashed at step {step:,}: {error}")
        elif how == "exit":
            message = f"Rank {rank} has exited early, at step {step:,} ({error})."
            self._report_fault("crash", rank, step, "exit", message)
        elif how == "user_error" and self._shared.set_flag(_ENDING_WITHOUT_FAULT):
            with suppress(OSError):
                record_event(Path(self._config.run), "error", rank, step, message=error)

    def _handle_sudden_exit(self, flags: set[str]) -> None:
        rank, step, status = self._config.rank, self._state["step"], self._rank.exit_status()
        # Not a fault: the launcher is cleaning up after a user error, or someone stopped the run during start-up.
        if _ENDING_WITHOUT_FAULT in flags or status == -signal.SIGTERM or self._stop_was_forwarded:
            self._shared.set_flag(_ENDING_WITHOUT_FAULT)
        elif status == -signal.SIGABRT and self._config.ranks > 1:
            self._diagnose_hang()  # NCCL aborts a rank that has lost a peer, so another rank may be at fault.
        else:
            cause, description = describe_exit(status)
            message = "\n".join([f"Rank {rank} {description} at step {step:,}.", *self._rank.last_stack()])
            self._report_fault("crash", rank, step, cause, message)

    def _report_fault(self, kind: str, rank: int | None, step: int, cause: str, message: str) -> None:
        """Only the first monitor to get here writes the event. The others then see the flag and kill their ranks."""
        if self._shared.set_flag(_REPORTER_CHOSEN):
            with suppress(OSError):
                record_event(Path(self._config.run), kind, rank, step, cause=cause, message=message)
            notice(message, "red")
            self._shared.set_flag(_FAULT_REPORTED)
        wait_until(lambda: _FAULT_REPORTED in self._shared.flags(), _REPLY_TIMEOUT_S, poll_s=0.02)


def main() -> None:
    config = MonitorConfig(**json.loads(sys.argv[1]))
    try:
        RankMonitor(config).watch()
    finally:
        Path(config.stack_file).unlink(missing_ok=True)


if __name__ == "__main__":
    main()
