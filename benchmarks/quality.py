"""Train configs/kdconv_cpu.yaml, tune its ranking on a slice of dev, and score on test what each part adds.

Running it again resumes, and skips the parts that are done.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

from quality_facts import stated_values
from quality_safety import safety_figures
from runs import PROGRAM, lines, train
from varied_corpus import add_common_arguments

from pangu_dialogue import Chatbot
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import to_line
from pangu_dialogue.eval.data.items import TestSet
from pangu_dialogue.eval.data.training_data import TrainingCorpus
from pangu_dialogue.eval.metrics.overlap import score
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.metrics.selection import selection_accuracy
from pangu_dialogue.eval.tasks.tuning import generate_candidates
from pangu_dialogue.folders import write_json
from pangu_dialogue.model.chat.ranking import SIGNALS, best_of
from pangu_dialogue.train.recipes import load_run_config

RECIPE, SAMPLES, SELF_CHATS, SHOWN = "kdconv_cpu", 1000, 150, 6
# Above the default, because Distinct falls as a sample grows, and the test sample is larger than the tuning one.
VARIETY = 0.85
KEYS = ("f1", "bleu_4", "distinct_4")
SELF_CHAT_DECODINGS = {
    "greedy": ["--decoding=greedy"],
    "generated": ["--decoding=ranked", "--set=retrieved=0"],
    "ranked": ["--decoding=ranked"],
}
DROPS_REPEATS = {"kept": "false", "dropped": "true"}
CANDIDATES = ("candidates=8", "retrieved=16", "temperature=0.7", "no_repeat_ngram_size=5", "no_repeat_scope=reply")


def evaluate(*arguments: Any) -> dict[str, Any]:
    # A rerun may have tuned the model again, so the benchmark replaces its earlier reports.
    replacing = ["--overwrite"] if any(str(word).startswith("--out") for word in arguments) else []
    command = [*PROGRAM, "eval", *map(str, arguments), *replacing, "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def headline(scores: dict[str, float]) -> dict[str, float]:
    return {key: round(scores[key], 2) for key in KEYS}


class Benchmark:
    def __init__(self, corpora: Path, out: Path) -> None:
        self.corpora, self.out, self.model = corpora, out, out / "model"
        self.kdconv, self.held_out = corpora / "kdconv", out / "held_out.jsonl"

    def training(self) -> dict[str, Any]:
        started, run = time.time(), self.out / "run"
        grounded = [self.kdconv, self.corpora / "duconv/dev.txt"]
        general = [self.corpora / "prose", self.corpora / "lccc", *grounded[::-1]]
        data = {"stages.general.data.train": general, "stages.grounded.data.train": grounded}
        train(run, RECIPE, data | {"train.precision": "fp32"})
        events = [event["time"] for path in run.glob("stages/*/events.jsonl") for event in lines(path)]
        shutil.copytree(run / "model", self.model, dirs_exist_ok=True)
        share = load_run_config(RECIPE, needs_values=False).data.holdout
        held = TrainingCorpus(Input(self.kdconv).for_training(), share).dialogues(held_out=True)
        self.held_out.write_bytes(b"".join(map(to_line, held)))
        return {"minutes": round((max(events) - min(started, *events)) / 60, 1)}

    def tuning(self) -> dict[str, Any]:
        changes = [f"--set={option}" for option in CANDIDATES]
        return evaluate(
            "tune",
            self.model,
            self.held_out,
            f"--retrieve-from={self.kdconv}",
            "--protocol=eva",
            f"--variety={VARIETY}",
            *changes,
        )

    def _static(self, name: str, data: Path, *options: str) -> dict[str, Any]:
        return evaluate(
            "static", self.model, data, f"--out={self.out / name}", f"--samples={SAMPLES}", "--protocol=eva", *options
        )

    def _shown(self, name: str) -> list[dict[str, Any]]:
        """The replies are in the order of a hash, so the first few are a random sample."""
        return [
            {
                "last_turn": line["context"][-1],
                **{key: line.get(key) for key in ("hypothesis", "source", "facts", "reference")},
            }
            for line in lines(self.out / name / "replies.jsonl")[:SHOWN]
        ]

    def ranked(self) -> dict[str, Any]:
        report = self._static("ranked", self.kdconv, "--decoding=ranked", f"--train={self.kdconv}")
        return {
            **headline(report["scores"]),
            "intervals": {key: report["intervals"][key] for key in KEYS},
            "retrieved": report["habits"]["model"].get("retrieved", 0),
            "baselines": {name: headline(report["baselines"][name]) for name in ("echo", "retrieval")},
            "replies": self._shown("ranked"),
        }

    def parts(self) -> dict[str, Any]:
        """What each ranking signal adds. Every row but `greedy` chooses among the same candidates."""
        chatbot, items = Chatbot.load(self.model, safety="none"), TestSet([self.kdconv]).sample(SAMPLES, 0)
        ranked = chatbot.presets["ranked"]
        generated = [pool.candidates for pool in generate_candidates(chatbot, items, ranked.but(retrieved=0), 0)]
        alone = {
            name: ranked.but(**{f"{other}_weight": int(other == name) for other in SIGNALS}) for name in SIGNALS[:3]
        }
        chosen = {"first candidate": [pool[0] for pool in generated]}
        chosen |= {name: [best_of(pool, options) for pool in generated] for name, options in alone.items()}
        chosen["generation alone"] = [best_of(pool, ranked) for pool in generated]
        rows = {"greedy": headline(self._static("greedy", self.kdconv, "--decoding=greedy")["scores"])}
        for name, replies in chosen.items():
            pairs = [(item.reference, reply.text) for item, reply in zip(items, replies, strict=True)]
            rows[name] = headline(score(pairs, Protocol.EVA))
        return rows

    def true_reply_from_ten(self) -> dict[str, Any] | None:
        return selection_accuracy(Chatbot.load(self.model), TestSet([self.kdconv]).sample(SAMPLES, 0), 0)

    def knowledge(self) -> dict[str, Any]:
        test, facts = self.kdconv / "travel/test.json", self.kdconv / "travel/kb_travel.json"
        found, looks_up, generates = {}, f"--knowledge={facts}", "--set=retrieved=0"
        settings = {"without": [], "with": [looks_up]}
        settings |= {f"generated_{name}": [*options, generates] for name, options in settings.items()}
        for name, options in settings.items():
            found[name] = headline(self._static(f"travel-{name}", test, "--decoding=ranked", *options)["scores"])
        replies = {name: lines(self.out / f"travel-{name}/replies.jsonl") for name in found}
        return found | {
            "right_value": stated_values(self.model, test, facts, replies),
            "replies": self._shown("travel-with"),
        }

    def self_chat(self) -> dict[str, Any]:
        found: dict[str, dict[str, float]] = {name: {} for name in SELF_CHAT_DECODINGS}
        for (name, options), (repeats, drops) in product(SELF_CHAT_DECODINGS.items(), DROPS_REPEATS.items()):
            out = self.out / f"self-chat-{name}-{repeats}"
            report = evaluate(
                "self-chat",
                self.model,
                f"--out={out}",
                f"--samples={SELF_CHATS}",
                f"--set=drop_repeats={drops}",
                *options,
            )
            found[name][repeats] = round(report["scores"]["repetition"], 2)
        return {"repeated_turns": found, "replies": {name: self._openings(name) for name in found}}

    def _openings(self, decoding: str) -> list[list[str]]:
        """Every decoding has the same random openers, in the same order."""
        return [line["turns"][:2] for line in lines(self.out / f"self-chat-{decoding}-dropped/dialogues.jsonl")[:SHOWN]]

    def safety(self) -> dict[str, Any]:
        return safety_figures(self.corpora)

    def part(self, name: str) -> Any:
        if not (path := self.out / f"{name}.json").exists():
            measure: Callable[[], Any] = getattr(self, name)
            write_json(path, measure())
        return json.loads(path.read_bytes())


# In this order, the test split is scored only after every setting has been chosen.
PARTS = (
    "training",
    "tuning",
    "ranked",
    "parts",
    "true_reply_from_ten",
    "knowledge",
    "self_chat",
    "safety",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_common_arguments(parser)
    parser.add_argument("--out", type=Path, default=Path("runs/quality"), help="the model is left in its model/")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="each needs training and tuning")
    arguments = parser.parse_args()

    arguments.out.mkdir(parents=True, exist_ok=True)
    benchmark, result = Benchmark(arguments.data.absolute() / "corpora", arguments.out.absolute()), {}
    for name in arguments.only:
        print(f"== {name}", file=sys.stderr)
        result[name] = benchmark.part(name)
    if knowledge := result.get("knowledge"):
        result["ratios"] = {
            "knowledge_bleu_gain": round(knowledge["with"]["bleu_4"] / knowledge["without"]["bleu_4"], 3)
        }
    print(json.dumps(result, ensure_ascii=False, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
