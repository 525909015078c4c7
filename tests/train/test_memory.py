import re
from dataclasses import replace

import pytest
import torch

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.backend.lora import add_adapters
from pangu_dialogue.train.backend.memory import _PROCESS_BYTES, GIB, Memory, MemoryEstimator, ModelSize, check_fits
from pangu_dialogue.train.recipes import PACKAGED_RECIPES, load_run_config
from pangu_dialogue.train.starting_point import StartingPoint


@pytest.fixture
def estimator_of(tokenizer):
    def estimator_of(recipe, *overrides, ranks=1, device="cuda"):
        config = load_run_config(recipe, ["data.train=corpus", "init_from=model", *overrides])
        network = StartingPoint(config.model_copy(update={"init_from": None}), tokenizer).meta_network
        add_adapters(network, config.lora)
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        return MemoryEstimator(ModelSize.of(network), config.train, config.model.context_tokens, ranks, dtype, device)

    return estimator_of


@pytest.mark.parametrize(("recipe", "parameters"), [("350M", 345_368_576), ("2.6B", 2_625_295_360)])
def test_recipes_have_the_published_sizes_whatever_the_tokenizer(estimator_of, recipe, parameters):
    assert estimator_of(recipe).model.parameters == estimator_of(f"{recipe}-finetune").model.parameters == parameters


@pytest.mark.parametrize("recipe", PACKAGED_RECIPES)
def test_every_recipe_fits_one_large_gpu(estimator_of, recipe):
    assert Memory(79 * GIB, 128 * GIB).can_hold(estimator_of(recipe).estimate())


@pytest.mark.parametrize(
    ("ranks", "device", "gib", "named"),
    [
        (1, "cuda", 24, "offload_optimizer=true"),
        (8, "cuda", 16, "activation_checkpointing=true"),
        (1, "cpu", 23, "lora.rank"),
    ],
)
def test_refusal_names_settings_whose_estimate_fits(estimator_of, ranks, device, gib, named):
    available = Memory(gib * GIB, gib * GIB if device == "cpu" else 128 * GIB)
    with pytest.raises(ConfigError, match=named) as refusal:
        check_fits(estimator_of("2.6b", ranks=ranks, device=device), available)
    advised = re.findall(r"\w+\.\w+=\w+", str(refusal.value))
    assert available.can_hold(estimator_of("2.6b", *advised[:-1], ranks=ranks, device=device).estimate())
    check_fits(estimator_of("2.6b", advised[-1], ranks=ranks, device=device), available)


def test_estimate_and_advice_hold_for_the_memory_that_steps_really_take(estimator_of, measure_steps):
    large = ["model.width=256", "model.vocab_size=2400", "train.batch_tokens=2048"]
    # Python and its libraries take _PROCESS_BYTES, which the measurement of tensors leaves out.
    tensor_budget = 160 * 2**20
    available = Memory(tensor_budget + _PROCESS_BYTES, tensor_budget + _PROCESS_BYTES)
    with pytest.raises(ConfigError, match="It should fit with") as refusal:
        check_fits(estimator_of("tiny", *large, device="cpu"), available)
    advised = re.findall(r"\w+\.\w+=\w+", str(refusal.value))[:-1]

    cases = [large, [*large, *advised], [*large, "train.activation_checkpointing=true"]]
    measured = [result["peak_tensor_bytes"] for result in measure_steps(*cases)]
    estimated = [estimator_of("tiny", *case, device="cpu").estimate().device - _PROCESS_BYTES for case in cases]
    assert measured[1] <= tensor_budget < measured[0]
    # The estimate is an upper bound, since an allocator needs more than the tensors that are alive.
    for estimate, peak in zip(estimated, measured, strict=True):
        assert peak <= estimate <= 1.6 * peak


def test_each_zero_stage_saves_memory_on_many_ranks(estimator_of):
    estimator = replace(estimator_of("2.6b", ranks=16), dtype=torch.float32)
    needs = [estimator.with_settings(zero_stage=stage).estimate().device for stage in range(4)]
    assert needs == sorted(set(needs), reverse=True)
