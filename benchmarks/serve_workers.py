"""Run each engine in its own process, so that no two share threads. Requests and results are lines of JSON."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

Prompts = list[list[int]]
Decode = Callable[[Prompts, int], Prompts]
# CTranslate2 bans only n-grams that are already in the reply, so the other engines are set to ignore the prompt too.
PROMPT_TOKENS, REPLY_TOKENS, NO_REPEAT = 64, 24, 3
CORES = len(os.sched_getaffinity(0))


def ours(model: str, precision: str) -> Decode:
    from pangu_dialogue import Chatbot
    from pangu_dialogue.model.engine.inputs import GenerationRequest, SamplingParams

    engine = Chatbot.load(model, quantize=None if precision == "fp32" else precision).engine
    options = {"min_tokens": REPLY_TOKENS, "max_tokens": REPLY_TOKENS, "no_repeat_ngram_size": NO_REPEAT}
    options |= {"no_repeat_scope": "reply"}

    def decode(prompts: Prompts, beams: int) -> Prompts:
        requests = [GenerationRequest(ids, SamplingParams(num_beams=beams, **options)) for ids in prompts]
        return [list(output.outputs[0].token_ids) for output in engine.generate(requests)]

    return decode


def transformers(model: str) -> Decode:
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig, LogitsProcessorList, NoRepeatNGramLogitsProcessor

    import pangu_dialogue.model  # noqa: F401

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    end_id, network.generation_config = network.generation_config.eos_token_id, GenerationConfig()
    options = {"min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}

    class NoRepeatInReply(NoRepeatNGramLogitsProcessor):
        def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            return super().__call__(input_ids[:, PROMPT_TOKENS:], scores)

    @torch.inference_mode()
    def decode(prompts: Prompts, beams: int) -> Prompts:
        ids = torch.tensor(prompts)
        config = GenerationConfig(num_beams=beams, eos_token_id=end_id, pad_token_id=end_id, **options)
        processors = LogitsProcessorList([NoRepeatInReply(NO_REPEAT)])
        rows = network.generate(ids, config, processors, attention_mask=torch.ones_like(ids))
        return rows[:, PROMPT_TOKENS:].tolist()

    return decode


def ctranslate2(model: str, precision: str, threading: str) -> Decode:
    """With `shared` threading, all cores work on the whole batch. With `split`, each core takes a part of it.

    The library chooses its own backend, because forcing MKL on an AMD CPU is ten times slower.
    """
    os.environ["CT2_USE_EXPERIMENTAL_PACKED_GEMM"] = "1"
    from pathlib import Path

    import ctranslate2

    vocabulary, workers = json.loads(Path(model, "vocabulary.json").read_text()), CORES if threading == "split" else 1
    generator = ctranslate2.Generator(
        model, compute_type=precision, inter_threads=workers, intra_threads=CORES // workers
    )

    def decode(prompts: Prompts, beams: int) -> Prompts:
        results = generator.generate_batch(
            [[vocabulary[token] for token in prompt] for prompt in prompts],
            max_batch_size=-(-len(prompts) // workers),
            beam_size=beams,
            min_length=REPLY_TOKENS,
            max_length=REPLY_TOKENS,
            no_repeat_ngram_size=NO_REPEAT,
            include_prompt_in_result=False,  # Otherwise it reads the prompt one token at a time.
        )
        return [result.sequences_ids[0] for result in results]

    return decode


class Worker:
    def __init__(self, kind: str, model: Any, *settings: str) -> None:
        command = [sys.executable, __file__, kind, str(model), *settings]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def decode(self, prompts: Prompts, beams: int) -> tuple[float, Prompts]:
        time.sleep(0.25)  # The last worker's threads spin for a while before they sleep.
        print(json.dumps([prompts, beams]), file=self._process.stdin, flush=True)
        seconds, replies = json.loads(self._process.stdout.readline())
        if [len(reply) for reply in replies] != [REPLY_TOKENS] * len(prompts):
            sys.exit(f"{self._process.args[2]} did other work than was asked: {replies}")
        return seconds, replies

    def close(self) -> None:
        self._process.communicate()


if __name__ == "__main__":
    decode = {engine.__name__: engine for engine in (ours, transformers, ctranslate2)}[sys.argv[1]](*sys.argv[2:])
    for line in sys.stdin:
        started = time.perf_counter()
        replies = decode(*json.loads(line))
        print(json.dumps([time.perf_counter() - started, replies]), flush=True)
