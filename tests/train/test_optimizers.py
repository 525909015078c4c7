"""Muon against torch's own, on any number of ranks; the schedules; and the choice of precision."""

import copy
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.train.backend import matmul, precision
from pangu_dialogue.train.backend.optimizers import build_optimizer, learning_rate_at
from pangu_dialogue.train.config import TrainConfig
from pangu_dialogue.train.recipes import load_run_config

MUON = ("train.optimizer=muon", "train.schedule=wsd", "train.max_steps=8", "train.sample_replies=0")


def test_muon_takes_the_steps_of_torchs_own_beside_adamw():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 8}
    start = PanguAlphaForCausalLM(PanguAlphaConfig(vocab_size=50, **shape))
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    named = dict(theirs.named_parameters())
    matrices = [named.pop(name) for name, each in list(named.items()) if ".h." in name and each.ndim == 2]
    groups = [{"params": [each], "weight_decay": 0.1 * (each.ndim > 1)} for each in named.values()]
    optimizers = [
        build_optimizer(ours, TrainConfig(optimizer="muon"), zero_stage=0),
        torch.optim.Muon(matrices, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, betas=(0.9, 0.95)),
    ]
    for _ in range(4):
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.grad = torch.randn_like(own)
            other.grad = own.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for own, other, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        # torch's iteration is in bf16.
        assert (own - other).norm() < 0.05 * (other - first).norm()


@pytest.mark.parametrize("stage", [0, 2])
def test_muon_on_two_ranks_resumes_the_curve_of_one(one_rank, two_ranks, new_run, stage):
    # With three layers, a rank's slice ends inside a matrix.
    settings = (*MUON, "model.layers=3", "checkpoint.every_steps=4")
    alone, run = one_rank.train(new_run(), *settings), new_run()
    shutil.copytree(alone.path, run.path, ignore=shutil.ignore_patterns("model", "step-0000008"))
    two_ranks.train(run, *settings, f"train.zero_stage={stage}", "train.micro_batch_tokens=64")
    assert "Resuming after step 4" in run.said
    for key in ("loss", "valid_loss"):
        assert run.losses(key) == pytest.approx(alone.losses(key), abs=1e-3)


def test_muon_refuses_zero_3():
    with pytest.raises(ConfigError, match="ZeRO-3"):
        load_run_config("tiny", ["train.optimizer=muon", "train.zero_stage=3"])


def test_wsd_warms_up_holds_and_falls_in_a_line():
    config = TrainConfig(schedule="wsd", learning_rate=1, warmup_steps=2, decay_share=0.5, final_learning_rate_share=0)
    rates = [learning_rate_at(step, 10, config) for step in range(1, 11)]
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0])


@pytest.mark.parametrize(
    ("instructions", "other_rank", "asked", "so_far", "chosen"),
    [
        ("avx512_bf16", "bf16", "auto", None, "bf16"),
        ("amx_bf16", "bf16", "auto", None, "bf16"),
        ("avx512_vnni", "bf16", "auto", None, "fp32"),
        ("avx512_bf16", "fp32", "auto", None, "fp32"),
        ("avx512_bf16", "bf16", "auto", "fp32", "fp32"),
        ("avx2", "fp32", "auto", "bf16", "bf16"),
        ("avx2", "fp32", "fp16", "bf16", "fp16"),
    ],
)
def test_precision_follows_the_hardware_then_the_run(monkeypatch, instructions, other_rank, asked, so_far, chosen):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {instructions: True})
    job = SimpleNamespace(device=torch.device("cpu"), share=lambda own: [own, other_rank])
    assert precision.choose_precision(asked, so_far, job)[0] == chosen


@pytest.mark.parametrize(("began_in", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_run_resumes_exactly_in_the_precision_that_it_began_in(one_rank, run, began_in, dtype):
    settings = (*MUON, "model.heads=1", "checkpoint.every_steps=4")
    unbroken = one_rank.train(run, *settings, f"train.precision={began_in}").losses()
    for folder in ("model", "checkpoints/step-0000008"):
        shutil.rmtree(run.path / folder)
    one_rank.train(run, *settings, "train.precision=auto")
    assert f"Computing in {began_in}" in run.said and run.losses() == unbroken
    assert json.loads((run.path / "run.json").read_text())["precision"] == began_in
    assert run.weights()["transformer.wte.weight"].dtype == dtype


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_linear_layers_give_the_same_through_onednn(monkeypatch):
    monkeypatch.setattr(matmul, "_prefers_onednn", lambda dtype: True)
    plain = nn.Sequential(nn.Linear(9, 17), nn.Linear(17, 5, bias=False), nn.Linear(5, 3).requires_grad_(False))
    matmul.use_fastest_matmul(fast := copy.deepcopy(plain))
    hidden, results = torch.randn(2, 7, 9, requires_grad=True), []
    for network in (plain, fast):
        output, trained = network(hidden), [each for each in network.parameters() if each.requires_grad]
        results.append([output, *torch.autograd.grad(output.square().sum(), [hidden, *trained])])
    assert "forward" in vars(fast[0])
    torch.testing.assert_close(*results)
