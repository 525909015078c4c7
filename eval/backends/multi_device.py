"""Data-parallel evaluation: one worker process for each device, each with a full copy of the model."""

import json
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from pangu_dialogue.console import user_errors_exit
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ConfigError, PanguDialogueError
from pangu_dialogue.eval.backends.base import Answer, BackendOptions, Question
from pangu_dialogue.eval.backends.local import LocalModel, prefix_cache_order

_CHUNK_SIZE = 8  # Neighbouring questions go to the same worker, so that they share its prefix cache.
_MAX_DEVICES = 64


class MultiDeviceModel(LocalModel):
    def __init__(self, name: str, options: BackendOptions) -> None:
        super().__init__(name, options)
        self._environments = _worker_environments(options.devices or "")

    def answer(self, questions: Sequence[Question], decoding: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        shards: list[dict[int, Question]] = [{} for _ in self._environments]
        for position, index in enumerate(prefix_cache_order(questions)):
            shards[position // _CHUNK_SIZE % len(shards)][index] = questions[index]
        lines = queue.SimpleQueue[tuple[int, bytes]]()
        with ExitStack() as stack:
            for number, environment in enumerate(self._environments if questions else ()):
                command = [sys.executable, "-P", "-m", __name__]
                worker = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
                stack.callback(worker.wait)
                stack.callback(worker.kill)
                task = (self.name, self.options, decoding, shards[number])
                threading.Thread(target=_relay, args=[worker, task, number, lines], daemon=True).start()
            for _ in questions:
                number, line = lines.get()
                if not line:
                    raise PanguDialogueError(
                        f"The process for entry {number + 1} of --devices has failed. Run again to resume."
                    )
                index, answer = json.loads(line)
                yield index, Answer(*answer)


def _worker_environments(devices: str) -> list[dict[str, str]]:
    """Each worker sees only its device, and gets an equal share of the CPU threads."""
    listed = list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))
    visible = {str(gpu): listed[gpu] if listed else str(gpu) for gpu in range(torch.cuda.device_count())} | {"cpu": ""}
    names = [name.strip().removeprefix("cuda:") for name in devices.split(",")]
    if len(names) > _MAX_DEVICES or not set(names) <= visible.keys():
        raise ConfigError(f"--devices {devices}: list up to {_MAX_DEVICES} of {', '.join(visible)}, with commas.")
    threads = str(max(1, torch.get_num_threads() // len(names)))
    return [os.environ | {"CUDA_VISIBLE_DEVICES": visible[name], "OMP_NUM_THREADS": threads} for name in names]


def _relay(worker: Any, task: Any, number: int, lines: "queue.SimpleQueue[tuple[int, bytes]]") -> None:
    """Send a worker its task, and forward one line for each question. An empty line means that the worker died."""
    with suppress(OSError), worker.stdin:
        pickle.dump(task, worker.stdin)
    with worker.stdout:
        for _ in task[-1]:
            line = worker.stdout.readline()
            lines.put((number, line if line.endswith(b"\n") else b""))


def _run_worker() -> None:
    """If the parent dies, printing the next answer raises BrokenPipeError, which ends this process."""
    name, options, decoding, shard = pickle.load(sys.stdin.buffer)
    indices = list(shard)
    for position, answer in LocalModel(name, options).answer(list(shard.values()), decoding):
        print(json.dumps([indices[position], answer]), flush=True)


if __name__ == "__main__":
    with suppress(BrokenPipeError, KeyboardInterrupt), user_errors_exit():
        _run_worker()
