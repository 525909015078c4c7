"""LoRA through `peft`: small trained matrices beside frozen weights, folded into them at the end."""

import warnings
from collections.abc import Callable

from transformers import PreTrainedModel

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.backend.flops import LINEAR_LAYERS
from pangu_dialogue.train.config import LoraConfig


def add_adapters(network: PreTrainedModel, config: LoraConfig) -> Callable[[], object]:
    """Add adapters in place, if the config asks for LoRA. Returns a function that merges them into the weights."""
    if config.rank is None:
        return lambda: None
    import peft  # Imported late, because that takes seconds.

    layers = [name for name, module in network.base_model.named_modules() if isinstance(module, LINEAR_LAYERS)]
    for target in config.targets or ():
        # peft would ignore a misspelt name as long as another one matches.
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise ConfigError(f"lora.targets: the model's blocks have no linear layer {target}. Use some of {known}.")
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha or 2 * config.rank,
        target_modules=list(config.targets) if config.targets else "all-linear",
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects this for GPT-2 by itself.
        adapted = peft.get_peft_model(network, settings, autocast_adapter_dtype=False)
    merge: Callable[[], object] = adapted.merge_and_unload
    return merge
