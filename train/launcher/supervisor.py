"""The process behind `pangu-dialogue train`. It launches the ranks, and restarts them after a fault.

The watchdogs report a fault as an event in events.jsonl. The supervisor polls that file, tests the suspect device
alone (retest.py), excludes it if it is faulty, and starts a new attempt, which resumes from the last checkpoint.
"""

import math
import os
import signal
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import psutil

from pangu_dialogue.console import USER_ERROR_STATUS, notice, warn
from pangu_dialogue.train.config import RunConfig
from pangu_dialogue.train.launcher.coordination import FAULT_STATUS, SUPERVISOR_VARIABLE, request_stop
from pangu_dialogue.train.launcher.launch import (
    JOB_VARIABLE,
    MAIN_SCRIPT,
    launched,
    new_job_id,
    run_on_hosts,
    signal_ranks,
)
from pangu_dialogue.train.launcher.placement import Placement, Slot
from pangu_dialogue.train.launcher.rank_parent import RestartHandshake
from pangu_dialogue.train.launcher.retest import MIN_SPEED_RATIO, RETEST_COMMAND, RetestResult, retest
from pangu_dialogue.train.recipes import encode_config, stage_configs
from pangu_dialogue.train.run.journal import EVENTS, FAULT_KINDS, Entry, read_lines, record_event

_POLL_S, _MAX_CORRUPTIONS_PER_DEVICE = 0.2, 2
# After a fault, the rank monitors kill the ranks at once. After a stop request, the ranks finish their step and save.
_EXIT_AFTER_FAULT_S, _SAVE_TIMEOUT_S = 0.5, 1800


@dataclass
class Attempt:
    """One start of the ranks. `events` holds the events that it has written, each with the folder of its stage."""

    placement: Placement
    events: list[tuple[Path, Entry]] = field(default_factory=list)
    straggler: tuple[Path, Entry] | None = None
    status: int = 0

    def latest(self, *kinds: str) -> tuple[Path, Entry] | None:
        return next((found for found in reversed(self.events) if found[1].get("kind") in kinds), None)


class Launch(NamedTuple):
    launcher: psutil.Popen
    handshake: RestartHandshake


