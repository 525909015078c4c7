"""The engine against transformers, alone and in a crowd, with and without its compiled kernels."""

import copy
import math
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from pangu_dialogue import Chatbot, DecodingOptions, PanguDialogueError
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.decoding import PRESETS
from pangu_dialogue.model.chat.policy import sampling_params
from pangu_dialogue.model.chat.tasks import gather
from pangu_dialogue.model.engine import kernels, scheduler
from pangu_dialogue.model.engine.attention import CompiledAttention, GatheringAttention
from pangu_dialogue.model.engine.cpu_layers import Int8Linear, PackedLinear
from pangu_dialogue.model.engine.detokenizer import Detokenizer
from pangu_dialogue.model.engine.inputs import GenerationRequest, ScoringRequest
from pangu_dialogue.model.engine.prefix_cache import PrefixCache
from pangu_dialogue.model.engine.request_state import RequestGroup
from pangu_dialogue.model.engine.runner import PagedRunner, PlainRunner
from pangu_dialogue.model.io.folder import load_network
from pangu_dialogue.model.io.generation_config import generation_config
from pangu_dialogue.model.ops import compiling
from pangu_dialogue.model.ops.memory import Arena

SEARCHES = [
    DecodingOptions(max_tokens=12),
    DecodingOptions(max_tokens=12, num_beams=4),
    DecodingOptions(max_tokens=16, num_beams=3, length_penalty=1.6, min_tokens=5),
    DecodingOptions(max_tokens=16, num_beams=2, length_penalty=0, min_tokens=0),
]
NO_REPEAT = [DecodingOptions(max_tokens=16, min_tokens=12, no_repeat_ngram_size=2, num_beams=n) for n in (1, 4)]
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3}
LLAMA = SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 128}
ARCHITECTURES = {
    "gpt2": SHAPE,
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 5},
    "qwen3": LLAMA | {"head_dim": 20},
    "gemma2": LLAMA | {"head_dim": 8},
}
needs_kernels = pytest.mark.skipif(kernels.compiled_kernels() is None, reason="needs AVX2 and a C compiler")


@pytest.fixture(params=[pytest.param("compiled", marks=needs_kernels), "torch"])
def backend(request, monkeypatch):
    """Fails a test in which the C kernels ran although they were off, or did not run although they were on."""
    if request.param == "torch":
        monkeypatch.setenv(compiling.KERNELS_ENV_VAR, "off")
    calls, forward = [], PackedLinear.forward
    monkeypatch.setattr(PackedLinear, "__call__", lambda layer, x: calls.append(layer) or forward(layer, x))
    yield request.param
    if "gemma2" not in request.node.name:  # It cannot use the paged cache, and so keeps torch's layers.
        assert bool(calls) == (request.param == "compiled")


@pytest.fixture(scope="module")
def prompts(chatbot, starter_dialogues):
    return [
        chatbot.chat_format.prompt(Conversation.from_turns(dialogue.turns[:3]), reply_tokens=30).ids
        for dialogue in starter_dialogues[:400:50]
    ]


def generation(prompt, options):
    return GenerationRequest(prompt, sampling_params(options))


def decode(chatbot, requests):
    outputs = chatbot.engine.generate([generation(prompt, options) for prompt, options in requests])
    return [output.outputs[0].token_ids for output in outputs]


@torch.no_grad()
def by_transformers(network, chatbot, prompt, options):
    ids, network.generation_config = torch.tensor([prompt]), transformers.GenerationConfig()
    config = generation_config(options, chatbot.chat_format)
    return network.generate(ids, attention_mask=torch.ones_like(ids), generation_config=config)[
        0, len(prompt) :
    ].tolist()


def assert_equals_transformers(network, chatbot, prompts, searches):
    requests = [(prompt, options) for prompt in prompts for options in searches]
    assert decode(chatbot, requests) == [by_transformers(network, chatbot, *request) for request in requests]


