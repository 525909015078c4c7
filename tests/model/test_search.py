"""The choice of tokens, on scripted scores."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import TopKLogitsWarper, TopPLogitsWarper

from pangu_dialogue.decoding import PRESETS
from pangu_dialogue.model.chat.policy import sampling_params
from pangu_dialogue.model.engine.beam_search import BeamSearch
from pangu_dialogue.model.engine.inputs import GenerationRequest, SamplingParams
from pangu_dialogue.model.engine.sampler import nucleus

PIECES = [
    b"",
    *(text.encode() for text in ("好", "好的", "的", "呀", "。")),
    *(bytes([byte]) for byte in "𠮷".encode()),
]
END, BYTES = 0, [6, 7, 8, 9]
DETOKENIZER = SimpleNamespace(token_bytes=lambda token, _=False: PIECES[token])


def run(weights_after, *, ids=(), turns=(), stop=(), begun=(), **options):
    """`weights_after` maps the tokens so far to each token's weight. Returns the reply, and its text at each step."""
    params = SamplingParams(**{"max_tokens": 12, **options}, stop=stop)
    start = b"".join(PIECES[token] for token in begun).decode()
    request = GenerationRequest([*ids, *begun], params, turns, reply_prefix=start, reply_prefix_ids=begun)
    search, told = BeamSearch(request, params.max_tokens, DETOKENIZER, END), []
    while search.running:
        weights = np.array([weights_after([*map(ord, beam.tokens)]) for beam in search.running], np.float32) + 1e-9
        scores = np.log(weights / weights.sum(1, keepdims=True))
        search.advance(scores, np.zeros(len(weights), np.float32))
        told.append(search.outputs()[0].text)
    return search.finished[0], told


def reciting(*tokens):
    return lambda said: np.eye(len(PIECES))[[*tokens, END][min(len(said), len(tokens))]] + np.linspace(0.02, 0.01, 10)


def wandering(seed):
    return lambda said: np.random.default_rng([seed, *said]).random(len(PIECES)) ** 4


def test_character_split_over_four_tokens_arrives_whole():
    assert run(reciting(*BYTES))[1] == ["", "", "", "𠮷", "𠮷"]


def test_stop_string_is_left_out_across_tokens_and_before_the_minimum_length():
    reply, told = run(reciting(4, 2, 4, 5), stop=["的呀"], min_tokens=10)
    assert reply.has_ended and told == ["呀", "呀好", "呀好"]


def test_beams_stream_what_they_share_before_they_end():
    reply, told = run(lambda said: reciting(1, 4, 3, 5, 1, 4)(said) ** (8 - len(said)), num_beams=2, min_tokens=6)
    assert reply.text == "好呀的。好呀" and any(0 < len(text) < 6 for text in told)


@given(
    st.integers(0, 10**6),
    st.integers(1, 4),
    st.sampled_from([0, 1]),
    st.sampled_from([(), ("的呀", "。好好"), ("好的呀", "的好")]),
)
def test_streamed_text_only_grows_and_ends_as_the_reply(seed, beams, temperature, stop):
    reply, told = run(wandering(seed), num_beams=beams, temperature=temperature, seed=seed, stop=stop)
    assert all(later.startswith(earlier) for earlier, later in zip(told, [*told[1:], reply.text], strict=True))
    assert told[-1] == reply.text and not any(string in reply.text for string in (*stop, "\ufffd"))
    whole = run(wandering(seed), num_beams=beams, temperature=temperature, seed=seed)[0].text
    assert whole == reply.text or any(whole.startswith(reply.text + string) for string in stop)


@given(st.integers(0, 10**6), st.integers(1, 3), st.sampled_from([0, 1]), st.sampled_from(["context", "reply"]))
def test_no_trigram_of_characters_repeats_however_it_is_spelled(seed, beams, temperature, scope):
    options = {"no_repeat_ngram_size": 3, "no_repeat_unit": "characters", "no_repeat_scope": scope, "min_tokens": 0}
    weights, turns = lambda said: wandering(seed)(said) * (np.arange(10) < 6), ["好的好的", "呀好的"]
    text = run(weights, turns=turns, num_beams=beams, temperature=temperature, seed=seed, **options)[0].text
    trigrams = [text[at : at + 3] for at in range(len(text) - 2)]
    assert text and len(set(trigrams)) == len(trigrams)
    assert scope == "reply" or not any(trigram in turn for trigram in trigrams for turn in turns)


@pytest.mark.parametrize(("scope", "may_copy"), [("reply", True), ("context", False)])
def test_scope_says_whether_the_context_may_be_copied(scope, may_copy):
    reply, _ = run(reciting(1, 4, 5), ids=[1, 4, 5, 3], no_repeat_ngram_size=2, no_repeat_scope=scope)
    assert (reply.text == "好呀。") == may_copy


def test_blocking_forces_neither_an_empty_reply_nor_half_a_character():
    assert run(reciting(1), ids=range(1, 10), no_repeat_ngram_size=1, min_tokens=0)[0].text == "好"
    reply, _ = run(reciting(*BYTES), ids=[7, 8], no_repeat_ngram_size=2)
    assert not any(step.has_invalid_bytes for step in reply.path()) and len(reply.text) == 1


