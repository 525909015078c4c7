from dataclasses import replace

import pytest
import torch

from pangu_dialogue import Chatbot, DecodingOptions, PanguDialogueError
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.decoding import PRESETS
from pangu_dialogue.model.chat.policy import sampling_params
from pangu_dialogue.model.engine.inputs import GenerationRequest

CONTEXTS = [
    ["你好"],
    ["今天天气怎么样？", "有点冷，还下雨了。", "那还出去吗？"],
    ["吃饭了吗？"],
    ["我昨天去看电影了。"],
]


@pytest.fixture
def prompts(chatbot):
    return [chatbot.chat_format.prompt(Conversation.from_turns(turns)).ids for turns in CONTEXTS]


@pytest.fixture
def decode(chatbot, prompts):
    def decode(prompts=prompts, **options):
        params = sampling_params(DecodingOptions(**{"max_tokens": 20, **options}))
        requests = [GenerationRequest(ids, replace(params, sample_index=at)) for at, ids in enumerate(prompts)]
        replies = [output.outputs[0] for output in chatbot.engine.generate(requests)]
        return [reply.token_ids[:-1] if reply.finish_reason == "stop" else reply.token_ids for reply in replies]

    return decode


@torch.no_grad()
def log_probabilities(network, ids):
    return network(torch.tensor([ids]), use_cache=False).logits[0].log_softmax(-1)


def likelihood(chatbot, network, prompt, reply):
    ids = [*prompt, *reply, chatbot.chat_format.end_id]
    table = log_probabilities(network, ids)
    return sum(table[place - 1, ids[place]].item() for place in range(len(prompt), len(ids)))


def test_greedy_in_a_batch_equals_a_plain_loop_without_a_cache(chatbot, network, prompts, decode):
    for prompt, reply in zip(prompts, decode(min_tokens=0), strict=True):
        expected = []
        while len(expected) < 20:
            token = log_probabilities(network, prompt + expected)[-1].argmax().item()
            if token == chatbot.chat_format.end_id:
                break
            expected.append(token)
        assert reply == expected


def test_beams_find_likelier_replies_than_greedy(chatbot, network, prompts, decode):
    def total(replies):
        return sum(likelihood(chatbot, network, *pair) for pair in zip(prompts, replies, strict=True))

    assert total(decode(num_beams=8, length_penalty=0)) > total(decode())


def test_length_penalty_lengthens_beams(decode):
    assert sum(map(len, decode(num_beams=4, length_penalty=3))) > sum(map(len, decode(num_beams=4, length_penalty=0)))


@pytest.mark.parametrize("beams", [1, 4])
def test_sampling_repeats_with_a_seed_and_varies_without(decode, beams):
    options = {"temperature": 1.5, "num_beams": beams}
    assert decode(seed=1, **options) == decode(seed=1, **options) != decode(seed=2, **options)
    assert decode(**options) != decode(**options)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0}, {"temperature": 1e-30}])
def test_the_narrowest_sampling_is_greedy(decode, narrow):
    assert decode(**{"temperature": 1, **narrow}) == decode()


@pytest.mark.parametrize("strategy", [{}, {"num_beams": 3}, {"temperature": 1, "seed": 0}])
def test_minimum_length_and_no_repeat_hold(decode, strategy):
    for reply in decode(min_tokens=18, no_repeat_ngram_size=2, **strategy):
        bigrams = [tuple(reply[start : start + 2]) for start in range(len(reply) - 1)]
        assert len(reply) >= 18 and len(set(bigrams)) == len(bigrams)


def test_repetition_penalty_covers_the_reply_but_not_the_history(decode):
    plain, punished = decode(min_tokens=20), decode(min_tokens=20, repetition_penalty=10)
    assert [reply[0] for reply in punished] == [reply[0] for reply in plain]
    assert sum(len(set(reply)) for reply in punished) > sum(len(set(reply)) for reply in plain)


def test_no_special_token_is_ever_generated(chatbot, decode):
    replies = decode(prompts=[[2]] * 100, temperature=10, min_tokens=20, seed=0)
    assert not {token for reply in replies for token in reply} & set(chatbot.chat_format.tokenizer.all_special_ids)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_answers_a_history_longer_than_the_context(chatbot, preset):
    reply = chatbot.reply(
        ["今天天气很好，我们去公园散步吧。"] * 50, decoding=PRESETS[preset].but(seed=0, max_tokens=500)
    )
    assert reply and "\ufffd" not in reply


@pytest.mark.parametrize("turns", ["你好", [], [1], ["\ud800"]])
def test_wrong_turns_are_explained(chatbot, turns):
    with pytest.raises(PanguDialogueError, match=r"list of turns|surrogate"):
        chatbot.reply(turns)


def test_wrong_options_are_explained(chatbot):
    with pytest.raises(PanguDialogueError, match="greedy, sampling"):
        chatbot.reply(["你好"], decoding="bean")
    with pytest.raises(PanguDialogueError, match="Did you mean num_beams"):
        DecodingOptions(num_beam=2)
    with pytest.raises(PanguDialogueError, match="no decoding preset"):
        chatbot.reply(["你好"], decoding={"num_beams": 2})


def test_rows_of_the_word_table_that_no_token_spells_are_never_generated(tokenizer):
    from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM

    network = PanguAlphaForCausalLM(PanguAlphaConfig(hidden_size=32, num_hidden_layers=1))
    assert network.config.vocab_size > 10 * len(tokenizer)
    options = DecodingOptions(temperature=1, seed=0, max_tokens=20)
    assert Chatbot.from_network(network, tokenizer, "padded").reply(["你好"], decoding=options)
