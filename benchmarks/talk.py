"""How well the packaged model talks, and what ten minutes of finetuning on KdConv give. Every reply is generated.

Whether a reply is well formed and makes sense is a reader's judgement. DIR/sheet.jsonl holds the replies to judge,
shuffled among people's. --labels takes the reader's verdicts, and talk_labels.tsv has those for the packaged model.
"""

import argparse
import csv
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import xxhash
from quality import evaluate, headline
from runs import train
from varied_corpus import add_common_arguments

from pangu_dialogue import Chatbot
from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import STARTER_CORPUS
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.eval.data.openers import read_openers

LABELS = Path(__file__).with_name("talk_labels.tsv")
OPENERS, HUMAN_DIALOGUES, TEST_REPLIES, MOST_TRAINING_S = 100, 25, 1000, 600
# Past the lowest validation loss, the model goes on learning names and facts, which makes its replies more varied.
FINETUNING = {
    "data.replay_share": 0,
    "rating.self_labelled_share": 0.2,
    "train.learning_rate": 2e-3,
    "train.max_epochs": 7,
    "train.patience": None,
    "train.export": "last",
    "train.valid_every_steps": 300,
    "checkpoint.every_steps": 600,
}
CANDIDATES = ("candidates=32", "retrieved=0", "temperature=0.9")
# Distinct falls as a sample grows, and the held-out slice is smaller than the test sample. So the bar is raised.
VARIETY = 0.82


def key_of(turns: Sequence[str]) -> str:
    return xxhash.xxh3_64_hexdigest("\t".join(turns).encode())[:10]


def openers() -> list[str]:
    """The self-chat openers for small talk, and then openers of the starter corpus's test split."""
    small_talk = [each.text for each in read_openers(None) if each.domain == "闲聊"]
    starter = sorted(
        (each.turns[0] for each in Input(STARTER_CORPUS).for_evaluation()), key=lambda each: key_of([each])
    )
    return [*small_talk, *starter][:OPENERS]


def self_chats(model: str) -> list[list[str]]:
    """Three exchanges from each opener. The model also writes the user's second and third turns."""
    chatbot, dialogues = Chatbot.load(model), [[opener] for opener in openers()]
    with ProgressBar("Talking", len(dialogues), "dialogues") as progress:
        for seed, turns in enumerate(progress.counting(dialogues)):
            while len(turns) < 6:
                reply = chatbot.respond(turns, decoding=chatbot.presets["chat"].but(seed=6 * seed + len(turns)))
                if reply.source == "retrieved":
                    sys.exit(f"{model} looked a reply up.")
                turns.append(reply.text)
    return dialogues


def human_dialogues(corpora: Path) -> list[list[str]]:
    """From XDailyDialog, whose lines end each turn with a mark, and hold labels after a tab."""
    lines = (line for path in sorted((corpora / "xdailydialog").glob("*.txt")) for line in path.open())
    dialogues = ([turn.strip() for turn in line.split("\t")[0].split("__eou__") if turn.strip()] for line in lines)
    short = (turns[:6] for turns in dialogues if len(turns) >= 6 and max(map(len, turns[:6])) <= 25)
    return sorted(short, key=key_of)[:HUMAN_DIALOGUES]


def shares(replies: Sequence[Sequence[str]], labels: dict[str, dict[str, str]]) -> dict[str, Any]:
    """Each is a dialogue up to the reply. A reply without a verdict counts as a failure."""
    verdicts = [labels.get(key_of(turns), {}) for turns in replies]
    passed = {
        key: round(100 * mean(each.get(key) == "1" for each in verdicts), 1) for key in ("well_formed", "sensible")
    }
    return passed | {"unlabelled": verdicts.count({})}


def everyday_talk(model: str, corpora: Path, out: Path, label_file: Path) -> dict[str, Any]:
    talkers = {"model": self_chats(model), "people": human_dialogues(corpora)}
    groups = {
        f"{talker}_{name}": [turns[:length] for turns in dialogues]
        for talker, dialogues in talkers.items()
        for name, length in (("first", 2), ("third", 6))
    }
    sheet = sorted(({"key": key_of(turns), "turns": turns} for own in groups.values() for turns in own), key=str)
    for name, records in (("sheet", sheet), ("dialogues", talkers["model"])):
        (out / f"{name}.jsonl").write_text("".join(json.dumps(each, ensure_ascii=False) + "\n" for each in records))
    with label_file.open() as file:
        labels = {row["key"]: row for row in csv.DictReader(file, delimiter="\t")}
    [(_, commonest)] = Counter(match_key(turns[1]) for turns in talkers["model"]).most_common(1)
    return {name: shares(own, labels) for name, own in groups.items()} | {"commonest_reply": 100 * commonest / OPENERS}


def kdconv(model: str, corpus: Path, out: Path) -> dict[str, Any]:
    """The ranking is tuned on the slice of dev that training held out."""
    started, finetuned = time.monotonic(), out / "model"
    train(out / "run", "base-finetune", {"init_from": model, "data.train": corpus} | FINETUNING, ranks=2)
    if (seconds := time.monotonic() - started) > MOST_TRAINING_S:
        print(f"Finetuning took {seconds:.0f} s on this machine, more than its {MOST_TRAINING_S}.", file=sys.stderr)
    shutil.copytree(out / "run/model", finetuned, dirs_exist_ok=True)
    shutil.copy(out / "run/.model.data-paths.json", out)
    evaluate("tune", finetuned, "--protocol=eva", f"--variety={VARIETY}", *(f"--set={each}" for each in CANDIDATES))
    options = (f"--samples={TEST_REPLIES}", "--protocol=eva", f"--train={corpus}")
    report = evaluate("static", finetuned, corpus, f"--out={out / 'scores'}", "--decoding=ranked", *options)
    return {
        "training_s": round(seconds),
        **headline(report["scores"]),
        "intervals": {key: report["intervals"][key] for key in headline(report["scores"])},
        "retrieved": report["habits"]["model"].get("retrieved", 0),
        "baselines": {name: headline(report["baselines"][name]) for name in ("echo", "retrieval")},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--model", default="builtin")
    parser.add_argument("--out", type=Path, help="keeps the replies, and the finetuned model as DIR/model")
    parser.add_argument("--labels", type=Path, default=LABELS, help="a TSV of key, well_formed and sensible, as 0 or 1")
    parser.add_argument("--only", choices=["everyday", "kdconv"])
    arguments = parser.parse_args()
    corpora, result, ratios = arguments.data.absolute() / "corpora", {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        (out := (arguments.out or Path(scratch)).absolute()).mkdir(parents=True, exist_ok=True)
        if arguments.only != "kdconv":
            talk = result["everyday"] = everyday_talk(arguments.model, corpora, out, arguments.labels)
            first, third = talk["model_first"], talk["model_third"]
            ratios |= first | {"sensible_third": third["sensible"], "commonest_reply": talk["commonest_reply"]}
            if unlabelled := ratios.pop("unlabelled") + third["unlabelled"]:
                print(
                    f"{unlabelled} replies have no verdict, and count as failures. Judge sheet.jsonl.", file=sys.stderr
                )
        if arguments.only != "everyday":
            result["kdconv"] = kdconv(arguments.model, corpora / "kdconv", out)
            ratios |= headline(result["kdconv"])
    print(json.dumps(result | {"ratios": ratios}, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
