"""Time the decoding engine against others, and measure its cache, its int8 accuracy and its behaviour under load.

A ratio compares two engines only at the same precision, on the same batches, and if both give sensible replies.
The part `full_size` needs 11 GB of disk.
"""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache
from itertools import product
from operator import eq
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, median
from typing import Any

import httpx
import serve_llama_cpp
from serve_soak import running_server, soak
from serve_workers import PROMPT_TOKENS, REPLY_TOKENS, Worker

GPT2 = "openai-community/gpt2"
# CTranslate2's int8 ruins GPT-2's replies, so int8 can be compared only on the second model.
MODELS = {"gpt2": GPT2, "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
# The number of beams, and the number of requests in the batch.
CASES = {"greedy, 1": (1, 1), "greedy, 8": (1, 8), "4 beams, 1": (4, 1), "4 beams, 8": (4, 8)}
# Each ratio's name, our engine, and the start of its peers' names.
RATIOS = {
    "vs_transformers": ("fp32", "transformers"),
    "vs_ctranslate2_fp32": ("fp32", "ctranslate2 float32"),
    "vs_ctranslate2_int8": ("int8", "ctranslate2 int8"),
}
# How much less likely than the reference's replies an engine's may be, in nats a token, and still count as sensible.
MAX_EXTRA_LOSS, CHECKED_REPLIES = 0.5, 36
# Real English that every installation has: Python's reference manual.
WORDS = [word for name in sorted(topics) for word in topics[name].split() if any(map(str.isalpha, word))]
BUILD = """
import json, sys, pathlib, torch
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import STARTER_CORPUS
from pangu_dialogue.model.tokenization.chat_format import ChatFormat
from pangu_dialogue.model.io.folder import save_model
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.tokenization.training import train_tokenizer
folder = pathlib.Path(sys.argv[1])
tokenizer = train_tokenizer(Input(STARTER_CORPUS).for_training(), folder.with_name("tokenizer"), 2200)
torch.manual_seed(0)
save_model(PanguAlphaForCausalLM(PanguAlphaConfig(**json.loads(sys.argv[2]))), ChatFormat(tokenizer, 1024), [], folder)
"""


def new_prompts(model: str, vocab_size: int | None = None) -> Iterator[list[int]]:
    """No prompt comes twice, so that no engine gains from its cache."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = [token % (vocab_size or len(tokenizer)) for token in tokenizer.encode(" ".join(WORDS), verbose=False)]
    windows = (tuple(ids[at : at + PROMPT_TOKENS]) for at in range(0, len(ids) - PROMPT_TOKENS, PROMPT_TOKENS))
    return map(list, dict.fromkeys(windows))


def reply_losses(
    model: str | Path, prompts: Sequence[list[int]], replies: Mapping[str, Sequence[list[int]]]
) -> dict[str, float]:
    """The mean loss of each engine's replies under the fp32 model in transformers. Nonsense has a high loss."""
    import torch
    from transformers import AutoModelForCausalLM

    import pangu_dialogue.model  # noqa: F401

    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    @cache
    @torch.inference_mode()
    def loss(*tokens: int) -> float:
        ids = torch.tensor(tokens)
        logits = network(ids[None]).logits[0, PROMPT_TOKENS - 1 : -1]
        return torch.nn.functional.cross_entropy(logits, ids[PROMPT_TOKENS:]).item()

    return {
        name: fmean(loss(*prompt, *reply) for prompt, reply in zip(prompts[:CHECKED_REPLIES], answers, strict=False))
        for name, answers in replies.items()
    }


def compare_engines(
    model: str | Path, prompts: Iterator[list[int]], arguments: argparse.Namespace, converted: Path | None = None
) -> dict[str, Any]:
    """The engines take turns on the same batches. The first round only warms them up."""
    commands = {
        "int8": ("ours", model, "int8"),
        "fp32": ("ours", model, "fp32"),
        "transformers": ("transformers", model),
    }
    for precision, threading in product(("int8", "float32"), ("shared", "split")) if converted else ():
        commands[f"ctranslate2 {precision} {threading}"] = ("ctranslate2", converted, precision, threading)
    seconds = {name: {case: list[float]() for case in arguments.cases} for name in commands}
    asked, replies = list[list[int]](), {name: list[list[int]]() for name in commands}
    with ExitStack() as stack:
        workers = {name: stack.enter_context(closing(Worker(*command))) for name, command in commands.items()}
        for _, case in product(range(arguments.rounds + 1), arguments.cases):
            beams, batch_size = CASES[case]
            asked += (batch := [next(prompts) for _ in range(batch_size)])
            for name, worker in workers.items():
                taken, answers = worker.decode(batch, beams)
                seconds[name][case].append(taken)
                replies[name] += answers

    losses = reply_losses(model, asked, replies)
    equal = {name: fmean(map(eq, answers, replies["transformers"])) for name, answers in replies.items()}
    nonsense = [name for name, loss in losses.items() if loss > losses["transformers"] + MAX_EXTRA_LOSS]
    if equal["fp32"] < 0.95 or "int8" in nonsense:
        sys.exit(f"On {model}, our replies are not those of transformers: equal {equal}, losses {losses}.")
    speeds = {
        name: {case: round(CASES[case][1] * REPLY_TOKENS / median(times[1:]), 1) for case, times in by_case.items()}
        for name, by_case in seconds.items()
    }
    return {
        "tokens_per_s": speeds,
        "equal_to_transformers": {name: round(share, 2) for name, share in equal.items()},
        "reply_loss": {name: round(loss, 2) for name, loss in losses.items()},
        "nonsense": nonsense,
        "ratios": lowest_ratios({name: speeds[name] for name in speeds if name not in nonsense}),
    }


def lowest_ratios(speeds: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Each ratio is that of our worst case, against the peer's fastest setting for the case."""
    ratios = {}
    for ratio, (ours, peer) in RATIOS.items():
        if settings := [by_case for name, by_case in speeds.items() if name.startswith(peer)]:
            by_case = (speed / max(setting[case] for setting in settings) for case, speed in speeds[ours].items())
            ratios[ratio] = round(min(by_case), 2)
    return ratios


def memory_bytes_per_s() -> float:
    import torch

    block, times = torch.ones(2**28), []
    for _ in range(10):
        started = time.perf_counter()
        block.sum()
        times.append(time.perf_counter() - started)
    return block.nbytes / min(times)


def peers(folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """The overall ratios are the lowest over the models."""
    from ctranslate2.converters import TransformersConverter

    results, ratios = {}, dict[str, float]()
    for name in arguments.models:
        converted = Path(TransformersConverter(MODELS[name]).convert(str(folder / name), quantization="float32"))
        results[name] = compare_engines(MODELS[name], new_prompts(MODELS[name]), arguments, converted)
        ratios |= {key: min(ratio, ratios.get(key, ratio)) for key, ratio in results[name]["ratios"].items()}
    if "gpt2" in results and shutil.which(serve_llama_cpp.TOOL):
        results["gpt2"]["tokens_per_s"]["llama.cpp"] = serve_llama_cpp.greedy_speeds(GPT2, folder, arguments.rounds)
    return results | {"ratios": ratios}


def random_pangu(folder: Path, **shape: int) -> Path:
    subprocess.run([sys.executable, "-c", BUILD, folder / "model", json.dumps(shape)], check=True, stdout=sys.stderr)
    return folder / "model"


def pangu(folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """PanGu-α at GPT-2's size. The weights are random and the tokenizer is small, so only the speeds mean anything."""
    model = random_pangu(folder, hidden_size=768, num_hidden_layers=12, num_attention_heads=12)
    return {"pangu": compare_engines(model, new_prompts(GPT2, vocab_size=40_000), arguments)}


def turns(_: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """How much the cache speeds up a tenth turn, and how near a decoding step comes to the memory's bandwidth.

    Each turn has 20 words and gets a reply of 24 tokens. A step of one reply reads each int8 weight once.
    """
    from pangu_dialogue import Chatbot, DecodingOptions
    from pangu_dialogue.data_pipeline.conversation import Conversation
    from pangu_dialogue.model.engine.request_state import RequestGroup

    chatbot, ratios, step_s = Chatbot.load(GPT2, quantize="int8"), [], []
    options = DecodingOptions(min_tokens=REPLY_TOKENS, max_tokens=REPLY_TOKENS, no_repeat_ngram_size=3)

    def step_times(said: list[str]) -> list[float]:
        request, times = chatbot.prepare(Conversation.from_turns(said), options).generation, list[float]()
        chatbot.engine.submit(group := RequestGroup([request], lambda *_: times.append(time.perf_counter())))
        while not group.finished:
            chatbot.engine.step()
        return times

    def first_token_s(said: list[str]) -> float:
        times = [time.perf_counter(), *step_times(said)]
        return times[-REPLY_TOKENS] - times[0]

    for start in range(0, 200 * arguments.rounds, 200):
        said = []
        for at in range(start, start + 200, 20):
            said += [chatbot.reply(said, decoding=options)] if said else []
            said.append(" ".join(WORDS[at : at + 20]))
        with_reuse = first_token_s(said)
        chatbot.engine.scheduler.reset_cache()
        ratios.append(first_token_s(said) / with_reuse)
        times = step_times(said[:1])
        step_s.append((times[-1] - times[0]) / (len(times) - 1))
    bandwidth, weight_bytes = memory_bytes_per_s(), 12 * 12 * 768**2 + 50_257 * 768
    return {
        "memory_gb_per_s": round(bandwidth / 1e9, 1),
        "ratios": {
            "tenth_turn_first_token": round(median(ratios), 2),
            "of_memory_bandwidth": round(weight_bytes / median(step_s) / bandwidth, 2),
        },
    }


def perplexity(_: Path, __: argparse.Namespace) -> dict[str, Any]:
    from pangu_dialogue import Chatbot
    from pangu_dialogue.model.engine.inputs import ScoringRequest

    values = []
    for quantize in (None, "int8"):
        chatbot = Chatbot.load(GPT2, quantize=quantize)
        ids = chatbot.chat_format.tokenizer.encode(" ".join(WORDS), verbose=False)
        requests = [ScoringRequest(ids[at : at + 1], ids[at + 1 : at + 257]) for at in range(0, 64_000, 2000)]
        outputs = chatbot.engine.generate(requests)
        values.append(math.exp(-fmean(value for output in outputs for value in output.continuation_logprobs)))
    return {
        "perplexity": [round(value, 2) for value in values],
        "ratios": {"int8_perplexity": round(values[1] / values[0], 4)},
    }


def endurance(_: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    return {"endurance": soak(GPT2, WORDS, arguments.soak_s)}


def full_size(folder: Path, _: argparse.Namespace) -> dict[str, Any]:
    """The 2.6B model with random weights, through HTTP."""
    model, started = random_pangu(folder), time.perf_counter()
    with running_server(model, "--quantize=int8") as (url, server):
        result = {
            "load_s": round(time.perf_counter() - started),
            "loaded_gib": round(server.memory_info().rss / 2**30, 2),
        }
        for name, (beams, prompt) in {
            "greedy": (1, "你好"),
            "4 beams": (4, "在吗"),
            "greedy after 64 tokens": (1, "☃" * 21),
        }.items():
            body = {"messages": [{"role": "user", "content": prompt}], "preset": "greedy", "num_beams": beams}
            body |= {"min_tokens": REPLY_TOKENS, "max_tokens": REPLY_TOKENS}
            response = httpx.post(url, json=body, timeout=600, trust_env=False)
            result[name] = round(response.json()["usage"]["completion_tokens"] / response.elapsed.total_seconds(), 1)
        return {"full_size": result | {"after_replies_gib": round(server.memory_info().rss / 2**30, 2)}}


def main() -> None:
    parts = {part.__name__: part for part in (peers, pangu, turns, perplexity, endurance, full_size)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="for the part `peers`")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="for `peers` and `pangu`")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--soak-s", type=float, default=300)
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    arguments = parser.parse_args()

    result, ratios = {}, {}
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as scratch:
            print(figures := parts[name](Path(scratch), arguments), file=sys.stderr)
        ratios |= figures.pop("ratios", {})
        result |= figures
    print(json.dumps(result | {"ratios": ratios}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