def test_searches_of_pangu_alpha_equal_transformers(backend, monkeypatch, model_folder, network, prompts):
    chatbot = Chatbot.load(model_folder)
    monkeypatch.delattr(GatheringAttention if backend == "compiled" else CompiledAttention, "__call__")
    assert_equals_transformers(network, chatbot, prompts, SEARCHES + NO_REPEAT)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_searches_of_other_architectures_equal_transformers(backend, kind, tokenizer, prompts):
    torch.manual_seed(0)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **ends, **ARCHITECTURES[kind])
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    chatbot = Chatbot.from_network(copy.deepcopy(network), tokenizer, kind)
    assert isinstance(chatbot.engine.runner, PlainRunner if kind == "gemma2" else PagedRunner)
    assert_equals_transformers(network, chatbot, prompts[:2], SEARCHES[:2])


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("kind", "shape", "context"),
    [
        ("phi3", LLAMA | {"original_max_position_embeddings": 32, "rope_parameters": LONG_ROPE}, 32),
        ("phimoe", LLAMA | {"sliding_window": 24, "num_local_experts": 2}, 24),
        ("mamba", {"hidden_size": 32, "num_hidden_layers": 1}, 2048),
    ],
)
def test_unusual_model_answers_in_int8_within_the_context_that_is_exact(tokenizer, kind, shape, context):
    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **ends, **shape)
    chatbot = Chatbot.from_network(transformers.AutoModelForCausalLM.from_config(config), tokenizer, kind, int8=True)
    assert chatbot.chat_format.context_tokens == context
    assert len(decode(chatbot, [([5, 6], DecodingOptions(min_tokens=3, max_tokens=3))])[0]) == 3


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_hub_models_equal_transformers_and_their_text_is_the_tokenizers(on_hub, name):
    chatbot, network = Chatbot.load(on_hub(name)), load_network(name, torch.float32)
    prompt = chatbot.chat_format.prompt(Conversation.from_turns(["Where would you like to travel, and why?"])).ids
    searches = [DecodingOptions(max_tokens=8, no_repeat_ngram_size=3, num_beams=beams) for beams in (1, 3)]
    assert_equals_transformers(network, chatbot, [prompt], searches)
    text = " Don’t say 𠮷野家, ok ?\n"
    ids = chatbot.chat_format.tokenizer.encode(text, add_special_tokens=False)
    assert b"".join(map(Detokenizer(chatbot.chat_format.tokenizer).token_bytes, ids)).decode() == text


def test_padded_steps_of_a_graph_give_the_same_replies(monkeypatch, model_folder, network, prompts):
    monkeypatch.setenv(compiling.KERNELS_ENV_VAR, "off")
    (chatbot := Chatbot.load(model_folder)).engine.runner.use_graphs()
    assert_equals_transformers(network, chatbot, prompts[:3], SEARCHES)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graphs_give_the_replies_of_plain_steps(network, tokenizer, prompts):
    graphed, plain = (
        Chatbot.from_network(copy.deepcopy(network).cuda(), tokenizer, "", cache_gib=0.1) for _ in range(2)
    )
    plain.engine.runner.graphs, requests = None, [(prompt, options) for prompt in prompts for options in SEARCHES]
    assert decode(graphed, requests) == decode(plain, requests) and graphed.engine.runner.graphs.captures


@needs_kernels
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_seeded_reply_has_the_same_bits_alone_and_in_a_crowd_that_overflows_the_cache(
    monkeypatch, model_folder, prompts, quantize
):
    chatbot, rng = (
        Chatbot.load(model_folder, quantize=quantize, cache_gib=400 * (384 if quantize else 768) / 2**30),
        random.Random(0),
    )
    engine, alone = chatbot.engine, []
    requests = [
        generation(rng.choice(prompts), rng.choice([*PRESETS.values()]).but(seed=n, max_tokens=15)) for n in range(40)
    ]
    for request in requests:
        engine.scheduler.reset_cache()
        alone.append(engine.generate([request])[0].outputs)
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 13)
    groups, most_running = [RequestGroup([request]) for request in requests], 0
    for group in groups:
        engine.submit(group)
        engine.submit(leaver := RequestGroup(group.requests))
        for _ in range(rng.randrange(6)):
            engine.step()
            most_running = max(most_running, engine.num_running)
        leaver.abort()
    while engine.wait_for_work(0):
        engine.step()
    assert [group.result()[0].outputs for group in groups] == alone
    assert most_running > 2 and engine.scheduler.cache.num_available == engine.scheduler.cache.capacity < 400


def test_threads_share_a_chatbot(chatbot):
    def reply(seed):
        return chatbot.reply(["你好"], decoding=PRESETS["chat"].but(seed=seed))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, range(24))) == list(map(reply, range(24)))


def test_next_turn_finds_the_earlier_turns_and_the_reply_in_the_cache(model_folder, prompts):
    engine = Chatbot.load(model_folder).engine
    (first,) = engine.generate([generation(prompts[0], SEARCHES[2])])
    history = [*prompts[0], *first.outputs[0].token_ids]
    request = generation([*history, *prompts[1][:4]], SEARCHES[0])
    (warm,) = engine.generate([request])
    engine.scheduler.reset_cache()
    (cold,) = engine.generate([request])
    assert [output.num_cached_tokens for output in (first, warm, cold)] == [0, len(history) - 1, 0]
    assert warm.outputs[0].cumulative_logprob == pytest.approx(cold.outputs[0].cumulative_logprob, abs=1e-4)


def test_beams_share_their_prompt_and_so_do_equal_requests(chatbot, prompts):
    engine, options = chatbot.engine, DecodingOptions(num_beams=4, min_tokens=9)
    engine.submit(group := RequestGroup([generation(prompts[0], options)] * 3))
    engine.step(), engine.step()
    group.abort()
    assert engine.scheduler.cache.capacity - engine.scheduler.cache.num_available == len(prompts[0]) + 3 * 4


