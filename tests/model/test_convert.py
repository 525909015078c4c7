import argparse
import json
import os
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from pangu_dialogue import Chatbot
from pangu_dialogue.model.io.folder import load_network
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM

IDS = torch.tensor([[5, 17, 2, 40, 33]])
BLOCK_NAMES = {
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "attention.query": "attn.q_proj",
    "attention.key": "attn.k_proj",
    "attention.value": "attn.v_proj",
    "attention.dense": "attn.c_proj",
    "mlp.dense_h_to_4h": "mlp.c_fc",
    "mlp.dense_4h_to_h": "mlp.c_proj",
}


@pytest.fixture(scope="module")
def original():
    torch.manual_seed(0)
    config = PanguAlphaConfig(hidden_size=8, num_hidden_layers=3, num_attention_heads=2, max_position_embeddings=32)
    network = PanguAlphaForCausalLM(config).eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter.copy_(torch.randn_like(parameter).half())
    return network


@pytest.fixture
def convert(cli, tmp_path):
    return lambda checkpoint, *options: cli("convert", checkpoint, "--out", tmp_path / "out", *options)


def save_port(folder, weights):
    folder.mkdir()
    torch.save({**weights, "transformer.h.0.attn.masked_bias": torch.tensor(-1e4)}, folder / "pytorch_model.bin")
    (folder / "config.json").write_text('{"model_type": "gpt_pangu", "num_heads": 2}')
    return folder


def save_megatron(folder, network, query_table="topQueryEmbedding", **options):
    weights = {name.removeprefix("transformer."): tensor.half() for name, tensor in network.state_dict().items()}
    body = {f"final_layernorm.{kind}": weights[f"ln_f.{kind}"] for kind in ("weight", "bias")}
    for index, block in enumerate(["layers.0", "layers.1", "topQueryLayer"]):
        for theirs, ours in BLOCK_NAMES.items():
            body |= {f"{block}.{theirs}.{kind}": weights[f"h.{index}.{ours}.{kind}"] for kind in ("weight", "bias")}
    language_model = {
        "embedding": {
            "word_embeddings": {"weight": torch.cat([weights["wte.weight"], torch.ones(64, 8).half()])},
            "position_embeddings": {"weight": weights["wpe.weight"]},
        },
        query_table: {"top_query_embeddings": {"weight": weights["wqe.weight"]}},
        "transformer": body,
    }
    contents = {
        "model": {"language_model": language_model},
        "args": argparse.Namespace(num_attention_heads=2, params_dtype=torch.half),
        "random_rng_state": random.getstate(),
        "np_rng_state": np.random.get_state(),
    }
    (folder / "iter_0001000/mp_rank_00").mkdir(parents=True)
    torch.save(contents, folder / "iter_0001000/mp_rank_00/model_optim_rng.pt", **options)
    return folder


def logits_of(folder, ids=IDS):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits


def test_port_converts_to_the_same_logits(convert, cli, original, tmp_path):
    assert convert(save_port(tmp_path / "port", original.state_dict())).status == 0
    assert torch.equal(logits_of(tmp_path / "out"), original(IDS).logits)
    cli("chat", tmp_path / "out").fails_with("without a tokenizer", "--vocab")


@pytest.mark.parametrize(("query_table", "is_zip"), [("topQueryEmbedding", True), ("task_embedding", False)])
def test_megatron_converts_to_the_same_logits_in_its_own_precision(convert, original, tmp_path, query_table, is_zip):
    finished = convert(save_megatron(tmp_path / "in", original, query_table, _use_new_zipfile_serialization=is_zip))
    assert finished.status == 0, finished.err
    assert torch.equal(logits_of(tmp_path / "out"), original(IDS).logits)
    assert load_file(tmp_path / "out/model.safetensors")["transformer.wte.weight"].dtype == torch.half


def test_views_of_one_buffer_and_shared_tensors_convert_into_shards(convert, original, tmp_path, monkeypatch):
    monkeypatch.setattr("pangu_dialogue.model.pangu.convert._MAX_SHARD_SIZE", 100_000)
    weights = original.state_dict()
    views = torch.cat([tensor.flatten() for tensor in weights.values()]).split([t.numel() for t in weights.values()])
    weights = {name: view.view_as(weights[name]) for name, view in zip(weights, views, strict=True)}
    weights["transformer.wqe.weight"] = weights["transformer.wpe.weight"]

    assert convert(save_port(tmp_path / "port", weights)).status == 0
    assert len(list((tmp_path / "out").glob("model-*.safetensors"))) > 1
    torch.testing.assert_close(load_network(str(tmp_path / "out"), torch.float32).state_dict(), weights, atol=0, rtol=0)


def test_reference_port_gives_the_reference_logits(convert, shared, tmp_path):
    assert convert(shared / "reference/pangu-tiny").status == 0
    expected = json.loads((shared / "reference/pangu-tiny/expected.json").read_text())
    logits = logits_of(tmp_path / "out", torch.tensor([expected["input_ids"]]))[0]
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-4, rtol=0)


def test_vocab_attaches_the_published_tokenizer(convert, shared, original, tmp_path):
    folder = shared / "reference/pangu-vocab"
    assert convert(save_port(tmp_path / "port", original.state_dict()), "--vocab", folder / "vocab.model").status == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    for case in json.loads((folder / "expected.json").read_text()):
        assert tokenizer.encode(case["text"]) == case["ids"]
    assert tokenizer.decode(tokenizer.encode("看 Star Wars\n好，吗")) == "看 Star Wars\n好,吗"
    chatbot = Chatbot.load(tmp_path / "out")
    assert (chatbot.chat_format.end_id, chatbot.chat_format.separators.document_end) == (5, 9)
    assert chatbot.reply(["你好"], decoding="greedy")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"transformer.h.1.ln_2.bias": None}, "transformer.h.1.ln_2.bias is missing"),
        ({"transformer.extra": torch.ones(1)}, "transformer.extra has no place"),
        ({"transformer.ln_f.bias": torch.ones(9)}, "transformer.ln_f.bias has the wrong shape"),
        ({"lm_head.weight": torch.ones(40_000, 8)}, "differs from the word table"),
    ],
)
def test_missing_or_unexpected_tensor_is_an_error(convert, original, tmp_path, change, cause):
    convert(save_port(tmp_path / "port", original.state_dict() | change)).fails_with(cause)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("function", [os.makedirs, os.mkdir])
def test_code_in_a_checkpoint_is_never_run(convert, original, tmp_path, function):
    class Payload:
        def __reduce__(self):
            return function, (str(tmp_path / "ran"),)

    assert convert(save_port(tmp_path / "port", original.state_dict() | {"extra": Payload()})).status in (0, 2)
    assert not (tmp_path / "ran").exists()


def test_other_mistakes_are_explained(convert, original, model_folder, write, tmp_path):
    port = save_port(tmp_path / "port", original.state_dict())
    convert(port, "--vocab", model_folder / "tokenizer.model").fails_with("Give PanGu-α's vocab.model")
    convert(write("cut.bin", (port / "pytorch_model.bin").read_bytes()[:5000])).fails_with("does not load")
    convert(tmp_path / "nowhere").fails_with("no checkpoint here")
    (port / "config.json").unlink()
    convert(port).fails_with("--heads")
    assert convert(port, "--heads", 2).status == 0
