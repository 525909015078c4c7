"""Validation losses on the new data, on earlier stages' data and on auxiliary tasks, and a few sample replies."""

from collections.abc import Iterator, Mapping
from itertools import compress
from typing import Any

import torch
from transformers import LogitsProcessorList

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.model.io.generation_config import generation_config
from pangu_dialogue.model.tokenization.chat_format import ChatFormat, Example
from pangu_dialogue.train.backend.engine import TrainingEngine
from pangu_dialogue.train.data.batches import BatchLoader
from pangu_dialogue.train.data.mixing import TokenizedData
from pangu_dialogue.train.run.journal import AUXILIARY_LOSS, EARLIER_LOSS, VALID_LOSS

_SAMPLE_TOKENS, _TEXT_PROMPT_TOKENS, _SHOWN_CHARS = 24, 16, 40


class Validation:
    def __init__(self, data: TokenizedData, loader: BatchLoader, chat_format: ChatFormat, samples: int) -> None:
        mixes = {VALID_LOSS: data.valid} | {EARLIER_LOSS + name: mix for name, mix in data.earlier_valid.items()}
        mixes |= {AUXILIARY_LOSS + name: mix for name, mix in data.auxiliary_valid.items()}
        self._batches = {key: loader.validation(mix) for key, mix in mixes.items() if mix.corpora}
        self._chat_format = chat_format
        self._prompts = [self._prompt(example) for example in loader.validation_examples(data.valid, samples)]

    def local_checksum(self) -> int:
        """A checksum of this rank's validation examples. Its sum over the ranks is the same for any number of ranks."""
        batches = (batch for batch in self._batches.get(VALID_LOSS, ()) if batch.supervised_tokens)
        return sum(sum(compress(example.ids, example.supervised)) for batch in batches for example in batch.examples)

    def losses(self, engine: TrainingEngine) -> dict[str, float]:
        total = sum(map(len, self._batches.values()))
        with ProgressBar("Validating", total, "micro-batches", visible=engine.job.rank.is_leader) as progress:
            return {key: engine.mean_loss(progress.counting(batches)) for key, batches in self._batches.items()}

    def samples(self, engine: TrainingEngine) -> list[dict[str, str]]:
        if not self._prompts:
            return []
        with engine.objective.plain_network() as network:
            replies = [self._reply(network.eval(), prompt, engine.splits_weights) for prompt in self._prompts]
        return [
            {"context": str(self._chat_format.tokenizer.decode(prompt)), "reply": reply}
            for prompt, reply in zip(self._prompts, replies, strict=True)
        ]

    @torch.no_grad()
    def _reply(self, network: Any, prompt: list[int], synced_gpus: bool) -> str:
        """Uses `generate`, because the decoding engine changes the network in place and does not support ZeRO-3."""
        chat_format, ids = self._chat_format, torch.tensor([prompt], device=network.device)
        options = DecodingOptions(max_tokens=min(_SAMPLE_TOKENS, chat_format.context_tokens - len(prompt)))
        # The embedding table may have more rows than the tokenizer has tokens.
        vocab_size = network.config.get_text_config().vocab_size
        has_no_token = torch.arange(vocab_size, device=ids.device) >= len(chat_format.tokenizer)
        rows = network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            generation_config=generation_config(options, chat_format),
            logits_processor=LogitsProcessorList([lambda _, scores: scores.masked_fill(has_no_token, -torch.inf)]),
            synced_gpus=synced_gpus,
        )
        return chat_format.decode_reply(rows[0, len(prompt) :].tolist())

    def _prompt(self, example: Example) -> list[int]:
        """What precedes the first reply, or the start of a plain text."""
        length = example.supervised.index(True)
        if length == 1 and example.ids[0] != self._chat_format.end_id:
            length = min(_TEXT_PROMPT_TOKENS, len(example.ids) - 1)
        return example.ids[:length][-(self._chat_format.context_tokens * 3 // 4) :]


def describe(step: int, losses: Mapping[str, float], samples: list[dict[str, str]]) -> Iterator[str]:
    parts = [
        f"{loss:.3f}" if key == VALID_LOSS else f"{loss:.3f} on {key.partition('/')[2]}" for key, loss in losses.items()
    ]
    if parts:
        yield f"Step {step:,}: validation loss {', '.join(parts)}"
    for sample in samples:
        yield f"  {sample['context'][-_SHOWN_CHARS:]} → {sample['reply']}".replace("\n", " ")
