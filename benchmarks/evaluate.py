"""Static evaluation against batched `transformers.generate`, and scoring against NLTK."""

import argparse
import json
import random
import sys
import tempfile
import time
from itertools import takewhile
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from nltk.translate.bleu_score import SmoothingFunction, corpus_bleu
from runs import lines, train
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig
from varied_corpus import add_common_arguments

from pangu_dialogue.decoding import PRESETS
from pangu_dialogue.eval.backends.local import LocalModel
from pangu_dialogue.eval.data.items import TestSet
from pangu_dialogue.eval.metrics.overlap import score
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.tasks.static import evaluate_static
from pangu_dialogue.model.io.folder import context_tokens_of, load_network, load_tokenizer, locate_model
from pangu_dialogue.model.io.generation_config import generation_config
from pangu_dialogue.model.tokenization.chat_format import ChatFormat

ITEMS, PAIRS, BEAM = 1000, 100_000, PRESETS["beam"]
# With four beams, these are as many sequences as our engine decodes in one step.
BATCH_ITEMS = 32


def static(test_set: TestSet, model: Path, folder: Path, rounds: int) -> dict[str, Any]:
    """Our side is the whole evaluation, with loading, losses, baselines and reports. The peer only generates.

    The peer's prompts are sorted by length, so that its batches need little padding. The batches are spread over the
    rounds, so that a change in the machine's speed affects both sides alike.
    """
    network, place = load_network(locate_model(model), torch.float32).eval(), locate_model(model)
    chat_format = ChatFormat(load_tokenizer(place), context_tokens_of(network))
    network.generation_config = GenerationConfig()
    items, ours, loop_s, replies = test_set.sample(ITEMS, 0), [], 0.0, {}
    config = generation_config(BEAM, chat_format)
    prompts = [chat_format.prompt(item.context, reply_tokens=BEAM.max_tokens).ids for item in items]
    by_length = sorted(range(len(items)), key=lambda index: len(prompts[index]))
    batches = [by_length[start : start + BATCH_ITEMS] for start in range(0, len(items), BATCH_ITEMS)]
    for turn in range(rounds):
        started = time.perf_counter()
        evaluate_static(LocalModel(str(model)), test_set, folder / "scores", decoding=BEAM, samples=ITEMS)
        ours.append(time.perf_counter() - started)
        started = time.perf_counter()
        for batch in batches[turn::rounds]:
            rows = [torch.tensor(prompts[index]) for index in batch]
            ids = pad_sequence(rows, batch_first=True, padding_value=config.pad_token_id, padding_side="left")
            mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True, padding_side="left")
            with torch.inference_mode():
                outputs = network.generate(ids, attention_mask=mask, generation_config=config)[:, ids.shape[1] :]
            for index, output in zip(batch, outputs.tolist(), strict=True):
                replies[index] = chat_format.decode_reply(list(takewhile(chat_format.end_id.__ne__, output)))
        loop_s += time.perf_counter() - started
    equal = fmean(line["hypothesis"] == replies[at] for at, line in enumerate(lines(folder / "scores/replies.jsonl")))
    figures = {"parameters": network.num_parameters(), "static_s": round(median(ours), 1), "loop_s": round(loop_s, 1)}
    return figures | {"equal_replies": equal, "ratio": round(loop_s / median(ours), 2)}


def scoring(test_set: TestSet, rounds: int) -> dict[str, Any]:
    """Each true reply is paired with turns of its context. NLTK gives four BLEUs in one pass; we, ten scores."""
    rng, items = random.Random(0), test_set.sample(None, 0)
    pairs = [(item.reference, rng.choice(item.context.turns)) for item in rng.choices(items, k=PAIRS)]
    references, hypotheses = [[list(reference)] for reference, _ in pairs], [list(reply) for _, reply in pairs]
    weights, ours, theirs = [(1 / order,) * order for order in range(1, 5)], [], []
    for _ in range(rounds):
        started = time.perf_counter()
        scores = score(pairs, Protocol.EVA)
        ours.append((middle := time.perf_counter()) - started)
        expected = corpus_bleu(references, hypotheses, weights, SmoothingFunction().method3)
        theirs.append(time.perf_counter() - middle)
    gap = max(abs(scores[f"bleu_{order}"] - 100 * value) for order, value in enumerate(expected, start=1))
    figures = {"ours_s": round(median(ours), 1), "nltk_s": round(median(theirs), 1), "largest_bleu_gap": gap}
    return figures | {"ratio": round(median(theirs) / median(ours), 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--model", type=Path, help="by default, `tiny` is first trained on KdConv's dev split")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    corpus = arguments.data / "corpora/kdconv"
    with tempfile.TemporaryDirectory() as scratch:
        model, test_set = arguments.model or Path(scratch, "run"), TestSet([corpus])
        if not arguments.model:
            train(model, "tiny", {"data.train": corpus, "train.max_steps": 600})
        result = {
            "static": static(test_set, model, Path(scratch), arguments.rounds),
            "scoring": scoring(test_set, arguments.rounds),
        }
    ratios = {
        "static_vs_batched_generate": result["static"].pop("ratio"),
        "scoring_vs_nltk": result["scoring"].pop("ratio"),
    }
    print(json.dumps(result | {"ratios": ratios}, indent=None if arguments.json else 2))
    if result["static"]["equal_replies"] < 0.99 or result["scoring"]["largest_bleu_gap"] > 1e-9:
        sys.exit("The two sides have not done the same work.")


if __name__ == "__main__":
    main()
