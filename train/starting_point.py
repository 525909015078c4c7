"""The tokenizer and the network that a run starts from."""

from itertools import chain
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.model.chat_format import ChatFormat
from pangu_dialogue.model.chatbot import context_tokens_of
from pangu_dialogue.model.folder import (
    check_vocabulary_fits,
    lacks_tokenizer,
    load_network,
    load_tokenizer,
    locate_model,
)
from pangu_dialogue.model.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.separators import separators_of
from pangu_dialogue.model.tokenizer_training import train_tokenizer
from pangu_dialogue.train.run_config import ModelConfig, RunConfig
from pangu_dialogue.train.run_data import DataPlan


def given_tokenizer(config: RunConfig) -> PreTrainedTokenizerBase | None:
    """None if the run has to train its own."""
    named = load_tokenizer(config.tokenizer.path) if config.tokenizer.path else None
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


def own_tokenizer(config: RunConfig, plan: DataPlan, folder: Path) -> PreTrainedTokenizerBase:
    if not folder.exists():
        train_tokenizer(chain.from_iterable(part.selection for part in plan.train), folder, config.tokenizer.vocab_size)
    return load_tokenizer(str(folder))


def starting_point(config: RunConfig, tokenizer: PreTrainedTokenizerBase) -> tuple[PreTrainedModel, ChatFormat]:
    earlier_model = config.init_from and locate_model(config.init_from)
    torch.manual_seed(config.seed)
    if earlier_model:
        network = load_network(earlier_model, torch.float32)
        check_vocabulary_fits(network, tokenizer, earlier_model)
    else:
        network = _new_network(config.model, tokenizer)
    return network, ChatFormat(tokenizer, min(config.model.context_tokens, context_tokens_of(network)))


def _new_network(shape: ModelConfig, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    return PanguAlphaForCausalLM(
        PanguAlphaConfig.from_dict(
            {
                "vocab_size": len(tokenizer),
                "max_position_embeddings": shape.context_tokens,
                "hidden_size": shape.width,
                "num_hidden_layers": shape.layers,
                "num_attention_heads": shape.heads,
                "hidden_dropout": shape.dropout,
                "attention_dropout": shape.attention_dropout,
                "pad_token_id": tokenizer.pad_token_id,
                "eos_token_id": separators_of(tokenizer).after_reply[0],
            }
        )
    )