@given(st.lists(st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(0, 3)), max_size=40))
def test_cache_never_finds_a_slot_that_holds_another_beginning(requests):
    cache, holds, held = PrefixCache(14), {}, []
    for tokens, kept in requests:
        while held and (len(held) > kept or cache.num_available < len(tokens)):
            cache.release(held.pop(kept % len(held)))
        slots = cache.acquire_prefix(tokens)
        assert [holds[slot] for slot in slots] == [tokens[: at + 1] for at in range(len(slots))]
        slots += (new := cache.extend(slots, tokens[len(slots) :]))
        assert not set(new) & {slot for other in held for slot in other}
        holds |= {slot: tokens[: at + 1] for at, slot in enumerate(slots)}
        held.append(slots)
    for slots in held:
        cache.release(slots)
    assert cache.num_available == 14


def test_interrupted_step_leaves_no_uncomputed_token_in_the_cache(monkeypatch, model_folder, chatbot):
    interrupted, turns = Chatbot.load(model_folder), ["今天天气怎么样？"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PagedRunner, "__call__", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        interrupted.reply(turns)
    request = interrupted.prepare(Conversation.from_turns(turns), PRESETS["beam"])
    (output,) = interrupted.engine.generate([request.generation])
    assert (output.num_cached_tokens, output.outputs[0].text) == (0, chatbot.reply(turns, decoding="beam"))


def test_scores_that_are_not_finite_are_an_error(network, tokenizer):
    damaged = copy.deepcopy(network)
    damaged.transformer.wpe.weight.data[20] = torch.nan
    chatbot = Chatbot.from_network(damaged, tokenizer, "damaged")
    for preset in ("greedy", "chat"):
        with pytest.raises(PanguDialogueError, match="not finite"):
            chatbot.reply(["你好，" * 15], decoding=preset)
    assert chatbot.reply(["你好"], decoding=DecodingOptions(max_tokens=3))


def test_scoring_in_pieces_equals_the_networks_own_loss(monkeypatch, chatbot, network, prompts):
    monkeypatch.setattr(scheduler, "MAX_PREFILL_TOKENS", 5)
    (output,) = chatbot.engine.generate([ScoringRequest(prompts[0], prompts[1])])
    labels = torch.tensor([[-100] * len(prompts[0]) + prompts[1]])
    loss = network(torch.tensor([prompts[0] + prompts[1]]), labels=labels).loss.item()
    assert -sum(output.continuation_logprobs) / len(prompts[1]) == pytest.approx(loss, rel=1e-5)


@needs_kernels
@settings(max_examples=60)
@given(st.integers(0, 200), st.integers(1, 12), st.integers(1, 70), st.booleans())
def test_kernel_equals_torch_and_each_row_is_as_it_is_alone(rows, sixteens, outputs, int8):
    torch.manual_seed(rows)
    x, weight, bias = torch.randn(rows, 16 * sixteens), torch.randn(outputs, 16 * sixteens), torch.randn(outputs)
    layer = PackedLinear(weight, bias, kernels.compiled_kernels(), Arena(), int8=int8)
    torch.testing.assert_close(layer.weight, weight, atol=0.05 * int8, rtol=0)
    torch.testing.assert_close(layer(x), x @ layer.weight.T + bias, atol=5e-3 if int8 else 1e-4, rtol=0)
    assert torch.equal(layer(x)[-1:], layer(x[-1:]))


@needs_kernels
def test_int8_sums_do_not_overflow():
    weight = torch.ones(2, 10_240) * torch.tensor([[1.0], [-1.0]])
    layer = PackedLinear(weight, torch.zeros(2), kernels.compiled_kernels(), Arena(), int8=True)
    assert layer(torch.ones(1, 10_240))[0].tolist() == pytest.approx([10_240, -10_240], rel=1e-3)


def test_int8_keeps_the_perplexity(backend, model_folder, starter_dialogues):
    def perplexity(chatbot):
        pairs = [(Conversation.from_turns(turns[:1]), turns[1]) for turns in (d.turns for d in starter_dialogues[::20])]
        values = [value for reply in gather(chatbot.engine, starmap(chatbot.score_reply, pairs)) for value in reply]
        return math.exp(-sum(values) / len(values))

    rounded, exact = (perplexity(Chatbot.load(model_folder, quantize=mode)) for mode in ("int8", None))
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.01)


def test_torchs_private_int8_product_is_still_there():
    layer, x = Int8Linear(torch.randn(5, 32), torch.zeros(5)), torch.randn(3, 32)
    torch.testing.assert_close(layer(x), x @ layer.weight.T, atol=0.2, rtol=0)


@needs_kernels
def test_without_a_compiler_it_warns_and_goes_on(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    assert (
        compiling._library.__wrapped__(Path(kernels.__file__).with_suffix(".c"), ()) is None
        and "Install gcc" in capsys.readouterr().err
    )


@pytest.mark.parametrize(
    "wrong", [{"quantize": "int4"}, {"cache_gib": 0}, {"cache_gib": 1e-9}, {"cache_gib": math.nan}]
)
def test_wrong_loading_options_are_explained(model_folder, wrong):
    with pytest.raises(PanguDialogueError, match=r"int8|cache"):
        Chatbot.load(model_folder, **wrong)
