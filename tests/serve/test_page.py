"""The chat page in headless Chromium."""

import json

import pytest
from playwright.sync_api import expect


@pytest.fixture
def page(open_page, server):
    page = open_page(server.url)
    page.locator("#strategy-A [name=preset]").select_option("greedy")
    return page


def say(page, text):
    """Returns the first request that this causes."""
    page.locator("#message").fill(text)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    expect(page.locator("#regenerate")).to_be_visible()
    return sent.value.post_data_json


def test_conversation_gets_the_replies_of_the_chosen_strategy(page, chatbot):
    first = chatbot.reply(["你好"], system="你很友好", decoding="greedy")
    second = chatbot.reply(["你好", first, "吃了吗？"], system="你很友好", decoding="greedy")
    page.get_by_label("Persona").fill("你很友好")
    say(page, "你好"), say(page, "吃了吗？")
    expect(page.locator(".reply .text")).to_have_text([first, second])
    page.locator("#strategy-A [name=num_beams]").fill("3")
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_role("button", name="Regenerate").click()
    assert sent.value.post_data_json["num_beams"] == 3 and len(sent.value.post_data_json["messages"]) == 4
    expect(page.locator(".reply")).to_have_count(2)
    page.get_by_role("button", name="New chat").click()
    assert len(say(page, "在吗")["messages"]) == 2


def test_two_strategies_stand_side_by_side_and_the_chosen_reply_goes_on(page):
    page.get_by_role("button", name="Compare").click()
    say(page, "你好")
    left, right = (card.bounding_box() for card in page.locator(".reply").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    page.get_by_label("Go on from this").nth(1).check()
    chosen = page.locator(".reply .text").nth(1).text_content()
    assert say(page, "然后呢")["messages"][1] == {"role": "assistant", "content": chosen}


def test_enter_does_not_send_while_an_input_method_is_composing(page):
    page.locator("#message").focus()
    keyboard = page.context.new_cdp_session(page)
    keyboard.send("Input.imeSetComposition", {"text": "nihao", "selectionStart": 5, "selectionEnd": 5})
    keyboard.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    keyboard.send("Input.insertText", {"text": "你好"})
    page.locator("#message").dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    page.keyboard.press("Shift+Enter")
    assert page.locator(".said").count() == 0 and page.locator("#message").input_value() == "你好\n"
    page.keyboard.press("Enter")
    expect(page.locator(".said")).to_have_text("你好")


def test_markup_stays_text_and_a_stream_that_breaks_off_is_shown_as_such(page):
    markup = "<img src=x onerror=alert(1)><b>好</b>"
    chunk = json.dumps({"choices": [{"delta": {"content": markup}}]})
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\n"))
    say(page, markup)
    expect(page.locator("#turns .text")).to_have_text([markup, markup])
    expect(page.get_by_role("alert")).to_have_text("The connection was lost.")
    assert page.locator("#turns img, #turns b").count() == 0


def test_page_follows_the_browsers_language_and_fits_a_phone(open_page, server):
    page = open_page(server.url, locale="zh-CN", viewport={"width": 340, "height": 640}, is_mobile=True)
    page.get_by_role("button", name="对比").click()
    say(page, "a" * 200)
    page.get_by_role("button", name="English").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    page.reload()
    page.get_by_role("button", name="Settings").click()
    expect(page.get_by_label("Persona")).to_be_in_viewport(ratio=1)
