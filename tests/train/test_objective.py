"""The fast loss against the plain one of `transformers`, which sees each example alone."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pangu_dialogue.model.ops import packed_attention
from pangu_dialogue.model.ops.dropout import Dropout
from pangu_dialogue.model.tokenization.chat_format import ChatFormat, Example
from pangu_dialogue.train.backend import chunked_head
from pangu_dialogue.train.backend.flops import FlopCounter
from pangu_dialogue.train.backend.lora import add_adapters
from pangu_dialogue.train.config import LoraConfig
from pangu_dialogue.train.data.batches import MicroBatch
from pangu_dialogue.train.objectives.language_modelling import (
    PackedLanguageModelling,
    PaddedLanguageModelling,
    obstacle_to_packing,
)

SHAPE = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48, "head_dim": 8}


def network_of(kind, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SHAPE, max_position_embeddings=16, initializer_range=0.3, **settings)
    return AutoModelForCausalLM.from_config(config).eval()


def examples_of(*sizes):
    return [Example(torch.randint(96, (size,)).tolist(), [False] * 2 + [True] * (size - 2)) for size in sizes]


def nats_alone(network, examples):
    total = 0
    for example in examples:
        ids = torch.tensor([example.ids])
        labels = ids.masked_fill(~torch.tensor([example.supervised]), -100)
        total = total + network(ids, labels=labels).loss * sum(example.supervised)
    return total


@pytest.mark.parametrize("objective", [PackedLanguageModelling, PaddedLanguageModelling])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("pangu_alpha", {}),
        ("gpt2", {}),
        ("qwen3", GROUPED),
        ("mistral", GROUPED | {"sliding_window": 4}),
        ("phi", {"intermediate_size": 48}),  # Its head has a bias.
    ],
)
def test_loss_and_gradients_are_those_of_each_example_alone(monkeypatch, objective, kind, settings):
    monkeypatch.setattr(chunked_head, "_CPU_CHUNK_TOKENS", 32)
    monkeypatch.setattr(packed_attention, "BLOCK_TOKENS", 11)
    network, examples = network_of(kind, **settings), examples_of(9, 4, 16, 4, 3, 9)
    assert obstacle_to_packing(network) is None
    expected = nats_alone(network, examples)
    gradients = torch.autograd.grad(expected / 3, list(network.parameters()))
    loss_of = objective(network)
    nats = loss_of(MicroBatch(examples))
    torch.testing.assert_close(nats, expected)
    torch.testing.assert_close(
        torch.autograd.grad(nats / 3, list(network.parameters())), gradients, atol=1e-4, rtol=1e-4
    )
    with torch.no_grad():
        torch.testing.assert_close(loss_of(MicroBatch(examples)), expected)
    assert loss_of(MicroBatch([])) == 0


def test_batches_of_many_sizes_give_products_of_few_shapes():
    network, rows = network_of("pangu_alpha"), set()
    for block in network.base_model.h:
        block.mlp.register_forward_pre_hook(lambda _, inputs: rows.add(inputs[0].shape[1]))
    objective = PackedLanguageModelling(network)
    for size in range(3, 17):
        objective(MicroBatch(examples_of(size, size, 12)))
    assert rows == {32, 64}


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_packed_dialogues_have_their_own_loss_on_hub_models(on_hub, starter_dialogues, name):
    network = AutoModelForCausalLM.from_pretrained(on_hub(name), dtype=torch.float32)
    chat_format = ChatFormat(AutoTokenizer.from_pretrained(name), 96)
    examples = [next(chat_format.examples(dialogue)) for dialogue in starter_dialogues[:3]]
    expected = nats_alone(network, examples)
    torch.testing.assert_close(PackedLanguageModelling(network)(MicroBatch(examples)), expected, atol=0, rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]}),  # A convolution reaches across examples.
        ("granite", GROUPED | {"logits_scaling": 4.0}),
        ("gemma2", GROUPED),
        ("bloom", {}),
    ],
)
def test_models_that_packing_would_change_are_found_and_left_as_they_were(kind, settings):
    network, examples = network_of(kind, **settings), examples_of(5, 9)
    expected = nats_alone(network, examples)
    assert obstacle_to_packing(network)
    torch.testing.assert_close(PaddedLanguageModelling(network)(MicroBatch(examples)), expected)


def test_gpu_kernel_is_called_as_its_signature_asks(monkeypatch):
    monkeypatch.setattr(packed_attention, "fits_flash_kernel", lambda *_: True)
    query, key = (torch.empty(1, heads, 9, 8, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    segments = packed_attention.Segments([2, 2, 5], torch.device("meta"))
    mixed, _ = packed_attention.packed_attention(None, query, key, key, None, segments=segments, sliding_window=4)
    assert mixed.shape == (1, 9, 4, 8)


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("kind", ["pangu_alpha", "gpt2"])
def test_counted_arithmetic_is_what_torch_counts_plus_attention(kind, rank, monkeypatch):
    # torch's counter does not see oneDNN's matmul.
    monkeypatch.setattr("pangu_dialogue.train.backend.matmul._prefers_onednn", lambda dtype: False)
    add_adapters(network := network_of(kind), LoraConfig(rank=rank))
    objective, batch = PackedLanguageModelling(network), MicroBatch(examples_of(9, 4, 16))
    counter = FlopCounter(objective)
    addmm_in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=addmm_in_place) as reference:
        with counter.forward_pass(batch):
            nats = objective(batch)
        nats.backward()
    products = sum(count for op, count in reference.get_flop_counts()["Global"].items() if "mm" in str(op))
    attended_pairs = 36 + 6 + 120
    assert counter.flops == products + 12 * 32 * 2 * attended_pairs


def test_dropout_drops_its_share_keeps_the_mean_and_follows_the_seed():
    dropout, ones = Dropout(0.1), torch.ones(999, 1001)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.002) and first.mean() == pytest.approx(1, abs=0.002)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first) and torch.equal(dropout.eval()(ones), ones)
