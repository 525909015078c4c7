"""Keep a run going: after a fault, re-test the suspect, leave it out if it is bad, and resume."""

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
from pangu_dialogue.train.launcher.coordination import FAULT_STATUS, SUPERVISOR_VARIABLE, ask_to_stop
from pangu_dialogue.train.launcher.launch import (
    JOB_VARIABLE,
    MAIN_SCRIPT,
    launched,
    new_job_mark,
    run_on_hosts,
    signal_ranks,
)
from pangu_dialogue.train.launcher.placement import Placement, Slot
from pangu_dialogue.train.launcher.rank_parent import Keepers
from pangu_dialogue.train.launcher.retest import RETEST_COMMAND, SLOW_SHARE, Retest, retest
from pangu_dialogue.train.recipes import encode_config, stage_configs
from pangu_dialogue.train.run.journal import EVENTS, FAULT_KINDS, Entry, read_lines, record_event

_POLL_S, _FORGIVEN_CORRUPTIONS = 0.2, 2
# After a verdict, the sentinels end the ranks at once. After a request to stop, ranks finish their step and save.
_AFTER_VERDICT_S, _TO_SAVE_S = 0.5, 1800


@dataclass
class Attempt:
    """`events` are those that it has written, each with the folder of its stage."""

    placement: Placement
    events: list[tuple[Path, Entry]] = field(default_factory=list)
    straggler: tuple[Path, Entry] | None = None
    status: int = 0

    def latest(self, *kinds: str) -> tuple[Path, Entry] | None:
        return next((each for each in reversed(self.events) if each[1].get("kind") in kinds), None)


class Launch(NamedTuple):
    launcher: psutil.Popen
    keepers: Keepers


class Supervisor:
    """A drill names its own `script` and `retest_command`, which inject its faults."""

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
        self._corruptions, self._cleared_of_lagging = Counter[Slot](), set[Slot]()
        self._signal = 0

    def run(self, placement: Placement) -> int:
        """Returns the exit status."""
        fruitless, saved, job = 0, self._checkpoints(), None
        with self._noting_signals(), ExitStack() as launch:
            while True:
                known = {folder: len(read_lines(folder / EVENTS)) for folder in self._folders}
                if job:
                    job.keepers.restart()
                else:
                    launch.close()
                    job = launch.enter_context(self._launch(placement))
                attempt = self._follow(job, Attempt(placement), known)
                if (status := self._final_status(attempt)) is not None:
                    return status
                fruitless, saved = 1 if self._checkpoints() - saved else fruitless + 1, saved | self._checkpoints()
                if fruitless > self._config.watchdog.max_restarts:
                    notice(
                        f"Giving up after {fruitless - 1} restarts without a new checkpoint (watchdog.max_restarts).",
                        "red",
                    )
                    return FAULT_STATUS
                if not job.keepers.are_ready(len(placement.slots)):
                    launch.close()  # What is left of the job would disturb the suspect's test.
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
        mark = new_job_mark()
        with (
            closing(Keepers(self._config.output_dir, mark)) as keepers,
            launched(self._script, self._arguments, placement, self._variables | {JOB_VARIABLE: mark}) as launcher,
        ):
            yield Launch(launcher, keepers)

    def _checkpoints(self) -> set[Path]:
        return {path for folder in self._folders for path in folder.glob("checkpoints/step-*")}

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        def note(number: int, _: FrameType | None) -> None:
            if self._signal:  # Whoever asks twice does not want to wait for a save.
                raise SystemExit(128 + number)
            self._signal = number

        earlier = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _follow(self, job: Launch, attempt: Attempt, known: Mapping[Path, int]) -> Attempt:
        """`known` counts the events that each folder had before."""
        give_up = math.inf
        while True:
            time.sleep(_POLL_S)
            status = job.launcher.poll()
            attempt.events = [(at, event) for at in self._folders for event in read_lines(at / EVENTS)[known[at] :]]
            if status is not None or time.monotonic() > give_up:
                attempt.status = FAULT_STATUS if status is None else int(status)
                return attempt
            attempt.straggler = attempt.straggler or self._straggler_worth_a_stop(attempt)
            if attempt.latest(*FAULT_KINDS):
                job.keepers.hold()
                give_up = min(give_up, time.monotonic() + _AFTER_VERDICT_S)
            elif self._signal or attempt.straggler:
                for folder in self._folders:
                    ask_to_stop(folder)
                if give_up == math.inf:
                    signal_ranks(job.launcher, signal.SIGTERM)  # Without sentinels, nothing would pass the request on.
                has_started = attempt.latest("start", "resume")
                give_up = min(give_up, time.monotonic() + (_TO_SAVE_S if has_started else 0))

    def _straggler_worth_a_stop(self, attempt: Attempt) -> tuple[Path, Entry] | None:
        """Only one that costs the job more than doing without it would."""
        slots = attempt.placement.slots
        for folder, event in attempt.events:
            if event.get("kind") == "straggler" and event["cause"] == "compute":
                costs_more = event["slowdown"] > max(len(slots) / (len(slots) - 1), 1 / SLOW_SHARE)
                if (
                    costs_more
                    and self._config.watchdog.max_restarts
                    and slots[event["rank"]] not in self._cleared_of_lagging
                ):
                    return folder, event
        return None

    def _final_status(self, attempt: Attempt) -> int | None:
        """None if a restart may help."""
        # The launcher also reports success when one of its own processes was killed.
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
        slots, unfit = attempt.placement.slots, set[Slot]()
        folder, event = (
            attempt.latest(*FAULT_KINDS) or attempt.straggler or attempt.latest("start", "resume") or (None, {})
        )
        rank = event.get("rank") if event.get("kind") in (*FAULT_KINDS, "straggler") else None
        finding = (
            "No rank is suspect." if event else f"The job has ended with status {attempt.status} before its first step."
        )
        if rank is not None:
            result = self._retest(attempt, rank, event["kind"])
            finding = f"Rank {rank} ({slots[rank]}), tested alone, {result.finding}."
            if not result.is_sound:
                unfit = {
                    slot
                    for slot in slots
                    if slot == slots[rank] or (result.whole_host and slot.host == slots[rank].host)
                }
        if lost := run_on_hosts(attempt.placement.other_hosts, ["true"], self._variables):
            finding += f" There is no answer from {', '.join(lost)}."
            unfit |= {slot for slot in slots if slot.host in lost}
        placement = attempt.placement.without(unfit)
        if placement.slots:
            excluded = sorted(map(str, unfit))
            without = f" without {', '.join(excluded)}" if unfit else ""
            message = f"{finding} Restarting on {len(placement.slots)} of {len(slots)} ranks{without}."
            warn(message)
            if folder is not None:
                record_event(folder, "restart", rank, event["step"], excluded=excluded, message=message)
        else:
            warn(finding)
        return placement

    def _retest(self, attempt: Attempt, rank: int, kind: str) -> Retest:
        slot, start = attempt.placement.slots[rank], attempt.latest("start", "resume")
        self._corruptions[slot] += kind == "corruption"
        if self._corruptions[slot] > _FORGIVEN_CORRUPTIONS:
            return Retest(False, "cannot be trusted: it keeps miscalculating")
        result = retest(
            self._retest_command, slot, rank, start[1] if start else None, kind == "straggler", self._variables
        )
        if kind == "straggler":
            self._cleared_of_lagging.add(slot)
        return result
