"""The tokenizer and the network that a run starts from."""

from itertools import chain
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pangu_dialogue.model.chat_format import ChatFormat
from pangu_dialogue.model.chatbot import context_tokens_of
from pangu_dialogue.model.folder import check_vocabulary_fits, load_network, load_tokenizer, locate_model
from pangu_dialogue.model.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.separators import separators_of
from pangu_dialogue.model.tokenizer_training import train_tokenizer
from pangu_dialogue.train.run_config import ModelConfig, RunConfig
from pangu_dialogue.train.run_data import DataPlan


def starting_point(config: RunConfig, plan: DataPlan, tokenizer_folder: Path) -> tuple[PreTrainedModel, ChatFormat]:
    """`tokenizer_folder` is where the run keeps a tokenizer that it has to train itself."""
    earlier_model = config.init_from and locate_model(config.init_from)
    if given := config.tokenizer.path or earlier_model:
        tokenizer = load_tokenizer(given)
    else:
        if not tokenizer_folder.exists():
            records = chain.from_iterable(part.selection for part in plan.train)
            train_tokenizer(records, tokenizer_folder, config.tokenizer.vocab_size)
        tokenizer = load_tokenizer(str(tokenizer_folder))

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
