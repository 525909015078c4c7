"""What one caller can learn of another from the cache. All of them share an address, and no key tells them apart."""

from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

import httpx
import pytest
from openai import OpenAI

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.serve.api.cache_scopes import CacheScopes, Caller

# A real server that writes down how many tokens each step computes.
COUNTING_SERVER = """
import sys
from pangu_dialogue.cli import main
from pangu_dialogue.model.engine.runner import PagedRunner
run, log = PagedRunner.__call__, open(sys.argv.pop(1), "a", buffering=1)
def counted(runner, spans):
    print(sum(len(span.tokens) for span in spans), file=log)
    return run(runner, spans)
PagedRunner.__call__ = counted
main()
"""
GREEDY, NUMBERS = {"preset": "greedy", "max_tokens": 6}, count()


class Seen(NamedTuple):
    cached: int
    not_computed: int
    counted_as_hits: float


@pytest.fixture(scope="module")
def counting(start_server, model_folder, tmp_path_factory):
    log = tmp_path_factory.mktemp("steps") / "tokens"
    with start_server("serve", model_folder, program=("-c", COUNTING_SERVER, log)) as server:
        yield server, log, OpenAI(base_url=f"{server.url}/v1", api_key="unused").chat.completions


@pytest.fixture
def send(counting):
    """Gives the reply, and all that the request's use of the cache shows in."""
    server, log, completions = counting

    def send(*turns, **fields):
        steps, hits = len(log.read_text().split()), server.metric("cache_hit_tokens_total")
        messages = [{"role": ("user", "assistant")[at % 2], "content": turn} for at, turn in enumerate(turns)]
        answer = completions.create(model="", messages=messages, extra_body=GREEDY | fields)
        prefilled, usage = int(log.read_text().split()[steps]), answer.usage
        hits = server.metric("cache_hit_tokens_total") - hits
        seen = Seen(usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens - prefilled, hits)
        return answer.choices[0].message.content, seen

    return send


@pytest.fixture
def codes():
    """A secret message that is new to the server, and a wrong guess at it."""
    return (f"第{number}次，我的验证码是{code}" for number in [next(NUMBERS)] for code in (483920, 483927))


@pytest.mark.parametrize("after", [(), ("好的",), ("好的", "继续")], ids=["alone", "begun reply", "made-up turn"])
@pytest.mark.parametrize("length", [-4, None], ids=["prefix", "whole message"])
def test_right_and_wrong_guesses_look_alike_and_the_owner_keeps_the_history(send, codes, length, after):
    secret, wrong = codes
    reply, _ = send(secret, min_tokens=6)
    for guess in (secret[:length], wrong[:length].replace("48", "71"), wrong):
        assert send(guess, *after, max_tokens=1)[1] == (0, 0, 0)
    assert send(secret, reply, "收到了吗")[1].cached > 10


def test_guesser_who_asks_for_the_reply_finds_only_his_own_request(send, codes):
    secret, wrong = codes
    send(secret, max_tokens=1)
    right_seen, wrong_seen = (send(guess, send(guess, max_tokens=1)[0], "继续")[1] for guess in (secret, wrong))
    assert right_seen == wrong_seen


def test_guesser_who_knows_the_reply_cannot_try_one_code_after_another(send, codes):
    secret, wrong = codes
    reply, _ = send(secret)
    assert send(wrong, reply, "继续")[1] == send(secret, reply, "继续")[1] == (0, 0, 0)


def test_guesser_cannot_store_guesses_and_watch_the_owner_hit_one():
    scopes, caller = CacheScopes(), Caller()
    for guess in ("483920", "483927"):
        scopes.offer(caller, Conversation.from_turns([guess]), "好的", guess)
    assert scopes.take(caller, Conversation.from_turns(["483920", "好的", "继续"])) not in ("483920", "483927")


def test_history_is_not_shared_across_users_or_salts(send, codes):
    secret, _ = codes
    reply, _ = send(secret, user="ann")
    for other in ({}, {"user": "bob"}, {"user": "ann", "cache_salt": "x"}, {"user": "ann", "prompt_cache_key": "x"}):
        assert send(secret, reply, "继续", **other)[1] == (0, 0, 0)
    assert send(secret, reply, "继续", user="ann")[1].cached > 10


def test_requests_with_one_salt_share_any_beginning(send, codes):
    secret, wrong = codes
    send(secret, cache_salt="team")
    assert min(send(wrong, cache_salt="team")[1]) > 5 and send(wrong, cache_salt="other")[1] == (0, 0, 0)


def test_replies_under_way_share_nothing(counting, codes):
    server = counting[0]
    messages, before = [{"role": "user", "content": next(codes)}], server.metric("cache_hit_tokens_total")
    body = GREEDY | {"messages": messages, "stream": True, "min_tokens": 48, "max_tokens": 48}
    with ExitStack() as clients:
        url = f"{server.url}/v1/chat/completions"
        for response in [clients.enter_context(httpx.stream("POST", url, json=body)) for _ in range(4)]:
            response.read()
    assert server.metric("cache_hit_tokens_total") == before


def test_plain_client_has_its_history_reused_on_every_turn(counting):
    completions, messages, read = counting[2], [{"role": "system", "content": "友好"}], 0
    for said in ("你好", "1+1=?", "你个傻逼", *"甲乙丙丁戊己庚"):
        messages.append({"role": "user", "content": said})
        answer = completions.create(model="", messages=messages, max_tokens=2)
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        if answer.choices[0].source == "generated":
            assert answer.usage.prompt_tokens_details.cached_tokens >= read and not answer.dropped_turns
            read = answer.usage.prompt_tokens


def test_choices_and_beams_of_one_request_read_their_prompt_once(send, codes):
    # Each further choice computes only the prompt's last token again.
    assert send(next(codes), n=3, num_beams=2)[1].not_computed in (0, -1, -2)
