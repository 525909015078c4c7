import re
from dataclasses import replace

import pytest
import torch

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.backend.lora import add_adapters
from pangu_dialogue.train.backend.memory import GIB, Memory, MemoryEstimator, ModelSize, check_fits
from pangu_dialogue.train.recipes import PACKAGED_RECIPES, load_run_config
from pangu_dialogue.train.starting_point import StartingPoint


@pytest.fixture
def work_of(tokenizer):
    def work_of(recipe, *overrides, ranks=1, device="cuda"):
        config = load_run_config(recipe, ["data.train=corpus", "init_from=model", *overrides])
        outline = StartingPoint(config.model_copy(update={"init_from": None}), tokenizer).outline
        add_adapters(outline, config.lora)
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        return MemoryEstimator(ModelSize.of(outline), config.train, config.model.context_tokens, ranks, dtype, device)

    return work_of


@pytest.mark.parametrize(("recipe", "parameters"), [("350M", 345_368_576), ("2.6B", 2_625_295_360)])
def test_recipes_have_the_published_sizes_whatever_the_tokenizer(work_of, recipe, parameters):
    assert work_of(recipe).model.parameters == work_of(f"{recipe}-finetune").model.parameters == parameters


@pytest.mark.parametrize("recipe", PACKAGED_RECIPES)
def test_every_recipe_fits_one_large_gpu(work_of, recipe):
    assert Memory(79 * GIB, 128 * GIB).holds(work_of(recipe).estimate())


@pytest.mark.parametrize(
    ("ranks", "device", "gib", "named"),
    [
        (1, "cuda", 24, "offload_optimizer=true"),
        (8, "cuda", 16, "activation_checkpointing=true"),
        (1, "cpu", 23, "lora.rank"),
    ],
)
def test_refusal_names_settings_that_do_fit(work_of, ranks, device, gib, named):
    available = Memory(gib * GIB, gib * GIB if device == "cpu" else 128 * GIB)
    with pytest.raises(ConfigError, match=named) as refusal:
        check_fits(work_of("2.6b", ranks=ranks, device=device), available)
    advised = re.findall(r"\w+\.\w+=\w+", str(refusal.value))
    assert available.holds(work_of("2.6b", *advised[:-1], ranks=ranks, device=device).estimate())
    check_fits(work_of("2.6b", advised[-1], ranks=ranks, device=device), available)


def test_each_zero_stage_saves_memory_on_many_ranks(work_of):
    work = replace(work_of("2.6b", ranks=16), dtype=torch.float32)
    needs = [work.but(zero_stage=stage).estimate().device for stage in range(4)]
    assert needs == sorted(set(needs), reverse=True)
