"""The report of a folder of ratings. People and each judge model are panels of their own, and are never mixed."""

import csv
import io
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from scipy.special import bdtr

from pangu_dialogue.eval.metrics.agreement import krippendorff_alpha, majority, pairwise_agreement
from pangu_dialogue.eval.metrics.intervals import groups_of
from pangu_dialogue.eval.metrics.overlap import mean
from pangu_dialogue.eval.rating.edits import keeping_edits
from pangu_dialogue.eval.rating.form import CRITERIA, PREFERENCE, SCALE, TIE, Field, Task
from pangu_dialogue.eval.rating.store import MODEL, PERSON, RATINGS, Rating, Store
from pangu_dialogue.eval.reports.tables import write_report
from pangu_dialogue.folders import FolderKind, write_text

RATING_REPORT = FolderKind("rating report", "report.json")
Marks = Mapping[tuple[int, Field], Sequence[int]]


def summarise(store: Store) -> dict[str, Any]:
    """Writes report.json, report.html and a CSV file for each kind of rater, beside the ratings."""
    tasks, ratings = store.contents()
    by_people, by_models = ([each for each in ratings if each.labelled_by == kind] for kind in (PERSON, MODEL))
    judges = {name: [each for each in by_models if each.rater == name] for name in sorted({r.rater for r in by_models})}
    models = store.judge_models()
    report = {
        "tasks": len(tasks),
        "people": _panel(tasks, by_people) if by_people else None,
        "model_labelled": {
            name: _judges_panel(tasks, own) | {"answered_by": models.get(name)} for name, own in judges.items()
        },
    }
    tables = {name: own for name, own in (("ratings.csv", by_people), ("model-labelled.csv", by_models)) if own}
    RATINGS.check_writable(store.folder)
    with keeping_edits(store.folder, [*tables, "report.html", RATING_REPORT.manifest]):
        for name, own in tables.items():
            write_text(store.folder / name, _as_csv(tasks, own))
        write_report(RATING_REPORT, store.folder, "ratings", report, criteria=CRITERIA)
    return report


def _judges_panel(tasks: Mapping[int, Task], ratings: Sequence[Rating]) -> dict[str, Any]:
    """A judge is asked about every task, so a gap is a failure.

    A system has a score on a criterion only if the judge has rated all of its tasks on that.
    """
    names = {number: " vs ".join(each.system for each in task.transcripts) for number, task in tasks.items()}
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

    unrated = {name: wanted[name] - count for name, count in sorted(rated.items()) if count < wanted[name]}
    return _panel(tasks, list(map(complete_part, ratings))) | {"unrated": unrated}


def _panel(tasks: Mapping[int, Task], ratings: Sequence[Rating]) -> dict[str, Any]:
    marks = defaultdict[tuple[int, Field], list[int]](list)
    for rating in ratings:
        for name, value in rating.answers.items():
            marks[rating.task, Field.named(name)].append(value)
    by_systems = defaultdict[tuple[str, ...], dict[tuple[int, Field], list[int]]](dict)
    for (task, field), own in marks.items():
        by_systems[tuple(each.system for each in tasks[task].transcripts)][task, field] = own
    by_criterion = {name: [own for (_, field), own in marks.items() if field.criterion == name] for name in CRITERIA}
    return {
        "raters": len({rating.rater for rating in ratings}),
        "ratings": len(ratings),
        "systems": {names[0]: _system(tasks, own) for names, own in sorted(by_systems.items()) if len(names) == 1},
        "side_by_side": [_contest(names, own) for names, own in sorted(by_systems.items()) if len(names) == 2],
        "agreement": {
            name: {
                "shared": sum(len(each) > 1 for each in own),
                "pairwise": pairwise_agreement(own),
                "alpha": krippendorff_alpha(own, is_scale=CRITERIA[name].choices == SCALE),
            }
            for name, own in by_criterion.items()
            if any(len(each) > 1 for each in own)
        },
    }


def _system(tasks: Mapping[int, Task], marks: Marks) -> dict[str, Any]:
    domains = sorted({tasks[task].domain or "" for task, _ in marks} - {""})
    by_domain = {
        name: _rates({key: own for key, own in marks.items() if tasks[key[0]].domain == name}) for name in domains
    }
    return _rates(marks) | {"by_domain": by_domain}


def _rates(marks: Marks) -> dict[str, Any]:
    """A reply counts by its raters' majority, and a dialogue by their mean."""
    votes = defaultdict[str, dict[tuple[int, int | None], float]](dict)
    for (task, field), own in marks.items():
        votes[field.criterion][task, field.turn] = fmean(own) if field.turn is None else 100 * majority(own)
    ssa = {reply: (sensible + votes["specific"][reply]) / 2 for reply, sensible in votes["sensible"].items()}
    scores, intervals = {}, {}
    for name, values in {"ssa": ssa, **{name: votes[name] for name in CRITERIA if name in votes}}.items():
        estimate = mean(list(values.values()), groups_of([task for task, _ in values]))
        is_scale = name in CRITERIA and CRITERIA[name].choices == SCALE
        scores[name] = estimate.value
        intervals[name] = estimate.interval(SCALE[0], SCALE[-1]) if is_scale else estimate.share_interval(len(values))
    return {
        "dialogues": len({task for task, _ in marks}),
        "replies": len(ssa),
        "scores": scores,
        "intervals": intervals,
    }


def _contest(systems: Sequence[str], marks: Marks) -> dict[str, Any]:
    """A pair goes to the side with more votes, unless most say tie. The binomial test leaves ties out."""
    leads = [0 if 2 * own.count(TIE) > len(own) else own.count(0) - own.count(1) for own in marks.values()]
    decided = [100.0 * (lead > 0) for lead in leads if lead]
    wins = [decided.count(100), decided.count(0)]
    contest = {"systems": list(systems), "wins": wins, "ties": leads.count(0)}
    if not decided:
        return contest | {"first_wins": None, "interval": None, "p_value": None}
    share = mean(decided, groups_of(range(len(decided))))
    chance = min(1.0, 2 * float(bdtr(min(wins), len(decided), 0.5)))
    return contest | {"first_wins": share.value, "interval": share.share_interval(len(decided)), "p_value": chance}


def _as_csv(tasks: Mapping[int, Task], ratings: Sequence[Rating]) -> str:
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerow(
        ["labelled_by", "rater", "task", "system", "domain", "turn", "context", "reply", "criterion", "value"]
    )
    for rating in ratings:
        task = tasks[rating.task]
        systems, turns = [each.system for each in task.transcripts], task.transcripts[0].turns
        for name, value in rating.answers.items():
            criterion, turn = Field.named(name)
            said = (turns[0], "") if turn is None else (turns[turn - 1], turns[turn])
            answer = ("tie" if value == TIE else systems[value]) if criterion == PREFERENCE else value
            about = (rating.task, " vs ".join(systems), task.domain, turn)
            writer.writerow(map(_as_text, (rating.labelled_by, rating.rater, *about, *said, criterion, answer)))
    return "\ufeff" + text.getvalue()  # Without the mark, Excel misreads Chinese.


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that begins like a formula."""
    is_formula = isinstance(cell, str) and (
        cell.startswith(("\t", "\r", "\n")) or unicodedata.normalize("NFKC", cell).lstrip().startswith(tuple("=+-@"))
    )
    return f"'{cell}" if is_formula else cell
