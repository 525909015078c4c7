"""`data clean` with the `social` rules, against datatrove and against a bare copy of the same JSON Lines."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from varied_corpus import add_common_arguments, varied_dialogues

WORKERS = 2


def product(corpus: Path, out: Path) -> tuple[int, int]:
    """The whole command, start-up included. Like the others, it returns how many dialogues it read and kept."""
    command = [sys.executable, "-m", "pangu_dialogue", "data", "clean", corpus, "--out", out, f"--workers={WORKERS}"]
    subprocess.run([*command, "--rules=social"], check=True, capture_output=True)
    report = json.loads((out / "report.json").read_text())
    return report["read"], report["kept"]


def json_copy(corpus: Path, out: Path) -> tuple[int, int]:
    count = 0
    out.mkdir()
    with (out / "copy.jsonl").open("w", encoding="utf-8") as copy:
        for path in sorted(corpus.iterdir()):
            with path.open(encoding="utf-8") as lines:
                for line in lines:
                    copy.write(json.dumps(json.loads(line), ensure_ascii=False) + "\n")
                    count += 1
    return count, count


def datatrove(corpus: Path, out: Path) -> tuple[int, int]:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.filters import GopherRepetitionFilter, RegexFilter
    from datatrove.pipeline.formatters import PIIFormatter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    def adapter(_: object, record: dict[str, list[str]], path: str, number: int) -> dict[str, str]:
        return {"text": "\n".join(record["turns"]), "id": f"{path}/{number}"}

    steps = [
        JsonlReader(str(corpus), adapter=adapter, add_file_path=False),
        RegexFilter(r"https?://|转发微博|加微信"),
        PIIFormatter(),
        # The test for one dominant n-gram is left out: it is meant for pages, and would drop most short dialogues.
        GopherRepetitionFilter(top_n_grams=(), language="zh"),
        JsonlWriter(str(out / "data"), compression=None),
    ]
    executor = LocalPipelineExecutor(steps, tasks=WORKERS, workers=WORKERS, logging_dir=str(out / "logs"))
    reading, *_, writing = executor.run().stats
    return int(reading["doc_len"].n), int(writing["total"].total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--dialogues", type=int, default=200_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    contenders = (product, json_copy, datatrove)
    speeds: dict[str, list[float]] = {contender.__name__: [] for contender in contenders}
    kept = {}
    with tempfile.TemporaryDirectory() as folder:
        corpus, out = Path(folder, "corpus"), Path(folder, "out")
        corpus.mkdir()
        dialogues = varied_dialogues(arguments.data, arguments.dialogues)
        lines = [json.dumps({"turns": turns}, ensure_ascii=False) + "\n" for turns in dialogues]
        for part in range(WORKERS):  # datatrove gives each worker whole files.
            (corpus / f"{part}.jsonl").write_text("".join(lines[part::WORKERS]), encoding="utf-8")
        for _ in range(arguments.rounds):
            for contender in contenders:
                started = time.perf_counter()
                read, kept[contender.__name__] = contender(corpus, out)
                speeds[contender.__name__].append(read / (time.perf_counter() - started))
                if read != arguments.dialogues or kept[contender.__name__] < 0.85 * read:
                    sys.exit(
                        f"{contender.__name__} did other work: it read {read} and kept {kept[contender.__name__]}."
                    )
                print(f"{contender.__name__}: {speeds[contender.__name__][-1]:,.0f} a second", file=sys.stderr)
                shutil.rmtree(out)

    result = {
        "dialogues": arguments.dialogues,
        "kept": kept,
        "dialogues_per_s": {name: round(median(values)) for name, values in speeds.items()},
        "ratios": {
            f"vs_{peer}": round(
                median(ours / theirs for ours, theirs in zip(speeds["product"], speeds[peer], strict=True)), 3
            )
            for peer in ("datatrove", "json_copy")
        },
    }
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
