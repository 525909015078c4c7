"""The report on a folder of ratings. People form one panel and each judge model another; panels are never mixed."""

import csv
import io
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy.special import bdtr

from pangu_dialogue.console import warn
from pangu_dialogue.eval.metrics.agreement import krippendorff_alpha, majority, pairwise_agreement
from pangu_dialogue.eval.metrics.intervals import groups_of, mean
from pangu_dialogue.eval.rating.form import CRITERIA, PREFERENCE, SCALE, TIE, Field, Task
from pangu_dialogue.eval.rating.store import MODEL, PERSON, RATINGS, Rating, Store
from pangu_dialogue.eval.reports.files import write_report
from pangu_dialogue.folders import CHECKSUMS, FolderKind, file_checksum, write_text

RATING_REPORT = FolderKind("rating report", "report.json")
# For each task and question, the marks that its raters gave.
Marks = Mapping[tuple[int, Field], Sequence[int]]


def write_rating_report(store: Store) -> dict[str, Any]:
    """Write report.json, report.html and a CSV file for each kind of rater into the store's folder."""
    tasks, ratings = store.contents()
    by_people = [rating for rating in ratings if rating.labelled_by == PERSON]
    by_models = [rating for rating in ratings if rating.labelled_by == MODEL]
    judge_models = store.judge_models()
    report = {
        "tasks": len(tasks),
        "people": _panel(tasks, by_people) if by_people else None,
        "model_labelled": {
            judge: _judge_panel(tasks, [rating for rating in by_models if rating.rater == judge])
            | {"answered_by": judge_models.get(judge)}
            for judge in sorted({rating.rater for rating in by_models})
        },
    }
    csv_files = {name: rows for name, rows in (("ratings.csv", by_people), ("model-labelled.csv", by_models)) if rows}
    RATINGS.check_writable(store.folder)
    with _backing_up_edited_files(store.folder, [*csv_files, "report.html", RATING_REPORT.manifest]):
        for name, rows in csv_files.items():
            write_text(store.folder / name, _as_csv(tasks, rows))
        write_report(RATING_REPORT, store.folder, "ratings", report, criteria=CRITERIA)
    return report


