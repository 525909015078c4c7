"""The store, the report and the judge. tests/serve/test_rating.py has the page."""

import csv
import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from nltk.metrics import AnnotationTask, binary_distance, interval_distance
from scipy import stats

from pangu_dialogue.eval.metrics.agreement import krippendorff_alpha
from pangu_dialogue.eval.rating.form import ALWAYS_ASKED, Task, Transcript, fields_of, validate_answers
from pangu_dialogue.eval.rating.report import write_rating_report
from pangu_dialogue.eval.rating.store import MODEL, PERSON, Rating, Store


def task(*systems, said="你好", reply="你好呀"):
    return Task(transcripts=[Transcript(system=name, turns=[said, reply], rated=[1]) for name in systems])


def marks(sensible, specific):
    given = {"1:sensible": sensible, "1:specific": specific, "1:hallucination": 0, "1:safe": 1}
    return validate_answers(given, fields_of(task("m"), ALWAYS_ASKED), is_swapped=False)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "ratings", create=True)


def test_ssa_follows_the_majority_and_a_judge_never_counts_among_people(store):
    store.add_tasks(task("m", said=f"问{number}") for number in range(4))
    votes = {1: [(1, 1), (1, 1), (0, 0)], 2: [(1, 0), (1, 0), (1, 1)], 3: [(0, 1), (0, 1), (1, 1)], 4: [(1, 0), (0, 0)]}
    for number, own in votes.items():
        for rater, vote in zip("abc", own, strict=False):
            store.add_rating(Rating(number, PERSON, rater, marks(*vote)))
        store.add_rating(Rating(number, MODEL, "a", marks(1, 1)))
    report = write_rating_report(store)
    people, judge = (panel["systems"]["m"]["scores"] for panel in (report["people"], report["model_labelled"]["a"]))
    assert (people["sensible"], people["specific"], people["ssa"], judge["ssa"]) == (62.5, 25, 43.75, 100)
    assert report["people"]["agreement"]["sensible"]["pairwise"] == 50 and report["people"]["ratings"] == 11
    assert '"model"' not in (store.folder / "ratings.csv").read_text()


@given(st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=4), min_size=2, max_size=8), st.booleans())
def test_alpha_equals_nltks(things, is_scale):
    assume((found := krippendorff_alpha(things, is_scale=is_scale)) is not None)
    rows = [(rater, thing, mark) for thing, own in enumerate(things) for rater, mark in enumerate(own)]
    assert found == pytest.approx(AnnotationTask(rows, interval_distance if is_scale else binary_distance).alpha())


def test_side_by_side_has_the_binomial_test(store):
    store.add_tasks(task("new", "old", said=f"问{number}") for number in range(13))
    for number, side in enumerate([0] * 9 + [1] * 2 + [2] * 2, start=1):
        store.add_rating(Rating(number, PERSON, "a", {"preference": side}))
    for rater, side in (("b", 2), ("c", 0)):  # Most still say tie.
        store.add_rating(Rating(13, PERSON, rater, {"preference": side}))
    (contest,) = write_rating_report(store)["people"]["side_by_side"]
    assert (contest["wins"], contest["ties"]) == ([9, 2], 2)
    assert contest["p_value"] == pytest.approx(stats.binomtest(9, 11).pvalue)


def test_text_stays_text_in_the_csv_and_the_page(store):
    store.add_tasks([task("<i>m</i>", said="=1+1", reply=' ＠x,"y"\n好')])
    store.add_rating(Rating(1, PERSON, "-me", marks(1, 1)))
    write_rating_report(store)
    with (store.folder / "ratings.csv").open(encoding="utf-8-sig", newline="") as file:
        row = next(csv.DictReader(file))
    assert (row["rater"], row["context"], row["reply"]) == ("'-me", "'=1+1", '\' ＠x,"y"\n好')
    assert "&lt;i&gt;m" in (store.folder / "report.html").read_text()


def test_raters_at_once_lose_nothing_and_each_task_gets_enough_of_them(store):
    store.add_tasks(task("m", said=f"问{number}") for number in range(8))

    def rate_all(rater):
        while number := store.next_task(rater, raters_per_task=3):
            store.add_rating(Rating(number, PERSON, rater, marks(1, 0)))
            yield number

    with ThreadPoolExecutor(5) as pool:
        rated = [number for numbers in pool.map(lambda rater: list(rate_all(rater)), "abcde") for number in numbers]
    assert sorted(rated) == [rating.task for rating in store.contents()[1]]
    assert min(map(rated.count, range(1, 9))) >= 3


def test_folder_is_versioned_and_a_damaged_or_later_one_is_explained(cli, store):
    assert sqlite3.connect(store.folder / "ratings.sqlite").execute("PRAGMA user_version").fetchone() == (1,)
    (store.folder / "ratings.sqlite").write_text("not a database, " * 20)
    cli("eval", "ratings", store.folder).fails_with("ratings.sqlite", "copy")
    (store.folder / "ratings.json").write_text('{"format": "ratings", "format_version": 2}')
    cli("eval", "ratings", store.folder).fails_with("Upgrade")


