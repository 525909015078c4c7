"""The 2.6B model on a CPU with 24 GiB: build, convert, train through LoRA, and generate. Needs 25 GB of disk."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
from runs import PROGRAM, lines, train_command
from varied_corpus import add_common_arguments

GIB = 2**30
PARAMETERS = 2_625_295_360
BUILD = """
import sys, torch
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
torch.manual_seed(0)
torch.save(PanguAlphaForCausalLM(PanguAlphaConfig()).state_dict(), sys.argv[1])
"""
GENERATE = """
import json, pathlib, sys, time
from pangu_dialogue import Chatbot, DecodingOptions
from pangu_dialogue.model.io.folder import build_meta_model, load_config, locate_model
chatbot, started = Chatbot.load(sys.argv[1]), time.perf_counter()
reply = chatbot.reply(["你好"], decoding=DecodingOptions(min_tokens=16, max_tokens=16))
speed = round(16 / (time.perf_counter() - started), 2)
place = locate_model(sys.argv[1])
parameters = build_meta_model(load_config(place), place).num_parameters()
result = {"parameters": parameters, "reply": reply, "tokens_per_s": speed}
pathlib.Path(sys.argv[2]).write_text(json.dumps(result))
"""


def measured(name: str, command: Sequence[str | Path]) -> dict[str, float]:
    """The largest process's peaks. Mapped files count as resident, but the system takes them back when it needs to."""
    print(f"{name}…", file=sys.stderr)
    started, resident, own = time.perf_counter(), 0, 0
    with psutil.Popen(command, stdout=sys.stderr) as job:
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for memory in (process.memory_info() for process in [job, *job.children(recursive=True)]):
                    resident, own = max(resident, memory.rss), max(own, memory.rss - memory.shared)
            time.sleep(0.1)
    if job.returncode:
        sys.exit(f"{name} has failed.")
    seconds = round(time.perf_counter() - started)
    return {
        "seconds": seconds,
        "resident_gib": round(resident / GIB, 1),
        "without_mapped_files_gib": round(own / GIB, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        port, model, run, reply = (Path(scratch, name) for name in ("pytorch_model.bin", "model", "run", "reply.json"))
        vocab = next((arguments.data / "reference/pangu-vocab").glob("*.model"))
        result = {"build": measured("Building", [sys.executable, "-c", BUILD, port])}
        result["convert"] = measured("Converting", [*PROGRAM, "convert", port, f"--out={model}", f"--vocab={vocab}"])
        port.unlink()
        settings = {"init_from": model, "data.train": arguments.data / "corpora/lccc", "model.context_tokens": 128}
        settings |= {"train.batch_tokens": 128, "train.valid_tokens": 256, "train.sample_replies": 0}
        settings |= {"train.max_steps": arguments.steps, "train.warmup_steps": 1, "train.precision": "fp32"}
        result["lora"] = measured("Training", train_command(run, "2.6b-lora", settings))
        result["generate"] = measured("Generating", [sys.executable, "-c", GENERATE, run, reply])
        steps, start = lines(run / "metrics.jsonl"), lines(run / "events.jsonl")[0]
        result["generate"] |= json.loads(reply.read_text())
    result["lora"] |= {
        "estimated_gib": round(start["estimated_memory_bytes"] / GIB, 1),
        "losses": [round(step["loss"], 2) for step in steps],
        "valid_loss_before": round(start["valid_loss"], 2),
        "valid_loss_after": round(steps[-1]["valid_loss"], 2),
        "seconds_a_step": round(median(step["tokens"] / step["tokens_per_s"] for step in steps), 1),
    }
    print(json.dumps(result, ensure_ascii=False, indent=None if arguments.json else 2))
    if result["generate"]["parameters"] != PARAMETERS or steps[-1]["valid_loss"] >= start["valid_loss"]:
        sys.exit("The model has the wrong size, or its loss has not fallen.")


if __name__ == "__main__":
    main()
