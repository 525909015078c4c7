"""A real server under the conditions of its operation: keys, a full queue, leaving clients, signals and faults."""

import json
import signal
import time
from contextlib import ExitStack, contextmanager

import httpx
import openai
import pytest

KEY = {"Authorization": "Bearer secret"}
LONG = {"messages": [{"role": "user", "content": "私密的话"}], "preset": "greedy", "min_tokens": 80, "max_tokens": 80}


@pytest.fixture(scope="module")
def guarded(start_slow_server, tmp_path_factory):
    """Its cache has room for one long reply."""
    options = (
        "--api-key=secret",
        "--max-queue=2",
        f"--cache-gib={120 * 768 / 2**30}",
        "--cors-origin=http://team.test",
    )
    with start_slow_server(tmp_path_factory.mktemp("faults") / "never", *options) as server:
        yield server


@contextmanager
def streaming(server, **fields):
    body = LONG | {"stream": True} | fields
    with httpx.stream("POST", f"{server.url}/v1/chat/completions", json=body, headers=KEY, timeout=30) as response:
        yield response


def wait_until(condition):
    give_up = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.01)


def test_api_needs_the_key_and_health_does_not(guarded):
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{guarded.url}/v1", api_key="secre").models.list()
    assert openai.OpenAI(base_url=f"{guarded.url}/v1", api_key="secret").models.retrieve("little").id == "little"
    for headers in ({}, {"Authorization": "secret"}, {"Authorization": b"Bearer \xff"}):
        assert httpx.post(f"{guarded.url}/v1/chat/completions", json=LONG, headers=headers).status_code == 401
    assert httpx.get(f"{guarded.url}/health").status_code == 200


def test_cors_is_off_unless_a_site_is_named(server, guarded):
    def allowed(url, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return httpx.options(f"{url}/v1/chat/completions", headers=headers).headers.get("access-control-allow-origin")

    assert allowed(guarded.url, "http://team.test") == "http://team.test"
    assert allowed(guarded.url, "http://other.test") is None and allowed(server.url, "http://team.test") is None


def test_full_queue_gets_a_429_and_those_who_leave_free_their_places(guarded):
    tokens_before = guarded.metric("reply_tokens_total")
    with ExitStack() as clients:
        for _ in range(3):
            assert clients.enter_context(streaming(guarded)).status_code == 200
            wait_until(lambda: guarded.metric("running_replies") == 1)
        refused = httpx.post(f"{guarded.url}/v1/chat/completions", json=LONG, headers=KEY)
        assert (refused.status_code, refused.headers["Retry-After"], guarded.metric("queue_length")) == (429, "1", 2)
    wait_until(lambda: guarded.metric("running_replies") == guarded.metric("queue_length") == 0)
    assert guarded.metric("cache_used_tokens") == 0 and guarded.metric("reply_tokens_total") - tokens_before < 80


def test_client_that_leaves_a_reply_that_is_not_streamed_frees_its_place(guarded):
    tokens_before = guarded.metric("reply_tokens_total")
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(f"{guarded.url}/v1/chat/completions", json=LONG, headers=KEY, timeout=httpx.Timeout(10, read=0.3))
    wait_until(lambda: guarded.metric('responses_total{status="499"}'))
    wait_until(lambda: guarded.metric("running_replies") == 0)
    assert guarded.metric("reply_tokens_total") - tokens_before < 80


def test_sigterm_finishes_the_replies_under_way_and_no_text_is_logged(start_slow_server, tmp_path):
    with start_slow_server(tmp_path / "never") as server, streaming(server) as first, streaming(server) as second:
        server.process.send_signal(signal.SIGTERM)
        assert all(response.read().endswith(b"data: [DONE]\n\n") for response in (first, second))
        assert server.process.wait(20) == 0 and server.process.stderr.read() == ""


def test_dead_engine_ends_streams_with_an_error_and_fails_the_health_check(start_slow_server, tmp_path):
    with start_slow_server(tmp_path / "fault") as server:
        with streaming(server) as response:
            (tmp_path / "fault").touch()
            last = [line for line in response.iter_lines() if line][-1]
        assert json.loads(last.removeprefix("data: "))["error"]["type"] == "server_error"
        wait_until(lambda: httpx.get(f"{server.url}/health").status_code == 503)
        assert httpx.post(f"{server.url}/v1/chat/completions", json=LONG).status_code == 503


def test_logged_messages_and_replies_are_masked(start_server, model_folder):
    said = {"role": "user", "content": "我是13812345678，身份证11010519491231002X，邮箱li@example.com"}
    begun = {"role": "assistant", "content": "请拨13987654321，"}
    with start_server("serve", model_folder, "--log-messages") as server:
        httpx.post(f"{server.url}/v1/chat/completions", json={"messages": [said, begun], "max_tokens": 1})
        logged = json.loads(server.process.stderr.readline())
    assert logged["said"] == "我是<电话>，身份证<证件号>，邮箱<邮箱>" and logged["reply"].startswith("请拨<电话>，")


def test_page_asks_for_the_key_and_can_stop_a_reply(guarded, open_page):
    from playwright.sync_api import expect

    page = open_page(guarded.url)
    page.get_by_role("button", name="最近有什么好看的电影？").click()
    expect(page.get_by_role("alert")).to_contain_text("API key")
    page.get_by_label("API key").fill("secret")
    page.locator("#strategy-A [name=preset]").select_option("greedy")
    page.locator("#strategy-A [name=min_tokens]").fill("64")
    page.get_by_role("button", name="Regenerate").click()
    expect(page.locator(".reply[aria-busy=true] .text")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply footer")).to_contain_text("stopped")
    wait_until(lambda: guarded.metric("running_replies") == 0)
