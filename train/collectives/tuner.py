"""Online tuning. The leader searches and keeps the table, and all ranks switch to its choices together."""

import json
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from pangu_dialogue.console import warn
from pangu_dialogue.folders import FolderKind
from pangu_dialogue.train.backend.process_group import DistributedJob
from pangu_dialogue.train.collectives.choices import DEFAULT, Choice, Key, is_in_space, space_of
from pangu_dialogue.train.collectives.router import Router
from pangu_dialogue.train.collectives.search import TuningSearch

TUNING_TABLE = FolderKind("tuning table", "table.json")


class Tuner:
    """`folder` holds this cluster's table. `report` is called on the leader for each settled choice and each failure.

    `switching` wraps the creation of communicators, which can take far longer than a step.
    """

    def __init__(
        self,
        job: DistributedJob,
        router: Router,
        folder: Path,
        report: Callable[[str], None],
        switching: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self._switching = switching
        self._job, self._router, self._folder, self._report = job, router, folder, report
        self._backend = "nccl" if job.device.type == "cuda" else "gloo"
        self._searches: dict[Key, TuningSearch] = {}
        with job.failing_together():
            self._saved = self._read() if job.rank.is_leader else {}
        self._written: Any = None

    @property
    def is_settled(self) -> bool:
        """Meaningful only on the leader, which runs the searches."""
        return all(search.settled for search in self._searches.values())

    def after_step(self, timings: Mapping[Key, float]) -> None:
        """Every rank must call this."""
        keys = [key for key in timings if space_of(key, self._backend)]
        for key in keys if self._job.rank.is_leader else ():
            self._record(key, timings[key])
        wanted = dict(zip(keys, self._broadcast_choices(keys), strict=True))
        if changes := {key: choice for key, choice in wanted.items() if choice != self._router.table.get(key, DEFAULT)}:
            with self._switching():
                self._router.switch(
                    self._router.table | {key: self._first_working(key, choice) for key, choice in changes.items()}
                )

    def _first_working(self, key: Key, choice: Choice) -> Choice:
        """`choice` if it gives the right sum, or else the next choice of the search that does."""
        while choice != DEFAULT and not self._router.prepare(choice):
            if self._job.rank.is_leader:
                self._report(f"{_describe_key(key)}: {choice} has failed, and is left out.")
                self._searches[key].record(math.inf)
            (choice,) = self._broadcast_choices([key])
        return choice

    def close(self) -> None:
        if self._job.rank.is_leader:
            self._save(is_running=False)

    def _record(self, key: Key, seconds: float) -> None:
        if key not in self._searches:  # The first time is discarded: it includes setting up connections and buffers.
            self._searches[key] = TuningSearch(space_of(key, self._backend), *self._saved.get(key, (None, [])))
            return
        search, before = self._searches[key], self._searches[key].settled
        search.record(seconds)
        if search.settled != before:
            news = (
                f"settled on {search.settled}" if search.settled else "the timings have drifted, so it is tuned again"
            )
            self._report(f"{_describe_key(key)}: {news}.")

    def _broadcast_choices(self, keys: list[Key]) -> list[Choice]:
        if not keys:
            return []
        choices = None
        if self._job.rank.is_leader:
            choices = [self._searches[key].choice for key in keys]
            self._save(is_running=True)
        return [Choice(name, tuple(resources)) for name, resources in self._job.share(choices)[0]]

    def _read(self) -> dict[Key, tuple[Choice | None, list[Choice]]]:
        """A choice that was being tried when a run died may have caused that, so it counts as failed."""
        saved = {}
        try:
            for entry in (TUNING_TABLE.read_manifest(self._folder) or {"entries": []})["entries"]:
                key = Key(entry["collective"], entry["size"])
                settled, *failed = (
                    stored and Choice(stored[0], tuple(stored[1]))
                    for stored in (entry["settled"], entry["on_trial"], *entry["failed"])
                )
                usable = settled if settled and is_in_space(space_of(key, self._backend), settled) else None
                saved[key] = usable, [choice for choice in failed if choice and choice != DEFAULT]
        except (LookupError, TypeError):
            warn(f"{self._folder / TUNING_TABLE.manifest} is damaged, so the tuning starts afresh.")
            return {}
        return saved

    def _save(self, *, is_running: bool) -> None:
        entries = {key: (settled, None, failed) for key, (settled, failed) in self._saved.items()}
        on_trial: dict[Key, Choice] = {}
        for key, search in self._searches.items():
            entries[key] = search.settled or self._saved.get(key, (None,))[0], None, sorted(search.failed)
            if is_running and not search.settled and search.choice != entries[key][0]:
                on_trial[key] = search.choice
        listed = [
            {**key._asdict(), "settled": settled, "on_trial": on_trial.get(key), "failed": failed}
            for key, (settled, _, failed) in sorted(entries.items())
        ]
        if (text := json.dumps(listed)) != self._written:
            self._written = text
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                TUNING_TABLE.write_manifest(self._folder, {"entries": listed})
            except OSError as error:  # Not a reason to stop training.
                warn(f"The tuning table cannot be saved ({error}). Set XDG_CACHE_HOME to a writable folder.")


def _describe_key(key: Key) -> str:
    return f"{key.collective} of up to {key.size // 1024:,} KiB"
