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
    check_vocabulary_fits,
    context_tokens_of,
    lacks_tokenizer,
    load_config,
    load_network,
    load_tokenizer,
    locate_model,
    outline_of,
)
from pangu_dialogue.model.io.packaged import unless_builtin
from pangu_dialogue.model.pangu.copy_init import start_copying
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.tokenization.chat_format import ChatFormat
from pangu_dialogue.model.tokenization.separators import separators_of
from pangu_dialogue.model.tokenization.tokenizer import PanguDialogueTokenizer
from pangu_dialogue.model.tokenization.training import train_tokenizer
from pangu_dialogue.train.config import DataConfig, ModelConfig, RunConfig
from pangu_dialogue.train.data.plan import new_data


def given_tokenizer(config: RunConfig) -> PreTrainedTokenizerBase | None:
    """None if the run has to train its own."""
    named = load_tokenizer(str(unless_builtin(config.tokenizer.path))) if config.tokenizer.path else None
    earlier_model = config.init_from and locate_model(config.init_from)
    if not earlier_model or (named is not None and lacks_tokenizer(earlier_model)):
        return named
    own = load_tokenizer(earlier_model)
    if named is not None and named.get_vocab() != own.get_vocab():
        raise ConfigError(
            f"tokenizer.path: {config.tokenizer.path} has another vocabulary than {config.init_from} was trained with. "
            "Leave tokenizer.path out."
        )
    return own


def own_tokenizer(vocab_size: int, stages: Sequence[DataConfig], folder: Path) -> PreTrainedTokenizerBase:
    """Trained on the data of all stages, since they share it."""
    if not folder.exists():
        selections = {part.selection.fingerprint: part.selection for each in stages for part in new_data(each).train}
        train_tokenizer(chain(*selections.values()), folder, vocab_size)
    return load_tokenizer(str(folder))


class StartingPoint:
    """Its `outline` has the network's shape and no weights, so a run can be judged before it takes any memory."""

    def __init__(self, config: RunConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        self._seed, self._place = config.seed, config.init_from and locate_model(config.init_from)
        self._starts_copying = config.model.starts_copying
        _choose_speaker_tokens(tokenizer, config.tokenizer.speaker_tokens)
        self._config = load_config(self._place) if self._place else _new_config(config.model, tokenizer)
        if isinstance(self._config, PanguAlphaConfig):
            self._config.hidden_dropout = config.model.dropout
            self._config.attention_dropout = config.model.attention_dropout
        self.outline = outline_of(self._config, self._place or "model")
        check_vocabulary_fits(self.outline, tokenizer, self._place or "model.vocab_size")
        self.chat_format = ChatFormat(tokenizer, min(config.model.context_tokens, context_tokens_of(self.outline)))

    def network(self, dtype: torch.dtype) -> PreTrainedModel:
        torch.manual_seed(self._seed)
        network: PreTrainedModel
        if self._place:
            network = load_network(self._place, dtype, self._config)
        else:
            network = AutoModelForCausalLM.from_config(self._config, dtype=dtype)
            if self._starts_copying and isinstance(network, PanguAlphaForCausalLM):
                start_copying(network)
        network.generation_config = GenerationConfig()  # A hub model's own defaults would steer the sample replies.
        return network


def _choose_speaker_tokens(tokenizer: PreTrainedTokenizerBase, wanted: bool | None) -> None:
    if isinstance(tokenizer, PanguDialogueTokenizer) and wanted is not None:
        tokenizer.mark_speakers(wanted)
    elif wanted:
        raise ConfigError(
            f"tokenizer.speaker_tokens: {tokenizer.name_or_path} has no tokens for that. Leave the key out; "
            "a chat template marks the speakers by itself."
        )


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
