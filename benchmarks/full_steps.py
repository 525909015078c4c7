"""Time full-parameter steps of a recipe on one device. The 2.6B model needs an 80 GB GPU, and 40 GB of disk."""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from runs import lines, train

from pangu_dialogue.data_pipeline.records import STARTER_CORPUS

GIB, UNTIMED_STEPS = 2**30, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="2.6b")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch-tokens", type=int, default=32_768)
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as train.offload_optimizer=true")
    arguments = parser.parse_args()

    settings = {
        "data.train": STARTER_CORPUS,
        "train.max_steps": UNTIMED_STEPS + arguments.steps,
        "train.max_epochs": None,
    }
    settings |= {"train.batch_tokens": arguments.batch_tokens, "train.warmup_steps": 5, "train.valid_tokens": 1}
    with tempfile.TemporaryDirectory() as scratch:
        train(run := Path(scratch, "run"), arguments.config, settings, *arguments.overrides)
        steps, (start, finish) = lines(run / "metrics.jsonl"), lines(run / "events.jsonl")
    result = {
        key: median(step[key] for step in steps[UNTIMED_STEPS:]) for key in ("tokens_per_s", "flops_per_s", "mfu")
    }
    result |= {
        "first_loss": round(steps[0]["loss"], 2),
        "last_loss": round(steps[-1]["loss"], 2),
        "estimated_gib": round(start["estimated_memory_bytes"] / GIB, 1),
        "peak_gib": round(finish["peak_memory_bytes"] / GIB, 1),
    }
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
