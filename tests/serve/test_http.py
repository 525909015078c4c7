import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.decoding import PRESETS
from pangu_dialogue.serve.api.schema import ChatRequest

HELLO = [{"role": "user", "content": "你好"}]


@pytest.fixture(scope="module")
def url(server):
    return server.url


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


@pytest.fixture
def ask(client):
    return lambda messages=HELLO, **fields: client.chat.completions.create(model="any", messages=messages, **fields)


def test_official_client_gets_the_reply_that_python_gets(ask, chatbot):
    completion = ask(seed=5)
    assert completion.choices[0].message.content == chatbot.reply(["你好"], decoding=PRESETS["chat"].but(seed=5))
    assert completion.usage.prompt_tokens == len(chatbot.chat_format.prompt(Conversation.from_turns(["你好"])).ids)
    assert completion.usage.total_tokens == completion.usage.prompt_tokens + completion.usage.completion_tokens


def test_models_and_health(client, url):
    assert [model.id for model in client.models.list()] == ["little"]
    assert httpx.get(f"{url}/health").json() == {"status": "ok"}


def test_system_text_parts_nulls_and_unknown_fields_are_understood(ask, chatbot):
    parts = [{"type": "text", "text": "吃饭"}, {"type": "text", "text": "了吗？"}]
    messages = [{"role": "developer", "content": "你很友好"}, {"role": "user", "content": parts}]
    completion = ask(messages, stop=None, user="someone", extra_body={"preset": "greedy", "top_k": 0})
    assert completion.choices[0].message.content == chatbot.reply(["吃饭了吗？"], system="你很友好", decoding="greedy")
    assert completion.usage.prompt_tokens == len(
        chatbot.chat_format.prompt(Conversation.from_turns(["吃饭了吗？"], system="你很友好")).ids
    )


def test_one_speakers_messages_in_a_row_are_one_turn(ask):
    """Two turns can give the same text and length as one, but not the same log-probabilities."""
    fields = {"logprobs": True, "max_tokens": 1, "extra_body": {"preset": "greedy"}}
    messages = [{"role": "user", "content": text} for text in ("你好", "在吗", "你好\n在吗")]
    apart, joined = ask(messages[:2], **fields), ask(messages[2:], **fields)
    assert (apart.choices, apart.usage) == (joined.choices, joined.usage)


def test_last_message_of_the_assistant_is_continued(ask):
    greedy = {"preset": "greedy", "min_tokens": 8, "max_tokens": 8}
    whole = ask(extra_body=greedy, logprobs=True).choices[0]
    begun = whole.logprobs.content[0].token
    messages, rest = [*HELLO, {"role": "assistant", "content": begun}], greedy | {"min_tokens": 7, "max_tokens": 7}
    assert begun + ask(messages, extra_body=rest).choices[0].message.content == whole.message.content
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in ask(messages, extra_body=rest, stream=True))
    assert begun + streamed == whole.message.content


def test_token_limit_stop_strings_and_several_choices(ask):
    long = {"extra_body": {"preset": "greedy", "min_tokens": 8}}
    cut = ask(max_completion_tokens=5, **long)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 5)
    text = cut.choices[0].message.content
    stopped = ask(max_tokens=5, stop=[text[-2:]], **long).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text[: text.index(text[-2:])], "stop")
    assert len({choice.message.content for choice in ask(n=3, seed=0, extra_body={"preset": "sampling"}).choices}) == 3


def test_stream_joins_to_the_same_reply(ask):
    chunks = list(ask(seed=1, stream=True, stream_options={"include_usage": True}))
    whole = ask(seed=1)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == whole.choices[0].message.content
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens and not chunks[-1].choices
    assert [chunk.choices[0].delta.role for chunk in chunks[:-1]] == ["assistant"] + [None] * (len(chunks) - 2)


@pytest.mark.parametrize("preset", ["sampling", "chat"])
def test_clients_own_accumulator_rebuilds_several_choices_with_their_log_probabilities(client, ask, preset):
    fields = {"n": 3, "seed": 2, "logprobs": True, "top_logprobs": 2, "extra_body": {"preset": preset, "min_tokens": 6}}
    with client.chat.completions.stream(model="any", messages=HELLO, **fields) as stream:
        assert sum(event.type == "content.delta" for event in stream) > 6
        streamed = stream.current_completion_snapshot
    for joined, whole in zip(streamed.choices, ask(**fields).choices, strict=True):
        assert (joined.message.content, joined.finish_reason) == (whole.message.content, whole.finish_reason)
        assert [entry.token for entry in joined.logprobs.content] == [entry.token for entry in whole.logprobs.content]
        spelled = bytes(byte for entry in whole.logprobs.content for byte in entry.bytes)
        assert spelled.decode(errors="ignore") == whole.message.content
        assert all(
            len(entry.top_logprobs) == 2 and entry.logprob <= entry.top_logprobs[0].logprob
            for entry in whole.logprobs.content
        )


def test_log_probability_is_the_networks_own(ask, chatbot, network):
    (first,) = ask(max_tokens=1, logprobs=True, extra_body={"preset": "greedy"}).choices[0].logprobs.content
    chances = (
        network(torch.tensor([chatbot.chat_format.prompt(Conversation.from_turns(["你好"])).ids]))
        .logits[0, -1]
        .softmax(-1)
    )
    chances[chatbot.chat_format.end_id] = 0
    assert math.exp(first.logprob) == pytest.approx(chances.max().item(), rel=1e-4)