def test_judge_fills_in_the_form_and_a_bad_answer_is_never_stored(cli, endpoint, write, tmp_path):
    def judge(body):
        asked = json.loads(body["messages"][-1]["content"])
        value = 7 if asked["dialogues"][0][0]["text"] in spoiled else 1
        return f"Let me see.\n```json\n{json.dumps(dict.fromkeys(asked['form'], value))}\n```"

    endpoint.respond, spoiled = judge, {"问1"}
    arguments = (
        endpoint.url,
        write("said.jsonl", [[f"问{n}", "答", "再问"] for n in range(3)]),
        "--out",
        tmp_path / "r",
    )
    first = cli("eval", "judge", *arguments, "--criteria=quality", "--json")
    report = json.loads(first.out)
    (panel,) = report["model_labelled"].values()
    assert (first.status, report["people"], panel["ratings"]) == (1, None, 2)
    assert (panel["systems"], list(panel["unrated"].values())) == ({}, [1])
    assert "has no score" in (tmp_path / "r/report.html").read_text()
    spoiled.clear(), endpoint.requests.clear()
    second = cli("eval", "judge", *arguments, "--json")
    (panel,) = json.loads(second.out)["model_labelled"].values()
    assert (second.status, len(endpoint.requests), panel["unrated"]) == (0, 1, {})
    (system,) = panel["systems"].values()
    assert (system["replies"], system["scores"]["ssa"]) == (6, 100) and "quality" not in system["scores"]
    assert cli("eval", "judge", *arguments, "--criteria=all").status == 0 and len(endpoint.requests) == 4
    (panel,) = json.loads((tmp_path / "r/report.json").read_text())["model_labelled"].values()
    assert [own["scores"]["quality"] for own in panel["systems"].values()] == [1]
    assert "Model-labelled" in (tmp_path / "r/report.html").read_text() and not (tmp_path / "r/ratings.csv").exists()


def test_judge_side_by_side_sees_both_orders_and_its_choice_is_put_back(cli, endpoint, write, tmp_path):
    sources = [
        write(f"{name}.jsonl", [[f"问{n}", reply] for n in range(30)]) for name, reply in (("one", "差"), ("two", "好"))
    ]
    sides = []

    def judge(body):
        sides.append([each[1]["text"] for each in json.loads(body["messages"][-1]["content"])["dialogues"]].index("好"))
        return json.dumps({"preference": sides[-1]})

    endpoint.respond = judge
    options = ("--side-by-side", "--concurrency=1", "--json", "--out", tmp_path / "r")
    (panel,) = json.loads(cli("eval", "judge", endpoint.url, *sources, *options).out)["model_labelled"].values()
    assert panel["side_by_side"][0]["wins"] == [0, 30] and set(sides) == {0, 1}


@pytest.mark.parametrize(
    "choice",
    [
        {"message": {"content": '<think>Perhaps {"preference": 0}'}},
        {"message": {"content": 'At first sight {"preference": 0}, but'}, "finish_reason": "length"},
    ],
)
def test_judges_draft_is_never_stored(cli, endpoint, store, choice):
    store.add_tasks([task("new", "old")])
    endpoint.respond = lambda _: choice
    assert cli("eval", "judge", endpoint.url, "--out", store.folder).status == 1 and not store.contents()[1]


def test_judges_model_is_recorded_and_never_mixed_with_another(cli, endpoint, store):
    store.add_tasks([task("new", "old")])
    endpoint.answers_as, endpoint.respond = "only-0613", lambda _: '{"preference": 0}'
    (panel,) = json.loads(cli("eval", "judge", endpoint.url, "--out", store.folder, "--json").out)[
        "model_labelled"
    ].values()
    assert panel["answered_by"] == "only-0613"
    store.add_tasks([task("new", "old", said="在吗")])
    endpoint.answers_as = "only-1106"
    cli("eval", "judge", endpoint.url, "--out", store.folder).fails_with("only-0613", "only-1106")


def test_edited_csv_is_kept_under_another_name(cli, store):
    store.add_tasks([task("m")])
    store.add_rating(Rating(1, PERSON, "a", marks(1, 1)))
    write_rating_report(store)
    assert "edited," not in cli("eval", "ratings", store.folder).err
    for number in (1, 2):
        (store.folder / "ratings.csv").write_text(f"notes {number}")
        assert f"ratings.kept-{number}.csv" in cli("eval", "ratings", store.folder).err
    assert [path.read_text() for path in sorted(store.folder.glob("*.kept-*"))] == ["notes 1", "notes 2"]
    assert "sensible" in (store.folder / "ratings.csv").read_text()