def test_sampling_follows_the_tempered_distribution():
    weights = [0, 4, 3, 2, 1, 0, 0, 0, 0, 0]
    drawn = Counter(run(lambda _: weights, temperature=0.5, max_tokens=1, seed=seed)[0].token for seed in range(3000))
    assert [drawn[token] / 3000 for token in (1, 2, 3, 4)] == pytest.approx([16 / 30, 9 / 30, 4 / 30, 1 / 30], abs=0.03)


@given(st.integers(0, 10**6), st.integers(1, 60), st.floats(0.01, 0.99), st.sampled_from([1, 2]))
def test_nucleus_equals_transformers(seed, top_k, top_p, least):
    scores = np.random.default_rng(seed).normal(0, 2, 50).astype(np.float32)
    narrowed = TopKLogitsWarper(top_k, min_tokens_to_keep=least)(None, torch.tensor(scores)[None])
    narrowed = TopPLogitsWarper(top_p, min_tokens_to_keep=least)(None, narrowed)
    assert nucleus(scores, top_k, top_p, least).tolist() == narrowed[0].isfinite().nonzero()[:, 0].tolist()


@pytest.mark.parametrize(("penalty", "text"), [("presence_penalty", "好呀好好"), ("frequency_penalty", "好呀好呀")])
def test_presence_counts_once_and_frequency_each_time(penalty, text):
    assert run(lambda _: [0, 3, 0, 0, 2, 0, 0, 0, 0, 0], max_tokens=4, **{penalty: 1})[0].text == text


def test_sampling_looks_past_a_nucleus_that_is_wholly_blocked():
    params = SamplingParams(temperature=1, top_p=0.9, no_repeat_ngram_size=1, max_tokens=1, seed=0)
    search = BeamSearch(GenerationRequest(range(1, 25), params), 1, SimpleNamespace(token_bytes=lambda *_: b"a"), END)
    search.advance(-np.arange(40, dtype=np.float32)[None] * 3, np.zeros(1, np.float32))
    assert search.finished[0].token == 25


@pytest.mark.parametrize("unit", ["tokens", "characters"])
@pytest.mark.parametrize("scope", ["context", "reply"])
def test_no_repeat_counts_a_begun_reply_as_part_of_the_reply(unit, scope):
    options = {"no_repeat_ngram_size": 2, "no_repeat_unit": unit, "no_repeat_scope": scope, "max_tokens": 1}
    likes = [0, 0, 0, 0, 5, 1, 0, 0, 0, 0]
    assert run(lambda _: likes, begun=[1, 4, 1], **options)[0].text == "。"
    assert run(lambda _: likes, begun=[1, 4, 3], **options)[0].text == "呀"


def test_penalties_cover_a_begun_reply():
    likes = [0, 0, 0, 0, 5, 4, 0, 0, 0, 0]
    assert run(lambda _: likes, begun=[4], presence_penalty=1, max_tokens=1)[0].text == "。"


def test_continuation_keeps_the_space_before_its_first_word():
    detokenizer = SimpleNamespace(token_bytes=lambda token, is_first: b"word" if is_first else b" word")
    texts = []
    for begun in ("", "a"):
        search = BeamSearch(GenerationRequest([1], SamplingParams(), reply_prefix=begun), 1, detokenizer, END)
        search.advance(np.array([[-9, 0]], np.float32), np.zeros(1, np.float32))
        texts.append(search.finished[0].text)
    assert texts == ["word", " word"]


def said_under_chat(wanted, context=""):
    """By a model with a token for each character, which wants to say this and otherwise says 错."""
    detokenizer = SimpleNamespace(token_bytes=lambda token, _=False: chr(token).encode() if token else b"")
    options = PRESETS["chat"].but(temperature=0, num_beams=1)
    request = GenerationRequest(list(map(ord, context)), sampling_params(options), [context])
    search = BeamSearch(request, 64, detokenizer, END)
    while search.running:
        text, scores = search.running[0].text, np.full((1, 2**16), -50, np.float32)
        scores[0, ord("错")] = -9
        scores[0, ord(wanted[len(text)]) if wanted.startswith(text) and text != wanted else END] = 0
        search.advance(scores, np.zeros(1, np.float32))
    return search.finished[0].text


@pytest.mark.parametrize(
    ("reply", "context"),
    [
        ("请拨打400-820-8820。", ""),
        ("上限是10000000元", ""),
        ("去 https://example.com/help 或写信到 help@example.com。", ""),
        ("查到15012345678，已发货", "订单号是15012345678，到哪了"),
    ],
)
def test_default_decoding_does_not_change_a_number_or_an_address(reply, context):
    assert said_under_chat(reply, context) == reply


@pytest.mark.parametrize("loop", ["好的呀好的呀", "go on and go on", "1" * 30, "1，" * 15])
def test_default_decoding_still_ends_a_loop(loop):
    assert said_under_chat(loop).endswith("错")