def test_stream_is_ascii_and_ends_with_done(url):
    response = httpx.post(f"{url}/v1/chat/completions", json={"messages": HELLO, "stream": True})
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert response.content.isascii() and response.text.endswith("data: [DONE]\n\n") and "usage" not in response.text


def test_next_turn_hits_the_cache_and_the_metrics_say_so(ask, server):
    messages = [{"role": "user", "content": "周末你想去哪里玩呢？"}]
    first, hits = ask(messages, seed=0), server.metric("cache_hit_tokens_total")
    timed = server.metric("time_to_first_token_seconds_count")
    second = ask([*messages, first.choices[0].message, *HELLO], max_tokens=8)
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert first.usage.prompt_tokens <= cached == server.metric("cache_hit_tokens_total") - hits
    assert server.metric("time_to_first_token_seconds_count") == timed + 1 and server.metric(
        "token_latency_seconds_sum"
    )


def test_schemathesis_finds_no_fault(url, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", f"--checks={checks}"]
    command += ["--seed=0", "--max-examples=40", "--phases=coverage,fuzzing"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "passed" in result.stdout, result.stdout + result.stderr


def test_long_history_is_answered_and_the_loss_is_told(ask):
    assert 400 < ask(HELLO * 500).dropped_turns < 500
    history = [*HELLO, *HELLO, {"role": "assistant", "content": "嗯"}] * 100 + HELLO
    whole = ask(history)
    rest = ask(history[whole.dropped_turns :])
    assert (rest.dropped_turns, rest.usage.prompt_tokens) == (0, whole.usage.prompt_tokens)
    long_turn = ask([{"role": "user", "content": "你好，" * 500}])
    assert (long_turn.dropped_turns, long_turn.truncated, ask().truncated) == (0, True, False)


def test_body_with_many_faults_is_refused_at_its_first():
    with pytest.raises(ValueError) as refusal:
        ChatRequest(messages=[{"role": "user", "content": [{}] * 1000}] * 1000)
    assert refusal.value.error_count() < 5


def test_seeded_requests_at_once_do_not_disturb_each_other(ask):
    def reply(seed):
        return ask(seed=seed, extra_body={"preset": "sampling"}).choices[0].message.content

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(reply, range(6))) == list(map(reply, range(6)))


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ("{", 400, "JSON"),
        ("[]", 400, "JSON object"),
        (b'{"messages": [{"role": "user", "content": "\xff"}]}', 400, "parsing the body"),
        ("[" * 100_000, 400, "parsing the body"),
        ({}, 400, "messages"),
        ({"messages": []}, 400, "nothing to reply to"),
        ({"messages": [{"role": "tool", "content": "x"}]}, 400, "messages.0.role"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "surrogate"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0.content"),
        ({"messages": HELLO, "temperature": float("nan")}, 400, "temperature"),
        ({"messages": HELLO, "num_beams": 1000}, 400, "num_beams"),
        ({"messages": HELLO, "n": 32, "num_beams": 5}, 400, "may be at most 128"),
        ({"messages": HELLO, "n": 32, "max_tokens": 999, "logprobs": True, "top_logprobs": 9}, 400, "100,000"),
        ({"messages": HELLO, "n": 33}, 400, "n: "),
        ({"messages": HELLO, "stop": list("abcde")}, 400, "stop"),
        ({"messages": HELLO, "no_repeat_unit": "words"}, 400, "characters"),
        ({"messages": HELLO, "seed": 10**30}, 400, "seed"),
        ({"messages": HELLO, "max_tokens": 0}, 400, "max_tokens"),
        ({"messages": HELLO, "preset": "nope"}, 400, "greedy"),
        ({"messages": HELLO * 2001}, 400, "2000"),
        ({"messages": [{"role": "user", "content": "a" * 2**20}]}, 413, "limit"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_bad_input_gets_an_openai_error(url, body, status, cause):
    content = json.dumps(body) if isinstance(body, dict) else body
    response = httpx.post(f"{url}/v1/chat/completions", content=content, headers={"content-type": "application/json"})
    assert response.status_code == status
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in response.json()["error"]["message"]


def test_body_without_a_declared_length_is_limited_too(url):
    response = httpx.post(f"{url}/v1/chat/completions", content=iter([b" " * 2**19] * 2 + [b"{}"]))
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 0.001, "top_p": 0, "top_k": 1, "num_beams": 16},
        {"temperature": 10, "length_penalty": -10, "repetition_penalty": 0.1, "seed": -1},
        {"no_repeat_ngram_size": 1, "min_tokens": 10**9, "max_tokens": 10**9, "length_penalty": 10},
    ],
)
def test_extreme_options_in_range_are_answered(ask, extreme):
    assert ask([{"role": "user", "content": ""}], extra_body=extreme).usage.completion_tokens > 0


def test_port_in_use_is_explained(cli, url, model_folder):
    cli("serve", model_folder, "--port", url.rpartition(":")[2]).fails_with("Cannot listen", "--port")
