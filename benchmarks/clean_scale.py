"""Time and peak memory of `data clean` on one JSON array, at a tenth of LCCC-large's size and at all of it."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import orjson
import psutil
from varied_corpus import add_common_arguments, varied_dialogues


def write_array(path: Path, data: Path, count: int) -> None:
    with path.open("wb") as file:
        for index, turns in enumerate(varied_dialogues(data, count)):
            file.write((b"," if index else b"[") + orjson.dumps([" ".join(turn) for turn in turns]))
        file.write(b"]")


def measure(corpus: Path, out: Path) -> dict[str, float]:
    """Memory is the resident size of the command and all its workers together, sampled twenty times a second."""
    started, peak_bytes = time.perf_counter(), 0
    command = [sys.executable, "-m", "pangu_dialogue", "data", "clean", corpus, "--out", out, "--rules=social"]
    with psutil.Popen(command) as job:
        while job.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, sum(process.memory_info().rss for process in (job, *job.children())))
            time.sleep(0.05)
    if job.returncode:
        raise subprocess.CalledProcessError(job.returncode, job.args)
    seconds, report = time.perf_counter() - started, json.loads((out / "report.json").read_text())
    return {
        "read": report["read"],
        "kept": report["kept"],
        "input_mib": round(corpus.stat().st_size / 2**20),
        "seconds": round(seconds, 1),
        "peak_mib": round(peak_bytes / 2**20),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--dialogues", type=int, nargs="+", default=[1_200_000, 12_000_000])
    arguments = parser.parse_args()

    runs = []
    for count in arguments.dialogues:
        with tempfile.TemporaryDirectory() as folder:
            write_array(corpus := Path(folder, "corpus.json"), arguments.data, count)
            runs.append(measure(corpus, Path(folder, "out")))
    first, last = (run["seconds"] / run["read"] for run in (runs[0], runs[-1]))
    result = {"runs": runs, "ratios": {"time_per_dialogue": round(last / first, 3)}}
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
