import json

import pytest
import torch
from safetensors.torch import load_file

from pangu_dialogue.model.loss import token_nats
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.tokenization.chat_format import Example

TINY = {
    "vocab_size": 96,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
}


@pytest.fixture(params=["sdpa", "eager"])
def network(request):
    torch.manual_seed(0)
    config = PanguAlphaConfig(**TINY, initializer_range=0.3, attn_implementation=request.param)
    return PanguAlphaForCausalLM(config).eval().requires_grad_(False)


def test_logits_equal_the_published_port(network, shared):
    folder = shared / "reference/pangu-tiny"
    weights = load_file(folder / "model.safetensors")
    network.load_state_dict({name: w for name, w in weights.items() if not name.endswith(("attn.bias", "masked_bias"))})
    expected = json.loads((folder / "expected.json").read_text())
    logits = network(torch.tensor([expected["input_ids"]])).logits[0]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("layers", "width", "heads", "parameters"), [(24, 1024, 16, 345_368_576), (32, 2560, 32, 2_625_295_360)]
)
def test_published_sizes_have_the_published_parameter_counts(layers, width, heads, parameters):
    with torch.device("meta"):
        config = PanguAlphaConfig(num_hidden_layers=layers, hidden_size=width, num_attention_heads=heads)
        assert PanguAlphaForCausalLM(config).num_parameters() == parameters


def test_cache_gives_the_logits_of_a_full_pass(network):
    ids = torch.randint(96, (2, 12))
    output = network(ids[:, :5], use_cache=True)
    steps = [output.logits]
    for position in range(5, 12):
        output = network(ids[:, position : position + 1], cache=output.cache)
        steps.append(output.logits)
    torch.testing.assert_close(torch.cat(steps, 1), network(ids).logits, atol=1e-4, rtol=0)


def test_only_the_last_layer_asks_by_position(network):
    ids = torch.randint(96, (1, 8))
    before = network(ids, output_hidden_states=True)
    network.transformer.wqe.weight[5] += 1
    after = network(ids, output_hidden_states=True)
    assert torch.equal(before.hidden_states[2], after.hidden_states[2])
    assert (before.logits != after.logits).any(-1)[0].tolist() == [position == 5 for position in range(8)]


def test_examples_in_a_batch_have_the_loss_that_they_have_alone(network):
    examples = [
        Example(torch.randint(96, (size,)).tolist(), [False] * 2 + [True] * (size - 2)) for size in (9, 4, 7, 5)
    ]
    together = token_nats(network, examples)
    alone = []
    for example in examples:
        ids = torch.tensor([example.ids])
        labels = ids.masked_fill(~torch.tensor([example.supervised]), -100)
        alone.append(network(ids, labels=labels).loss)
    means = [part.mean() for part in together.split([sum(example.supervised) for example in examples])]
    torch.testing.assert_close(means, alone, atol=1e-4, rtol=0)
