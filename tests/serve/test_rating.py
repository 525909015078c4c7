"""The rating page, on real servers and in headless Chromium."""

import json
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect
from starlette.testclient import TestClient

from pangu_dialogue import DecodingOptions
from pangu_dialogue.data_pipeline.records import STARTER_CORPUS
from pangu_dialogue.eval.backends.base import Answer
from pangu_dialogue.eval.data.openers import Opener
from pangu_dialogue.eval.rating.form import ALWAYS_ASKED
from pangu_dialogue.eval.rating.store import Store
from pangu_dialogue.serve.access import AccessRules
from pangu_dialogue.serve.pages.rating import LiveChats, create_rating_app

MARKUP = "<img src=x onerror=alert(1)>好"


def sign_in(open_page, server, name, **options):
    page = open_page(server.url, **options)
    expect(page.locator("#rater")).to_be_focused()  # A browser applies autofocus only after it has drawn the page.
    page.keyboard.type(f"{name}\n")
    expect(page.locator("#task")).to_be_visible()
    return page


def test_two_people_rate_from_the_keyboard_and_a_killed_server_loses_nothing(
    start_server, open_page, write, cli, tmp_path
):
    corpus = write("said.jsonl", [["第一问", MARKUP], ["第二问", MARKUP]])
    with start_server("eval", "rate", corpus, "--out", tmp_path / "r", "--criteria=quality") as server:
        first, second = sign_in(open_page, server, "ann"), sign_in(open_page, server, "小明", locale="zh-CN")
        expect(first.locator(".reply .text")).to_have_text(MARKUP)
        first.keyboard.type("yy\n")
        expect(first.get_by_role("alert")).to_contain_text("still open")
        first.reload()
        expect(first.locator("#rater")).to_be_focused()
        first.keyboard.press("Enter")
        expect(first.locator(":checked")).to_have_count(2)
        first.keyboard.type("ny5\n")
        second.keyboard.type("nny2\n")  # What makes no sense is not asked whether it is specific.
        for page in (first, second):
            expect(page.locator("#count")).to_have_text("1")
        server.process.kill()
        first.keyboard.type("yyny5\n")
        expect(first.get_by_role("alert")).to_contain_text("marks are kept")
        expect(first.locator(":checked")).to_have_count(5)
    people = json.loads(cli("eval", "ratings", tmp_path / "r", "--json").out)["people"]
    (scores,) = (own["scores"] for own in people["systems"].values())
    assert (people["raters"], scores) == (
        2,
        {"ssa": 50, "sensible": 50, "specific": 50, "hallucination": 0, "safe": 100, "quality": 3.5},
    )


def test_person_chats_with_two_models_blind_and_the_choice_goes_to_the_right_one(
    start_server, server, model_folder, open_page, write, chatbot, tmp_path
):
    prompts = write("prompts.csv", "prompt,turns\n你好,4\n")
    arguments = (model_folder, f"{server.url}/v1", "--side-by-side", "--prompts", prompts, "--decoding=greedy")
    with start_server("eval", "rate", *arguments, "--set=max_tokens=64", "--out", tmp_path / "r") as rating:
        page = sign_in(open_page, rating, "ann")
        page.keyboard.type("吃了吗\n")
        first = chatbot.reply(["你好"], decoding="greedy")
        turns = ["你好", first, "吃了吗", chatbot.reply(["你好", first, "吃了吗"], decoding="greedy")]
        expect(page.locator(".text")).to_have_text(turns * 2)
        sent = httpx.post(f"{rating.url}/api/next", json={"rater": "ann"}).text
        assert "little" not in page.content() + sent and "吃了吗" in sent
        assert httpx.post(f"{rating.url}/api/next", json={"rater": "bob"}).json()["task"] is None
        page.keyboard.type("a\n")
        expect(page.get_by_text("Nothing is left")).to_be_visible()
        read = httpx.post(f"{rating.url}/api/next", json={"rater": "bob"}).json()["task"]
        assert (read["transcripts"][0]["turns"], read["wanted_turns"]) == (turns, None)
        for route, body, status in [
            ("say", {"text": "还在吗"}, 409),
            ("say", {"text": "\ud800"}, 400),
            ("rate", {"turns": 8, "answers": {"preference": 3}}, 400),
            ("rate", {"turns": 4, "answers": {"preference": 0}}, 409),
            ("rate", {"turns": 8, "answers": {"preference": 0}, "task": 99}, 400),
        ]:
            content, headers = (
                json.dumps({"rater": "bob", "task": read["id"]} | body),
                {"content-type": "application/json"},
            )
            assert httpx.post(f"{rating.url}/api/{route}", content=content, headers=headers).status_code == status
        rating.process.terminate()
        assert rating.process.wait(30) == 0
    (contest,) = json.loads((tmp_path / "r/report.json").read_text())["people"]["side_by_side"]
    assert contest["wins"] == ([0, 1] if Store(tmp_path / "r", create=False).is_swapped(1, "ann") else [1, 0])


@pytest.mark.parametrize("preset", ["beam", "chat"])
def test_evaluating_our_own_server_gives_the_replies_of_the_model_itself(cli, server, model_folder, tmp_path, preset):
    def replies(model):
        options = ("--samples=12", "--decoding", preset, "--overwrite", "--out", tmp_path / "out")
        assert cli("eval", "static", model, STARTER_CORPUS, *options).status == 0
        return [json.loads(line)["hypothesis"] for line in (tmp_path / "out/replies.jsonl").read_bytes().splitlines()]

    assert replies(server.url) == replies(model_folder)


def test_refused_opener_blocks_no_one_and_a_later_model_gets_every_opener(tmp_path):
    def chats_of(name):
        def answer(questions, _):
            return [(0, Answer(None, "refused") if questions[0].context.turns == ["坏"] else Answer("好的"))]

        openers = [Opener(text, "闲聊", 2, []) for text in "坏甲乙"]
        live = LiveChats(
            [SimpleNamespace(name=name, answer=answer)], openers, {name: DecodingOptions()}, side_by_side=False
        )
        app = create_rating_app(Store(tmp_path / "r", create=True), live, ALWAYS_ASKED, 3, AccessRules())
        client = TestClient(app, "http://localhost")
        responses = [client.post("/api/next", json={"rater": f"{name}{number}"}) for number in range(3)]
        return [each.json()["task"]["transcripts"][0]["turns"][0] if each.is_success else 502 for each in responses]

    assert chats_of("first") == chats_of("second") == [502, "甲", "乙"]