@contextmanager
def _backing_up_edited_files(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """Before the block rewrites these files, rename any that the user has edited since they were last written.

    Other commands refuse to overwrite edits. Here that would leave a rating server without its report when it stops.
    """
    written = dict((CHECKSUMS.read_manifest(folder) or {}).get("files", {}))
    for path in (folder / name for name in names):
        if path.is_file() and file_checksum(path) != written.get(path.name):
            backups = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
            kept = path.rename(next(backup for backup in backups if not backup.exists()))
            warn(f"{path} {'has' if path.name in written else 'may have'} been edited, so it is kept as {kept.name}.")
    yield
    CHECKSUMS.write_manifest(folder, {"files": written | {name: file_checksum(folder / name) for name in names}})


def _systems_of(task: Task) -> tuple[str, ...]:
    return tuple(transcript.system for transcript in task.transcripts)


def _judge_panel(tasks: Mapping[int, Task], ratings: Sequence[Rating]) -> dict[str, Any]:
    """A judge is asked about every task, so a system is scored on a criterion only if no rating is missing."""
    names = {number: " vs ".join(_systems_of(task)) for number, task in tasks.items()}
    wanted, rated = Counter(names.values()), Counter(names[rating.task] for rating in ratings)
    covered = Counter(
        (names[rating.task], criterion)
        for rating in ratings
        for criterion in {Field.named(field).criterion for field in rating.answers}
    )

    def complete_part(rating: Rating) -> Rating:
        system, answers = names[rating.task], rating.answers.items()
        kept = {
            field: mark for field, mark in answers if covered[system, Field.named(field).criterion] == wanted[system]
        }
        return rating._replace(answers=kept)

    unrated = {name: wanted[name] - done for name, done in sorted(rated.items()) if done < wanted[name]}
    return _panel(tasks, list(map(complete_part, ratings))) | {"unrated": unrated}


def _panel(tasks: Mapping[int, Task], ratings: Sequence[Rating]) -> dict[str, Any]:
    marks = defaultdict[tuple[int, Field], list[int]](list)
    for rating in ratings:
        for name, value in rating.answers.items():
            marks[rating.task, Field.named(name)].append(value)
    by_systems = defaultdict[tuple[str, ...], dict[tuple[int, Field], list[int]]](dict)
    for (task, field), given in marks.items():
        by_systems[_systems_of(tasks[task])][task, field] = given
    by_criterion = {
        name: [given for (_, field), given in marks.items() if field.criterion == name] for name in CRITERIA
    }
    return {
        "raters": len({rating.rater for rating in ratings}),
        "ratings": len(ratings),
        "systems": {
            names[0]: _system_scores(tasks, part) for names, part in sorted(by_systems.items()) if len(names) == 1
        },
        "side_by_side": [_side_by_side(names, part) for names, part in sorted(by_systems.items()) if len(names) == 2],
        "agreement": {
            name: {
                "shared": sum(len(item) > 1 for item in items),
                "pairwise": pairwise_agreement(items),
                "alpha": krippendorff_alpha(items, is_scale=CRITERIA[name].choices == SCALE),
            }
            for name, items in by_criterion.items()
            if any(len(item) > 1 for item in items)
        },
    }


def _system_scores(tasks: Mapping[int, Task], marks: Marks) -> dict[str, Any]:
    domains = sorted({tasks[task].domain or "" for task, _ in marks} - {""})
    by_domain = {
        name: _rates({key: given for key, given in marks.items() if tasks[key[0]].domain == name}) for name in domains
    }
    return _rates(marks) | {"by_domain": by_domain}


def _rates(marks: Marks) -> dict[str, Any]:
    """Each reply gets its raters' majority vote. A criterion about the whole dialogue gets their mean."""
    votes = defaultdict[str, dict[tuple[int, int | None], float]](dict)
    for (task, field), given in marks.items():
        votes[field.criterion][task, field.turn] = fmean(given) if field.turn is None else 100 * majority(given)
    ssa = {reply: (sensible + votes["specific"][reply]) / 2 for reply, sensible in votes["sensible"].items()}
    scores, intervals = {}, {}
    for name, values in {"ssa": ssa, **{name: votes[name] for name in CRITERIA if name in votes}}.items():
        estimate = mean(list(values.values()), groups_of([task for task, _ in values]))
        is_scale = name in CRITERIA and CRITERIA[name].choices == SCALE
        scores[name] = estimate.value
        intervals[name] = estimate.interval(SCALE[0], SCALE[-1]) if is_scale else estimate.wilson_interval(len(values))
    return {
        "dialogues": len({task for task, _ in marks}),
        "replies": len(ssa),
        "scores": scores,
        "intervals": intervals,
    }


def _side_by_side(systems: Sequence[str], marks: Marks) -> dict[str, Any]:
    """The side with more votes wins a pair, unless most raters chose a tie. The binomial test ignores ties."""
    leads = [0 if 2 * given.count(TIE) > len(given) else given.count(0) - given.count(1) for given in marks.values()]
    decided = [100.0 * (lead > 0) for lead in leads if lead]
    wins = [decided.count(100), decided.count(0)]
    contest = {"systems": list(systems), "wins": wins, "ties": leads.count(0)}
    if not decided:
        return contest | {"first_wins": None, "interval": None, "p_value": None}
    share = mean(decided, groups_of(range(len(decided))))
    chance = min(1.0, 2 * float(bdtr(min(wins), len(decided), 0.5)))
    return contest | {"first_wins": share.value, "interval": share.wilson_interval(len(decided)), "p_value": chance}


def _as_csv(tasks: Mapping[int, Task], ratings: Sequence[Rating]) -> str:
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(
        ["labelled_by", "rater", "task", "system", "domain", "turn", "context", "reply", "criterion", "value"]
    )
    for rating in ratings:
        task = tasks[rating.task]
        systems, turns = _systems_of(task), task.transcripts[0].turns
        for name, value in rating.answers.items():
            criterion, turn = Field.named(name)
            exchange = (turns[0], "") if turn is None else (turns[turn - 1], turns[turn])
            answer = ("tie" if value == TIE else systems[value]) if criterion == PREFERENCE else value
            about = (rating.task, " vs ".join(systems), task.domain, turn)
            writer.writerow(
                map(_escape_formula, (rating.labelled_by, rating.rater, *about, *exchange, criterion, answer))
            )
    return "\ufeff" + text.getvalue()  # Without a byte order mark, Excel misreads Chinese.


def _escape_formula(cell: object) -> object:
    """Prefix a quote to a cell that a spreadsheet would otherwise run as a formula."""
    is_formula = isinstance(cell, str) and (
        cell.startswith(("\t", "\r", "\n")) or unicodedata.normalize("NFKC", cell).lstrip().startswith(tuple("=+-@"))
    )
    return f"'{cell}" if is_formula else cell
