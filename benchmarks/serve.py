"""The decoding engine against its peers, its cache, its int8 and its endurance. `full_size` needs 11 GB of disk."""

import argparse
import json
import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, median
from typing import Any

import httpx
import serve_llama_cpp
from serve_soak import running_server, soak
from serve_workers import PROMPT_TOKENS, REPLY_TOKENS, Worker

GPT2 = "openai-community/gpt2"
CASES = {"greedy, 1": (1, 1), "greedy, 8": (1, 8), "4 beams, 1": (4, 1), "4 beams, 8": (4, 8)}
CTRANSLATE2_SETTINGS = ("shared", "split")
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


def new_prompts(vocab_size: int) -> Iterator[list[int]]:
    from transformers import AutoTokenizer

    ids = AutoTokenizer.from_pretrained(GPT2).encode(" ".join(WORDS), verbose=False)
    windows = (tuple(ids[at : at + PROMPT_TOKENS]) for at in range(0, len(ids) - PROMPT_TOKENS, PROMPT_TOKENS))
    return ([token % vocab_size for token in window] for window in dict.fromkeys(windows))


def race(workers: Mapping[str, Worker], prompts: Iterator[list[int]], rounds: int) -> dict[str, Any]:
    """All take turns on the same prompts. The first round only warms them up."""
    seconds = {name: {case: [] for case in CASES} for name in workers}
    agreements = {name: [] for name in workers}
    for _ in range(rounds + 1):
        for case, (beams, count) in CASES.items():
            batch = [next(prompts) for _ in range(count)]
            results = {name: worker.decode(batch, beams) for name, worker in workers.items()}
            for name, (taken, replies) in results.items():
                seconds[name][case].append(taken)
                agreements[name] += [a == b for a, b in zip(replies, results["transformers"][1], strict=True)]
    speeds = {
        name: {case: round(CASES[case][1] * REPLY_TOKENS / median(times[1:]), 1) for case, times in by_case.items()}
        for name, by_case in seconds.items()
    }
    return {
        "tokens_per_s": speeds,
        "equal_to_transformers": {name: round(fmean(a), 2) for name, a in agreements.items()},
    }


def lowest_ratio(speeds: Mapping[str, Mapping[str, float]], peer: str) -> float:
    """In each case, the peer has the best of its settings."""
    peers = [own for name, own in speeds.items() if name.startswith(peer)]
    return round(min(speeds["int8"][case] / max(own[case] for own in peers) for case in CASES), 2)


def start_workers(stack: ExitStack, model: str | Path, **peers: Worker) -> dict[str, Worker]:
    workers = {name: Worker("ours", model, name) for name in ("int8", "fp32")}
    workers |= {"transformers": Worker("transformers", model), **peers}
    return {name: stack.enter_context(closing(worker)) for name, worker in workers.items()}


def memory_bytes_per_s() -> float:
    import torch

    block, times = torch.ones(2**28), []
    for _ in range(10):
        started = time.perf_counter()
        block.sum()
        times.append(time.perf_counter() - started)
    return block.nbytes / min(times)


def peers(folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    from ctranslate2.converters import TransformersConverter

    converted = TransformersConverter(GPT2).convert(str(folder / "ctranslate2"), quantization="int8")
    with ExitStack() as stack:
        others = {f"ctranslate2 {each}": Worker("ctranslate2", converted, each) for each in CTRANSLATE2_SETTINGS}
        result = race(start_workers(stack, GPT2, **others), new_prompts(50_257), arguments.rounds)
    speeds = result["tokens_per_s"]
    if shutil.which(serve_llama_cpp.TOOL):
        speeds["llama.cpp"] = serve_llama_cpp.greedy_speeds(GPT2, folder, arguments.rounds)
    ratios = {
        "vs_ctranslate2_int8": lowest_ratio(speeds, "ctranslate2"),
        "vs_transformers": lowest_ratio(speeds, "transformers"),
    }
    return {"gpt2": result, "ratios": ratios}


def random_pangu(folder: Path, **shape: int) -> Path:
    subprocess.run([sys.executable, "-c", BUILD, folder / "model", json.dumps(shape)], check=True, stdout=sys.stderr)
    return folder / "model"


def pangu(folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """At GPT-2's size. The weights are random and the tokenizer is small, so only the speeds mean anything."""
    model = random_pangu(folder, hidden_size=768, num_hidden_layers=12, num_attention_heads=12)
    with ExitStack() as stack:
        return {"pangu": race(start_workers(stack, model), new_prompts(40_000), arguments.rounds)["tokens_per_s"]}


def turns(_: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """Each turn has 20 words and gets a reply of 24 tokens. A step of one reply reads each int8 weight once."""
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
        "perplexity": [round(each, 2) for each in values],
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
