"""A local model on several devices, with a process for each."""

import json
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Literal

import torch

from pangu_dialogue.console import user_errors_exit
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ConfigError, PanguDialogueError
from pangu_dialogue.eval.backends.base import Answer, Question
from pangu_dialogue.eval.backends.local import NO_AIDS, Aids, LocalModel, in_cache_order

_QUESTIONS_IN_A_ROW, _MOST_DEVICES = 8, 64


class ShardedModel(LocalModel):
    def __init__(self, name: str, quantize: Literal["int8"] | None, devices: str, aids: Aids = NO_AIDS) -> None:
        super().__init__(name, quantize, aids)
        listed = [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]
        visible = {str(at): listed[at] if listed else str(at) for at in range(torch.cuda.device_count())} | {"cpu": ""}
        names = [each.strip().removeprefix("cuda:") for each in devices.split(",")]
        if len(names) > _MOST_DEVICES or not set(names) <= visible.keys():
            raise ConfigError(f"--devices {devices}: list up to {_MOST_DEVICES} of {', '.join(visible)}, with commas.")
        threads = str(max(1, torch.get_num_threads() // len(names)))
        self._variables = [{"CUDA_VISIBLE_DEVICES": visible[each], "OMP_NUM_THREADS": threads} for each in names]

    def answer(self, questions: Sequence[Question], options: DecodingOptions) -> Iterator[tuple[int, Answer]]:
        order, lines = in_cache_order(questions), queue.SimpleQueue[tuple[int, bytes]]()
        with ExitStack() as stack:
            for shard, variables in enumerate(self._variables if questions else ()):
                own = [
                    each for at, each in enumerate(order) if at // _QUESTIONS_IN_A_ROW % len(self._variables) == shard
                ]
                task = [self.name, self.quantize, self.aids, options, own, [questions[at] for at in own]]
                pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                worker = subprocess.Popen([sys.executable, "-P", "-m", __name__], env=os.environ | variables, **pipes)
                stack.callback(worker.wait)
                stack.callback(worker.kill)
                threading.Thread(target=_relay, args=[worker, task, shard, lines], daemon=True).start()
            for _ in questions:
                shard, line = lines.get()
                if not line:
                    raise PanguDialogueError(
                        f"The process for entry {shard + 1} of --devices has failed. Run again to resume."
                    )
                index, answer = json.loads(line)
                yield index, Answer(*answer)


def _relay(worker: Any, task: Any, shard: int, lines: "queue.SimpleQueue[tuple[int, bytes]]") -> None:
    with suppress(OSError), worker.stdin:
        pickle.dump(task, worker.stdin)
    with worker.stdout:
        for _ in task[-1]:
            line = worker.stdout.readline()
            lines.put((shard, line if line.endswith(b"\n") else b""))


def _work() -> None:
    """If the parent dies, the next answer meets a closed pipe, and that ends this process."""
    name, quantize, aids, options, indices, questions = pickle.load(sys.stdin.buffer)
    for at, answer in LocalModel(name, quantize, aids).answer(questions, options):
        print(json.dumps([indices[at], answer]), flush=True)


if __name__ == "__main__":
    with suppress(BrokenPipeError, KeyboardInterrupt), user_errors_exit():
        _work()
