"""What only a GPU can show. `make gpu-check` runs these."""

import shutil

import pytest
import torch

from pangu_dialogue import Chatbot
from pangu_dialogue.model.ops.packed_attention import Segments, fits_flash_kernel, packed_attention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("window", [None, 16])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_flash_kernel_gives_the_results_and_gradients_of_a_cpu(key_heads, window):
    torch.manual_seed(0)
    lengths, results = [1, 7, 7, 130, 300], []
    inputs = [torch.randn(1, heads, sum(lengths), 80).bfloat16() for heads in (4, key_heads, key_heads)]
    if not fits_flash_kernel(inputs[0].cuda(), inputs[2].cuda(), dropout=0.0):
        pytest.skip("this GPU is older than the kernel")
    for device, dtype in (("cpu", torch.float32), ("cuda", torch.bfloat16)):
        states = [each.to(device, dtype).requires_grad_() for each in inputs]
        segments = Segments(lengths, torch.device(device))
        mixed, _ = packed_attention(None, *states, None, segments=segments, sliding_window=window)
        results.append([each.float().cpu() for each in (mixed, *torch.autograd.grad(mixed.square().sum(), states))])
    torch.testing.assert_close(results[1], results[0], atol=0.15, rtol=0.05)


@pytest.mark.parametrize(
    "settings",
    [
        ["train.precision=auto"],
        ["train.precision=fp16", "train.zero_stage=2"],
        ["train.zero_stage=2", "train.offload_optimizer=true"],
        ["train.zero_stage=3", "train.activation_checkpointing=true", "train.micro_batch_tokens=64"],
    ],
)
def test_half_precision_follows_the_fp32_curve_and_resumes(one_rank, new_run, settings):
    full, half = one_rank.train(new_run(), "train.precision=fp32"), one_rank.train(new_run(), *settings)
    unbroken = half.losses()
    assert unbroken == pytest.approx(full.losses(), abs=0.3)
    for lost in ("model", "checkpoints/step-0000060"):
        shutil.rmtree(half.path / lost)
    assert one_rank.train(half, *settings).losses() == pytest.approx(unbroken, abs=0.02)
    assert Chatbot.load(half.path).reply(["你好"], decoding="greedy")


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("tunes", ["false", "true"])
def test_two_gpus_follow_the_curve_of_one(one_rank, two_ranks, new_run, tunes, tmp_path):
    settings = ["train.precision=fp32", "train.zero_stage=2"]
    alone = one_rank.train(new_run(), *settings)
    shared = two_ranks.train(
        new_run(), *settings, f"collectives.tune={tunes}", environment={"XDG_CACHE_HOME": str(tmp_path)}
    )
    assert any(tmp_path.rglob("table.json")) == (tunes == "true")
    assert shared.losses() == pytest.approx(alone.losses(), abs=0.01)
