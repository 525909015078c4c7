"""Each C kernel against torch's own operation in fp64."""

import random
from itertools import accumulate

import pytest
import torch
from torch.nn import functional

from pangu_dialogue.model.ops import training_kernels
from pangu_dialogue.model.ops.training_kernels import CausalAttention, Gelu, cross_entropy_, has_kernels_for

pytestmark = pytest.mark.skipif(not has_kernels_for(torch.zeros(1)), reason="needs an x86 processor and a C compiler")


@pytest.fixture(params=["widest", "avx2"], autouse=True)
def instructions(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "avx2":
        monkeypatch.setattr(training_kernels, "_AVX512", ())


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def dtype(request):
    return request.param


def assert_same_with_gradients(ours, reference, inputs):
    dtype, exact = inputs[0].dtype, [tensor.double().requires_grad_() for tensor in inputs]
    found, expected = ours(*(tensor.requires_grad_() for tensor in inputs)), reference(*exact)
    by_output = torch.randn_like(found)
    found = [found, *torch.autograd.grad(found, inputs, by_output)]
    expected = [expected, *torch.autograd.grad(expected, exact, by_output.double())]
    for result, exact_result in zip(found, expected, strict=True):
        torch.testing.assert_close(
            result.double(), exact_result, atol=2e-5, rtol=1e-5 if dtype == torch.float32 else 2**-8
        )


@pytest.mark.parametrize("width", [32, 96])
def test_attention_stays_within_each_example(dtype, width):
    lengths = [1, 31, 32, 33, 200, *random.Random(width).choices(range(1, 90), k=8)]
    bounds = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)

    def reference(*states):
        examples = zip(*(tensor.transpose(0, 1).split(lengths, 1) for tensor in states), strict=True)
        mixed = [functional.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.2) for qkv in examples]
        return torch.cat(mixed, 1).transpose(0, 1)

    inputs = [torch.randn(3, sum(lengths), width, dtype=dtype).transpose(0, 1) for _ in range(3)]
    assert_same_with_gradients(lambda *states: CausalAttention.apply(*states, bounds, 0.2), reference, inputs)


def test_gelu_is_the_exact_one(dtype):
    assert_same_with_gradients(Gelu.apply, functional.gelu, [(torch.randn(7, 777) * 5).to(dtype)])


@pytest.mark.parametrize("vocab", [5, 2003])
def test_cross_entropy_leaves_the_gradient_in_the_logits(dtype, vocab):
    logits, targets = (torch.randn(50, vocab) * 20).to(dtype), torch.randint(vocab, (50,))
    exact = logits.double().requires_grad_()
    (expected := functional.cross_entropy(exact, targets, reduction="sum")).backward()
    assert cross_entropy_(logits, targets).item() == pytest.approx(expected.item(), rel=1e-6)
    torch.testing.assert_close(logits.double(), exact.grad, atol=1e-6, rtol=1e-5 if dtype == torch.float32 else 2**-8)
    with pytest.raises(IndexError):
        cross_entropy_(logits, targets + vocab)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_stays_visible_to_the_watchdogs(dtype, fault):
    states = torch.ones(4, 1, 32, dtype=dtype)
    states[2, 0, 5] = fault
    bounds = torch.tensor([0, 4], dtype=torch.int32)
    assert not Gelu.apply(states).isfinite().all()
    assert (
        not CausalAttention.apply(states, torch.ones_like(states), torch.ones_like(states), bounds, 1).isfinite().all()
    )
    assert not cross_entropy_(states[:, 0], torch.zeros(4, dtype=torch.long)).isfinite()
