"""`data clean` against datatrove running the same rules, and against a bare copy of the same JSON Lines."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from clean_datatrove import dedup_key
from runs import PROGRAM
from varied_corpus import add_common_arguments, varied_dialogues

WORKERS = 2
# The `social` set without the four corpus-wide rules that datatrove cannot reproduce. It has nothing like the first
# three, and its MinHash drops every candidate without checking the similarity.
SHARED_RULES = {"base": "social"} | dict.fromkeys(
    ("advert", "generic_reply", "replies_per_context", "near_duplicate"), False
)
# Our deduplication keeps 1.5 apart from 15, and `dedup_key` does not, so we may keep a few more dialogues.
MAX_DIFFERENT_SHARE = 0.001


def clean(corpus: Path, out: Path, rules: Path | str) -> None:
    run(*PROGRAM, "data", "clean", corpus, "--out", out, f"--workers={WORKERS}", f"--rules={rules}")


def datatrove(corpus: Path, out: Path, rules: Path) -> None:
    run(sys.executable, Path(__file__).with_name("clean_datatrove.py"), corpus, out, rules, str(WORKERS))


def run(*command: str | Path) -> None:
    finished = subprocess.run(command, capture_output=True, text=True)
    if finished.returncode:
        sys.exit(finished.stderr)


def json_copy(corpus: Path, out: Path) -> None:
    (out / "train").mkdir(parents=True)
    with (out / "train/copy.jsonl").open("w", encoding="utf-8") as copy:
        for path in sorted(corpus.iterdir()):
            with path.open(encoding="utf-8") as lines:
                copy.writelines(json.dumps(json.loads(line), ensure_ascii=False) + "\n" for line in lines)


def kept_dialogues(out: Path) -> Counter[str]:
    """Counted by deduplication key, because the two sides may keep different members of a group of duplicates."""
    records = (json.loads(line) for path in out.glob("train/*.jsonl") for line in path.read_bytes().splitlines())
    return Counter(dedup_key(record.get("text") or "\t".join(record["turns"])) for record in records)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--dialogues", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        corpus, out, rules = Path(folder, "corpus"), Path(folder, "out"), Path(folder, "rules.yaml")
        corpus.mkdir()
        rules.write_text(json.dumps(SHARED_RULES))
        dialogues = varied_dialogues(arguments.data, arguments.dialogues)
        lines = [json.dumps({"turns": turns}, ensure_ascii=False) + "\n" for turns in dialogues]
        for part in range(WORKERS):  # datatrove gives each worker whole files.
            (corpus / f"{part}.jsonl").write_text("".join(lines[part::WORKERS]), encoding="utf-8")

        # All but the copy run as commands, so their times include start-up.
        contenders = {
            "product": lambda: clean(corpus, out, rules),
            "datatrove": lambda: datatrove(corpus, out, rules),
            "product_social": lambda: clean(corpus, out, "social"),
            "json_copy": lambda: json_copy(corpus, out),
        }
        speeds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(arguments.rounds):
            kept = {}
            for name, contender in contenders.items():
                started = time.perf_counter()
                contender()
                speeds[name].append(arguments.dialogues / (time.perf_counter() - started))
                print(f"{name}: {speeds[name][-1]:,.0f} a second", file=sys.stderr)
                kept[name] = kept_dialogues(out)
                shutil.rmtree(out)
                if kept[name].total() < 0.85 * arguments.dialogues:
                    sys.exit(f"{name} did other work: it kept only {kept[name].total():,} dialogues.")
            different = ((kept["product"] - kept["datatrove"]) + (kept["datatrove"] - kept["product"])).total()
            if different > MAX_DIFFERENT_SHARE * arguments.dialogues:
                sys.exit(f"datatrove did other work: {different:,} dialogues were kept by only one side.")

    def ratio(ours: str, theirs: str) -> float:
        return round(median(one / other for one, other in zip(speeds[ours], speeds[theirs], strict=True)), 3)

    result = {
        "dialogues": arguments.dialogues,
        "kept": {name: dialogues.total() for name, dialogues in kept.items()},
        "kept_by_one_side_only": different,
        "dialogues_per_s": {name: round(median(values)) for name, values in speeds.items()},
        "ratios": {"vs_datatrove": ratio("product", "datatrove"), "vs_json_copy": ratio("product_social", "json_copy")},
    }
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
