"""The peer of train.py: the `transformers` Trainer on a GPT-2. It logs its steps as the product does.

It gets the product's precision and its settings of malloc.
"""

import argparse
import json
import random
import time
from itertools import chain
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_pt_utils import LengthGroupedSampler

from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.model.io.folder import load_tokenizer
from pangu_dialogue.model.ops.memory import keep_freed_memory
from pangu_dialogue.model.tokenization.chat_format import ChatFormat, Example
from pangu_dialogue.train.backend.precision import fastest_precision
from pangu_dialogue.train.data.packing import best_fit
from pangu_dialogue.train.recipes import load_run_config

IGNORED = -100


def row_of(examples: list[Example]) -> dict[str, list[int]]:
    pairs = [pair for example in examples for pair in zip(example.ids, example.supervised, strict=True)]
    return {
        "input_ids": [token for token, _ in pairs],
        "labels": [token if supervised else IGNORED for token, supervised in pairs],
        "position_ids": list(chain.from_iterable(range(len(example.ids)) for example in examples)),
    }


class Collator(TrainerCallback):
    """Pads each micro-batch, and logs the supervised tokens of those that a step has used."""

    def __init__(self, packed: bool, pieces: int, log: Path) -> None:
        # Padding on the right needs no mask, so a grouped batch gets the plain causal kernel.
        self.fillers = {"input_ids": 0, "labels": IGNORED} | ({"position_ids": 0} if packed else {})
        self.pieces, self.log, self.supervised = pieces, log, []

    def __call__(self, rows: list[dict[str, list[int]]]) -> dict[str, torch.Tensor]:
        width = max(len(row["labels"]) for row in rows)
        self.supervised.append(sum(label != IGNORED for row in rows for label in row["labels"]))
        return {
            key: torch.tensor([row[key] + [filler] * (width - len(row[key])) for row in rows])
            for key, filler in self.fillers.items()
        }

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" not in logs:  # The summary at the end.
            return
        tokens, self.supervised = sum(self.supervised[: self.pieces]), self.supervised[self.pieces :]
        with self.log.open("a") as file:
            print(json.dumps({"loss": logs["loss"], "tokens": tokens, "time": time.time()}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", help="the product's config, which gives the shape, the data and the batch")
    parser.add_argument("out", type=Path)
    parser.add_argument("batching", choices=["packed", "grouped"])
    parser.add_argument("pieces", type=int, help="micro-batches in a step")
    parser.add_argument("attention", choices=["sdpa", "eager"])
    parser.add_argument("compiled", nargs="?", choices=["compiled"], help="use torch.compile")
    arguments = parser.parse_args()
    config, packed, pieces = load_run_config(arguments.config), arguments.batching == "packed", arguments.pieces
    shape, tokenizer = config.model, load_tokenizer(config.tokenizer.path)

    keep_freed_memory()
    chat_format = ChatFormat(tokenizer, shape.context_tokens)
    records = Input(config.data.train[0].path).for_training()
    examples = [each for record in records for each in chat_format.examples(record, config.data.loss_turns)]
    lengths = [len(example.ids) for example in examples]
    rows_at_once = round(config.train.batch_tokens / pieces / (shape.context_tokens if packed else mean(lengths)))
    torch.manual_seed(0)
    if packed:
        places = best_fit(lengths, shape.context_tokens)
        random.Random(0).shuffle(places)
    else:
        places = [[index] for index in LengthGroupedSampler(rows_at_once, lengths=lengths)]
    # The sampler gives its longest batches first. Shuffled whole, any stretch of them is a fair sample.
    starts = random.Random(0).sample(range(len(places) // rows_at_once), len(places) // rows_at_once // pieces * pieces)
    ordered = [place for start in starts for place in places[start * rows_at_once : (start + 1) * rows_at_once]]
    rows = [row_of([examples[index] for index in place]) for place in ordered]

    network = GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=shape.context_tokens,
        n_embd=shape.width,
        n_layer=shape.layers,
        n_head=shape.heads,
        resid_pdrop=shape.dropout,
        embd_pdrop=shape.dropout,
        attn_pdrop=shape.attention_dropout,
        activation_function="gelu",  # GPT-2's own is several slow operations. This is PanGu-α's single kernel.
        use_cache=False,
        attn_implementation=arguments.attention,
    )
    settings = TrainingArguments(
        output_dir=str(arguments.out),
        max_steps=-1 if config.train.max_epochs else config.train.max_steps,
        num_train_epochs=config.train.max_epochs or 1,
        bf16=fastest_precision(torch.device("cpu")) == "bf16",
        torch_compile=bool(arguments.compiled),
        per_device_train_batch_size=rows_at_once,
        gradient_accumulation_steps=pieces,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        learning_rate=config.train.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=config.train.warmup_steps,
        adam_beta2=0.95,
        weight_decay=config.train.weight_decay,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    collator = Collator(packed, pieces, arguments.out / "metrics.jsonl")
    trainer = Trainer(GPT2LMHeadModel(network), settings, collator, rows, callbacks=[collator])
    trainer.train()
    trainer.save_model(str(arguments.out / "model"))
    tokenizer.save_pretrained(arguments.out / "model")


if __name__ == "__main__":
    main()
