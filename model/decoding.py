"""Prompts in, reply tokens out."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, RepetitionPenaltyLogitsProcessor

from pangu_dialogue.model.chat_format import ChatFormat
from pangu_dialogue.model.options import DecodingOptions

# Below this, dividing by the temperature overflows, and sampling is no different from searching.
_MIN_TEMPERATURE = 1e-3
# `generate` draws from the process's one random state, so a seeded call must have it to itself.
_ONE_AT_A_TIME = threading.Lock()


class Generated(NamedTuple):
    """`ids` excludes the end token. `ended` is False if the reply ran out of tokens."""

    ids: list[int]
    ended: bool


def generation_config(options: DecodingOptions, chat_format: ChatFormat) -> GenerationConfig:
    """The options in transformers' terms, all but the repetition penalty, which there covers the prompt too."""
    end_id, tokenizer = chat_format.end_id, chat_format.tokenizer
    settings: dict[str, Any] = {"do_sample": options.temperature >= _MIN_TEMPERATURE, "num_beams": options.num_beams}
    if settings["do_sample"]:
        settings |= {"temperature": options.temperature, "top_k": options.top_k or 0, "top_p": options.top_p}
    if options.num_beams > 1:
        settings["length_penalty"] = options.length_penalty
    return GenerationConfig(
        max_new_tokens=options.max_tokens,
        min_new_tokens=min(options.min_tokens, options.max_tokens),
        no_repeat_ngram_size=options.no_repeat_ngram_size or 0,
        suppress_tokens=sorted(set(tokenizer.all_special_ids) - {end_id}) or None,
        eos_token_id=end_id,
        pad_token_id=end_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        **settings,
    )


def left_padded(rows: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """ids and attention mask, both [rows, longest]."""
    longest = max(map(len, rows))
    ids = [[pad_id] * (longest - len(row)) + list(row) for row in rows]
    mask = [[0] * (longest - len(row)) + [1] * len(row) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)


def forbid_unspelled(scores: Tensor, tokens: int) -> Tensor:
    """scores: [rows, vocab]. A model's word table may have more rows than its tokenizer has tokens."""
    return scores.index_fill(1, torch.arange(tokens, scores.shape[1], device=scores.device), -torch.inf)


def generate(
    model: PreTrainedModel,
    chat_format: ChatFormat,
    prompts: Sequence[Sequence[int]],
    options: DecodingOptions,
    *,
    with_all_ranks: bool = False,
) -> list[Generated]:
    """`with_all_ranks` keeps a rank computing until every rank's replies have ended, as split weights need."""
    longest = max(map(len, prompts))
    config = generation_config(
        options.but(max_tokens=min(options.max_tokens, chat_format.context_tokens - longest)), chat_format
    )
    ids, mask = left_padded(prompts, config.pad_token_id, model.device)
    tokens = len(chat_format.tokenizer)
    processors = LogitsProcessorList([lambda _, scores: forbid_unspelled(scores, tokens)])
    if options.repetition_penalty != 1:
        # Over the whole history it would punish the end token and every common word, and replies would dry up.
        processors.append(RepetitionPenaltyLogitsProcessor(options.repetition_penalty, prompt_ignore_length=longest))

    with _ONE_AT_A_TIME, torch.inference_mode(), torch.random.fork_rng(enabled=options.seed is not None):
        if options.seed is not None:
            torch.manual_seed(options.seed)
        rows = cast(Any, model).generate(
            ids, attention_mask=mask, generation_config=config, logits_processor=processors, synced_gpus=with_all_ranks
        )
    return [_until_end(row, chat_format.end_id) for row in rows[:, longest:].tolist()]


def _until_end(ids: list[int], end_id: int) -> Generated:
    return Generated(ids[: ids.index(end_id)], ended=True) if end_id in ids else Generated(ids, ended=False)
