"""Convert DecodingOptions to a transformers GenerationConfig, for `generate` and for other tools."""

from typing import Any

from transformers import GenerationConfig

from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.model.tokenization.chat_format import ChatFormat


def generation_config(options: DecodingOptions, chat_format: ChatFormat) -> GenerationConfig:
    """An approximation: repetition penalties are left out, and n-gram blocking covers all prompt and reply tokens."""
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
