"""Decoding options in transformers' terms, for `generate` and for the tools that read a model folder."""

from typing import Any

from transformers import GenerationConfig

from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.model.tokenization.chat_format import ChatFormat


def generation_config(options: DecodingOptions, chat_format: ChatFormat) -> GenerationConfig:
    """Without the penalties on repetition, and with no-repeat always over all tokens of context and reply."""
    end_id, tokenizer = chat_format.end_id, chat_format.tokenizer
    settings: dict[str, Any] = {"do_sample": options.samples, "num_beams": options.num_beams}
    if options.samples:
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
