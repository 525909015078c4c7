"""The Host check and the key, on both servers. Every connection is made over loopback."""

import json
import re
import socket

import httpx
import pytest
from playwright.sync_api import expect

from pangu_dialogue.serve.access import access_rules
from pangu_dialogue.serve.server import listen

HELLO = {"messages": [{"role": "user", "content": "你好"}], "max_tokens": 1}
RATER = {"rater": "ann"}


@pytest.fixture(scope="module")
def exposed(start_server, tmp_path_factory):
    """A rating server that listens on every address, and was given no key."""
    folder = tmp_path_factory.mktemp("exposed")
    (folder / "said.jsonl").write_text(json.dumps(["私密的话", "好的"]))
    options = ("--out", folder / "r", "--host=0.0.0.0", "--allow-host=rate.example")
    with start_server("eval", "rate", folder / "said.jsonl", *options) as server:
        yield server.url.replace("0.0.0.0", "127.0.0.1"), re.search(r"the key is (\w+)", server.said)[1]


def rules_for(host, key=None, allowed=()):
    with listen(host, 0) as listener:
        return access_rules(listener, host, key, allowed)


@pytest.mark.parametrize(
    "host", ["localhost", "LocalHost.:80", "app.localhost:1", "127.0.0.2:8000", "[::1]:8000", None]
)
def test_loopback_names_pass(host):
    assert rules_for("127.0.0.1").allows_host(host)


@pytest.mark.parametrize(
    "host",
    ["a.example", "localhost.a.example", "127.0.0.1.a.example", "a.example@localhost", "192.0.2.1", "", "[", "*"],
)
def test_other_hosts_do_not(host):
    assert not rules_for("127.0.0.1").allows_host(host)


def test_server_beyond_loopback_answers_for_any_address_and_for_the_names_that_it_knows():
    rules = rules_for("0.0.0.0", "k", ["Chat.example:443", "*.team.example"])
    hosts = ["192.0.2.1:80", "[2001:db8::1]", socket.gethostname(), "chat.example", "a.team.example", "team.example"]
    assert list(map(rules.allows_host, hosts)) == [True] * 5 + [False]


def test_key_is_made_where_other_machines_can_reach_the_server(capsys):
    assert (rules_for("127.0.0.1").key, rules_for("0.0.0.0", "own").key, capsys.readouterr().err) == (None, "own", "")
    keys, said = {rules_for("0.0.0.0").key, rules_for("127.0.0.1", None, ["proxy"]).key}, capsys.readouterr().err
    assert len(keys) == 2 and all(len(key) == 32 and key in said for key in keys)


def test_url_in_place_of_a_host_name_is_explained(cli, model_folder):
    cli("serve", model_folder, "--port=0", "--allow-host=https://chat.example/").fails_with("--allow-host", "host name")


def test_no_route_answers_a_foreign_host(server, exposed):
    (rating_url, key), foreign = exposed, {"Host": "rebound.example"}
    paths = ("/", "/static/common.js", "/openapi.json", "/metrics", "/health", "/v1/models")
    refusals = [
        *(httpx.get(url + path, headers=foreign) for url in (server.url, rating_url) for path in paths),
        httpx.post(f"{server.url}/v1/chat/completions", json=HELLO, headers=foreign),
        httpx.post(f"{rating_url}/api/next", json=RATER, headers=foreign | {"Authorization": f"Bearer {key}"}),
    ]
    assert all(
        refusal.status_code == 403 and "--allow-host" in refusal.json()["error"]["message"] for refusal in refusals
    )


def test_dialogues_and_ratings_need_the_printed_key(exposed):
    url, key = exposed
    routes = httpx.get(f"{url}/openapi.json").json()["paths"]
    assert [httpx.post(url + route, json=RATER).status_code for route in routes] == [401] * 3
    headers = {"Host": "rate.example", "Authorization": f"Bearer {key}"}
    assert "私密的话" in httpx.post(f"{url}/api/next", json=RATER, headers=headers).text


@pytest.mark.parametrize(
    "kind", [None, "text/plain", "application/x-www-form-urlencoded", "text/plain; a=application/json"]
)
def test_what_another_sites_page_can_post_without_asking_is_refused(server, exposed, kind):
    (rating_url, key), headers = exposed, {"Content-Type": kind} if kind else {}
    headers["Authorization"] = f"Bearer {key}"
    for url, body in ((f"{server.url}/v1/chat/completions", HELLO), (f"{rating_url}/api/next", RATER)):
        assert httpx.post(url, content=json.dumps(body), headers=headers).status_code == 400


def test_rating_page_works_with_the_printed_key(exposed, open_page):
    page = open_page(exposed[0])
    page.keyboard.type("bob\n")
    expect(page.get_by_role("alert")).to_contain_text("key")
    page.get_by_label("Access key").fill(exposed[1])
    page.keyboard.press("Enter")
    expect(page.locator(".said")).to_contain_text("私密的话")
    page.keyboard.type("yyny\n")
    expect(page.get_by_text("Nothing is left")).to_be_visible()
