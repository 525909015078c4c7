"""Sources, facts and the safety check, through a real server, the official client and the page."""

import json

import pytest
from openai import OpenAI
from playwright.sync_api import expect

from pangu_dialogue import DecodingOptions

ASKED = "今天天气怎么样？"
LONG = {"preset": "greedy", "min_tokens": 20, "max_tokens": 20, "no_repeat_ngram_size": 1}


@pytest.fixture(scope="module")
def raw_reply(chatbot):
    return chatbot.reply([ASKED], decoding=DecodingOptions(min_tokens=20, max_tokens=20, no_repeat_ngram_size=1))


@pytest.fixture(scope="module")
def blocked_word(raw_reply):
    return next(word for at in range(5, 30) if (word := raw_reply[at : at + 3]).isalpha() and word not in ASKED)


@pytest.fixture(scope="module")
def aided(start_server, model_folder, tmp_path_factory, blocked_word):
    folder = tmp_path_factory.mktemp("aids")
    (folder / "kb.tsv").write_text("故宫\t门票\t<b>60元</b>\n")
    (folder / "bank.jsonl").write_text(json.dumps({"turns": ["吃了吗", "刚吃完面条。"]}))
    rules = {"fallback": "换个话题吧。", "categories": {"own": {"rules": [blocked_word]}}}
    (folder / "safety.yaml").write_text(json.dumps(rules))
    files = {"--knowledge": "kb.tsv", "--retrieve-from": "bank.jsonl", "--safety": "safety.yaml"}
    with start_server("serve", model_folder, *(f"{flag}={folder / name}" for flag, name in files.items())) as server:
        yield server


def ask(server, said, extra=None, **options):
    completions = OpenAI(base_url=f"{server.url}/v1", api_key="unused").chat.completions
    return completions.create(model="", messages=[{"role": "user", "content": said}], extra_body=extra, **options)


def test_choice_says_where_it_came_from_and_which_facts_it_had(aided):
    assert ask(aided, "故宫多少钱", {"max_tokens": 1}).choices[0].facts == ["故宫 门票：<b>60元</b>"]
    assert ask(aided, "故宫多少钱", {"max_tokens": 1, "facts": ["今天免费"]}).choices[0].facts == ["今天免费"]
    for choice in ask(aided, "吃了吗", {"preset": "ranked", "similarity_weight": 100}, n=2).choices:
        assert (choice.source, choice.message.content, choice.finish_reason) == ("retrieved", "刚吃完面条。", "stop")
    assert ask(aided, "6乘7等于几").choices[0].source == "calculated"


def test_stream_stops_before_a_blocked_word_in_its_text_and_in_its_logprobs(aided, raw_reply, blocked_word):
    whole = ask(aided, ASKED, LONG, logprobs=True).choices[0]
    assert (whole.message.content, whole.finish_reason, whole.logprobs.content) == (
        "换个话题吧。",
        "content_filter",
        [],
    )
    chunks = [chunk.choices[0] for chunk in ask(aided, ASKED, LONG, stream=True, logprobs=True)]
    start, _, ending = "".join(chunk.delta.content or "" for chunk in chunks).rpartition("\n")
    tokens = bytes(
        byte for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content for byte in entry.bytes
    )
    assert raw_reply.partition(blocked_word)[0].startswith(start) and start.encode().startswith(tokens)
    assert (ending, chunks[-1].finish_reason) == ("换个话题吧。", "content_filter")


def test_ranked_stream_equals_the_whole_reply(aided):
    extra = {"preset": "ranked", "seed": 3}
    pieces = [chunk.choices[0].delta.content or "" for chunk in ask(aided, "你好", extra, stream=True)]
    assert "".join(pieces) == ask(aided, "你好", extra).choices[0].message.content


def test_page_shows_facts_as_text_and_leaves_a_blocked_exchange_out(aided, open_page):
    page = open_page(aided.url)
    page.locator("#strategy-A [name=max_tokens]").fill("8")
    for count, said in enumerate(("你个傻逼", "故宫多少钱"), start=1):
        page.locator("#message").fill(said)
        with page.expect_request("**/chat/completions") as sent:
            page.keyboard.press("Enter")
        expect(page.locator(".reply[aria-busy=false]")).to_have_count(count)
    expect(page.locator(".reply").first).to_contain_text("blocked by the safety check")
    expect(page.locator(".facts li")).to_have_text(["故宫 门票：<b>60元</b>"])
    assert len(sent.value.post_data_json["messages"]) == 1