class Supervisor:
    """`script`, `arguments` and `retest_command` let a drill replace the ranks and the retest, to inject faults."""

    def __init__(
        self,
        config: RunConfig,
        *,
        script: Path = MAIN_SCRIPT,
        arguments: Sequence[str] = (),
        retest_command: Sequence[str] = RETEST_COMMAND,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._config, self._script, self._retest_command = config, script, retest_command
        self._arguments = [f"--encoded-config={encode_config(config)}", *arguments]
        self._variables = {SUPERVISOR_VARIABLE: str(os.getpid()), **(variables or {})}
        self._folders = [stage.output_dir for stage in stage_configs(config).values()]
        self._corruptions, self._retested_stragglers = Counter[Slot](), set[Slot]()
        self._signal = 0

    def run(self, placement: Placement) -> int:
        """Start attempts until the run finishes or cannot go on. Returns the exit status."""
        failures, saved, job = 0, self._checkpoints(), None
        with self._deferring_signals(), ExitStack() as launch:
            while True:
                earlier_events = {folder: len(read_lines(folder / EVENTS)) for folder in self._folders}
                if job:
                    job.handshake.restart()
                else:
                    launch.close()
                    job = launch.enter_context(self._launch(placement))
                attempt = self._wait_for_attempt(job, Attempt(placement), earlier_events)
                if (status := self._final_status(attempt)) is not None:
                    return status
                new_checkpoints = self._checkpoints() - saved
                failures, saved = 1 if new_checkpoints else failures + 1, saved | new_checkpoints
                if failures > self._config.watchdog.max_restarts:
                    notice(
                        f"Giving up after {failures - 1} restarts without a new checkpoint (watchdog.max_restarts).",
                        "red",
                    )
                    return FAULT_STATUS
                if not job.handshake.parents_are_ready(len(placement.slots)):
                    launch.close()  # Leftover processes would disturb the retest.
                    job = None
                placement = self._recover(attempt)
                if not placement.slots:
                    notice("No sound device is left. Mend or replace one, and run the same command again.", "red")
                    return FAULT_STATUS
                if self._signal:
                    return 128 + self._signal
                if job and (placement != attempt.placement or job.launcher.poll() is not None):
                    job = None

    @contextmanager
    def _launch(self, placement: Placement) -> Iterator[Launch]:
        job_id = new_job_id()
        with (
            closing(RestartHandshake(self._config.output_dir, job_id)) as handshake,
            launched(self._script, self._arguments, placement, self._variables | {JOB_VARIABLE: job_id}) as launcher,
        ):
            yield Launch(launcher, handshake)

    def _checkpoints(self) -> set[Path]:
        return {path for folder in self._folders for path in folder.glob("checkpoints/step-*")}

    @contextmanager
    def _deferring_signals(self) -> Iterator[None]:
        def note(number: int, _: FrameType | None) -> None:
            if self._signal:  # A second signal means: exit now, without waiting for a save.
                raise SystemExit(128 + number)
            self._signal = number

        earlier = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _wait_for_attempt(self, job: Launch, attempt: Attempt, earlier_events: Mapping[Path, int]) -> Attempt:
        """Poll until the job exits or reports a fault. `earlier_events` is how many events each folder had before."""
        give_up = math.inf
        while True:
            time.sleep(_POLL_S)
            status = job.launcher.poll()
            attempt.events = [
                (folder, event)
                for folder, count in earlier_events.items()
                for event in read_lines(folder / EVENTS)[count:]
            ]
            if status is not None or time.monotonic() > give_up:
                attempt.status = FAULT_STATUS if status is None else int(status)
                return attempt
            attempt.straggler = attempt.straggler or self._costly_straggler(attempt)
            if attempt.latest(*FAULT_KINDS):
                job.handshake.hold()
                give_up = min(give_up, time.monotonic() + _EXIT_AFTER_FAULT_S)
            elif self._signal or attempt.straggler:
                for folder in self._folders:
                    request_stop(folder)
                if give_up == math.inf:
                    # The monitors forward the request, but they may be disabled or not started yet.
                    signal_ranks(job.launcher, signal.SIGTERM)
                has_started = attempt.latest("start", "resume")
                give_up = min(give_up, time.monotonic() + (_SAVE_TIMEOUT_S if has_started else 0))

    def _costly_straggler(self, attempt: Attempt) -> tuple[Path, Entry] | None:
        """A straggler is worth a restart only if the job would be faster without it."""
        slots = attempt.placement.slots
        for folder, event in attempt.events:
            if event.get("kind") == "straggler" and event["cause"] == "compute":
                costs_more = event["slowdown"] > max(len(slots) / (len(slots) - 1), 1 / MIN_SPEED_RATIO)
                if (
                    costs_more
                    and self._config.watchdog.max_restarts
                    and slots[event["rank"]] not in self._retested_stragglers
                ):
                    return folder, event
        return None

    def _final_status(self, attempt: Attempt) -> int | None:
        """The status to exit with, or None if the job should be restarted."""
        # Status 0 is not enough: the launcher also returns it when one of its own processes was killed.
        last = attempt.latest("start", "resume", "finish", *FAULT_KINDS)
        is_done = (self._folders[-1] / "model").exists() and (last is None or last[1]["kind"] == "finish")
        if attempt.status == 0 and is_done:
            return 0
        if self._signal:
            return 128 + self._signal
        if attempt.latest(*FAULT_KINDS):
            return None
        if attempt.status == USER_ERROR_STATUS or attempt.latest("error"):
            return USER_ERROR_STATUS
        if stop := attempt.latest("stop"):
            return None if attempt.straggler else 128 + int(stop[1]["signal"])
        return None

    def _recover(self, attempt: Attempt) -> Placement:
        """Retest the suspect, write the `restart` event, and return the devices for the next attempt."""
        slots, faulty = attempt.placement.slots, set[Slot]()
        folder, event = (
            attempt.latest(*FAULT_KINDS) or attempt.straggler or attempt.latest("start", "resume") or (None, {})
        )
        rank = event.get("rank") if event.get("kind") in (*FAULT_KINDS, "straggler") else None
        finding = (
            "No rank is to blame."
            if event
            else f"The job has ended with status {attempt.status} before its first step."
        )
        if rank is not None:
            result = self._retest(attempt, rank, event["kind"])
            finding = f"Rank {rank} ({slots[rank]}), tested alone, {result.finding}."
            if not result.is_healthy:
                faulty = {
                    slot
                    for slot in slots
                    if slot == slots[rank] or (result.whole_host and slot.host == slots[rank].host)
                }
        if lost := run_on_hosts(attempt.placement.other_hosts, ["true"], self._variables):
            finding += f" There is no answer from {', '.join(lost)}."
            faulty |= {slot for slot in slots if slot.host in lost}
        placement = attempt.placement.without(faulty)
        if placement.slots:
            excluded = sorted(map(str, faulty))
            without = f" without {', '.join(excluded)}" if faulty else ""
            message = f"{finding} Restarting on {len(placement.slots)} of {len(slots)} ranks{without}."
            warn(message)
            if folder is not None:
                record_event(folder, "restart", rank, event["step"], excluded=excluded, message=message)
        else:
            warn(finding)
        return placement

    def _retest(self, attempt: Attempt, rank: int, kind: str) -> RetestResult:
        slot, start = attempt.placement.slots[rank], attempt.latest("start", "resume")
        self._corruptions[slot] += kind == "corruption"
        if self._corruptions[slot] > _MAX_CORRUPTIONS_PER_DEVICE:
            return RetestResult(False, "cannot be trusted: it keeps miscalculating")
        result = retest(
            self._retest_command, slot, rank, start[1] if start else None, kind == "straggler", self._variables
        )
        if kind == "straggler":
            self._retested_stragglers.add(slot)
        return result
