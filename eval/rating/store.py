"""The database of tasks and ratings, ratings.sqlite. Every change is on disk before the call returns."""

import json
import secrets
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from pangu_dialogue.errors import ConfigError, OutputError, PanguDialogueError
from pangu_dialogue.eval.data.items import seeded_hash
from pangu_dialogue.eval.rating.form import Task
from pangu_dialogue.folders import FolderKind

RATINGS, DATABASE = FolderKind("ratings", "ratings.json"), "ratings.sqlite"
PERSON, MODEL = "person", "model"
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS tasks (
    id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, task TEXT NOT NULL, chatting_with TEXT
);
CREATE TABLE IF NOT EXISTS ratings (
    task INTEGER NOT NULL REFERENCES tasks, labelled_by TEXT NOT NULL CHECK (labelled_by IN ('{PERSON}', '{MODEL}')),
    rater TEXT NOT NULL, answers TEXT NOT NULL, time REAL NOT NULL, PRIMARY KEY (task, labelled_by, rater)
);
PRAGMA user_version = {RATINGS.version};
"""


class Rating(NamedTuple):
    task: int
    labelled_by: str
    rater: str
    answers: dict[str, int]


class Store:
    """Several threads and processes may use the same folder at once."""

    def __init__(self, folder: Path, *, create: bool) -> None:
        self.folder = folder
        if not (manifest := RATINGS.read_manifest(folder)):
            if not create:
                raise PanguDialogueError(f"{folder}: there are no ratings here. Give the --out of `eval rate`.")
            RATINGS.check_writable(folder)
            folder.mkdir(parents=True, exist_ok=True)
            RATINGS.write_manifest(folder, manifest := {"salt": secrets.randbits(48)})
        self._salt = manifest["salt"]
        with self._transaction() as database:
            if not database.execute("PRAGMA user_version").fetchone()[0]:
                database.executescript(_SCHEMA)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.folder / DATABASE, timeout=60)) as database, database:
                database.execute("PRAGMA synchronous = EXTRA")
                yield database
        except sqlite3.DatabaseError as error:
            raise StoreError(
                f"{self.folder / DATABASE}: {error}. Check the disk, or put a copy of the file back."
            ) from None

    def judge_models(self) -> dict[str, str]:
        """For each judge's name, the model that its server says has answered."""
        return dict((RATINGS.read_manifest(self.folder) or {}).get("judge_models", {}))

    def record_judge_model(self, judge: str, model: str) -> None:
        if judge not in (models := self.judge_models()):
            RATINGS.write_manifest(self.folder, {"salt": self._salt, "judge_models": models | {judge: model}})
        elif models[judge] != model:
            raise ConfigError(
                f"{judge}: {model} has answered, and its earlier ratings in {self.folder} are by {models[judge]}. "
                "Name a fixed version, or choose another folder."
            )

    def is_swapped(self, task: int, rater: str) -> bool:
        """Whether this rater sees the two sides swapped. It is random for each rater and task, but stable."""
        return bool(seeded_hash(self._salt, str(task), rater) & 1)

    def add_tasks(self, tasks: Iterable[Task]) -> None:
        """Tasks that are already stored are skipped."""
        texts = [task.model_dump_json() for task in tasks]
        with self._transaction() as database:
            rows = [(f"{seeded_hash(0, text):016x}", text) for text in texts]
            database.executemany("INSERT OR IGNORE INTO tasks (key, task) VALUES (?, ?)", rows)

    def start_chat(self, key: str, task: Task, rater: str) -> int | None:
        """Store a new live chat, and return its task number. Return None if the key is already stored."""
        with self._transaction() as database:
            row = (key, task.model_dump_json(), rater)
            added = database.execute("INSERT OR IGNORE INTO tasks (key, task, chatting_with) VALUES (?, ?, ?)", row)
            return added.lastrowid if added.rowcount else None

    def extend_chat(self, number: int, before: Task, after: Task) -> None:
        """Does nothing if the chat has been rated, or was continued in another window."""
        with self._transaction() as database:
            database.execute(
                "UPDATE tasks SET task = ? WHERE id = ? AND task = ? AND chatting_with IS NOT NULL",
                (after.model_dump_json(), number, before.model_dump_json()),
            )

    def keys(self) -> set[str]:
        with self._transaction() as database:
            return {key for (key,) in database.execute("SELECT key FROM tasks")}

    def task(self, number: int, rater: str) -> tuple[Task, bool]:
        """Return the task, and whether this rater may still chat in it."""
        with self._transaction() as database:
            row = database.execute("SELECT task, chatting_with FROM tasks WHERE id = ?", (number,)).fetchone()
        if not row or row[1] not in (None, rater):
            raise PanguDialogueError(f"There is no task {number} for you. Reload the page.")
        return Task.model_validate_json(row[0]), row[1] is not None

    def next_task(self, rater: str, raters_per_task: int) -> int | None:
        """The rater's unfinished chat if there is one, or else the task that is closest to having enough ratings."""
        query = """
            SELECT id FROM tasks LEFT JOIN ratings ON ratings.task = id AND labelled_by = :person
            WHERE coalesce(chatting_with, :rater) = :rater GROUP BY id
            HAVING count(rater) < :enough AND NOT total(rater = :rater)
            ORDER BY chatting_with IS NULL, count(rater) DESC, id LIMIT 1
        """
        with self._transaction() as database:
            row = database.execute(query, {"person": PERSON, "rater": rater, "enough": raters_per_task}).fetchone()
        return row and int(row[0])

    def rated_by(self, labelled_by: str, rater: str) -> set[int]:
        with self._transaction() as database:
            rows = database.execute(
                "SELECT task FROM ratings WHERE labelled_by = ? AND rater = ?", (labelled_by, rater)
            )
            return {task for (task,) in rows}

    def add_rating(self, rating: Rating) -> None:
        """Replace this rater's earlier rating of the task, if any, and close the task's live chat."""
        with self._transaction() as database:
            row = (*rating[:3], json.dumps(rating.answers), time.time())
            database.execute("INSERT OR REPLACE INTO ratings VALUES (?, ?, ?, ?, ?)", row)
            database.execute("UPDATE tasks SET chatting_with = NULL WHERE id = ?", (rating.task,))

    def contents(self) -> tuple[dict[int, Task], Sequence[Rating]]:
        """The finished tasks, and all ratings."""
        with self._transaction() as database:
            rows = database.execute("SELECT task, labelled_by, rater, answers FROM ratings ORDER BY 1, 2, 3").fetchall()
            tasks = database.execute("SELECT id, task FROM tasks WHERE chatting_with IS NULL").fetchall()
        ratings = [Rating(task, labelled_by, rater, json.loads(answers)) for task, labelled_by, rater, answers in rows]
        return {number: Task.model_validate_json(task) for number, task in tasks}, ratings


class StoreError(OutputError):
    """The database could not be read or written. The rating page reports this as a server error."""
