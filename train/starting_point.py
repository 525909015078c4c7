"""The tokenizer and the network that a run starts from."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.model.io.folder import (
    build_meta_model,
    check_vocabulary_fits,
    context_tokens_of,
    lacks_tokenizer,
    load_config,
    load_network,
    load_tokenizer,
    locate_model,
)
from pangu_dialogue.model.io.packaged import resolve_builtin
from pangu_dialogue.model.pangu.copy_init import init_induction_heads
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.tokenization.chat_format import ChatFormat
from pangu_dialogue.model.tokenization.separators import separators_of
from pangu_dialogue.model.tokenization.training import train_tokenizer
from pangu_dialogue.train.config import DataConfig, ModelConfig, RunConfig
from pangu_dialogue.train.data.plan import new_data


def given_tokenizer(config: RunConfig) -> PreTrainedTokenizerBase | None:
    """The tokenizer of `init_from` or `tokenizer.path`. None if the run has to train one."""
    named = load_tokenizer(str(resolve_builtin(config.tokenizer.path))) if config.tokenizer.path else None
    earlier_model = config.init_from and locate_model(config.init_from)
    if not earlier_model or (named is not None and lacks_tokenizer(earlier_model)):
        return named
    inherited = load_tokenizer(earlier_model)
    if named is not None and named.get_vocab() != inherited.get_vocab():
        raise ConfigError(
            f"tokenizer.path: {config.tokenizer.path} has another vocabulary than {config.init_from} was trained with. "
            "Leave tokenizer.path out."
        )
    return inherited


def trained_tokenizer(vocab_size: int, stages: Sequence[DataConfig], folder: Path) -> PreTrainedTokenizerBase:
    """Train a tokenizer on the data of all stages, which share it. A resumed run loads it from `folder`."""
    if not folder.exists():
        selections = {part.selection.fingerprint: part.selection for data in stages for part in new_data(data).train}
        train_tokenizer(chain(*selections.values()), folder, vocab_size)
    return load_tokenizer(str(folder))


class StartingPoint:
    """`meta_network` is on the meta device. It has shapes and no weights, for checks before memory is allocated."""

    def __init__(self, config: RunConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self._seed, self._location = config.seed, config.init_from and locate_model(config.init_from)
        self._starts_copying = config.model.starts_copying
        self._config = load_config(self._location) if self._location else _new_config(config.model, tokenizer)
        if isinstance(self._config, PanguAlphaConfig):
            self._config.hidden_dropout = config.model.dropout
            self._config.attention_dropout = config.model.attention_dropout
        self.meta_network = build_meta_model(self._config, self._location or "model")
        check_vocabulary_fits(self.meta_network, tokenizer, self._location or "model.vocab_size")
        self.chat_format = ChatFormat(tokenizer, min(config.model.context_tokens, context_tokens_of(self.meta_network)))

    def network(self, dtype: torch.dtype) -> PreTrainedModel:
        torch.manual_seed(self._seed)
        network: PreTrainedModel
        if self._location:
            network = load_network(self._location, dtype, self._config)
        else:
            network = AutoModelForCausalLM.from_config(self._config, dtype=dtype)
            if self._starts_copying and isinstance(network, PanguAlphaForCausalLM):
                init_induction_heads(network)
        network.generation_config = GenerationConfig()  # A hub model's defaults would change the sample replies.
        return network


def _new_config(shape: ModelConfig, tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    end_id = separators_of(tokenizer).after_reply[0]
    return shape_config(shape, len(tokenizer), pad_token_id=tokenizer.pad_token_id, eos_token_id=end_id)


def shape_config(shape: ModelConfig, tokens: int, **token_ids: object) -> PreTrainedConfig:
    config: PreTrainedConfig = PanguAlphaConfig.from_dict(
        {
            "vocab_size": shape.vocab_size or tokens,
            "max_position_embeddings": shape.context_tokens,
            "hidden_size": shape.width,
            "num_hidden_layers": shape.layers,
            "num_attention_heads": shape.heads,
            **token_ids,
        }
    )
    return config
