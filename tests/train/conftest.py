import json
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import pytest

from pangu_dialogue.errors import ConfigError, PanguDialogueError
from pangu_dialogue.folders import write_json
from pangu_dialogue.train.launch import MAIN_SCRIPT, free_port
from pangu_dialogue.train.pretend_hosts import pretend_hosts

SMALL = [
    *("model.width=32", "model.layers=2", "model.context_tokens=64", "tokenizer.vocab_size=2000"),
    *("train.batch_tokens=320", "train.warmup_steps=5", "train.learning_rate=0.01", "train.valid_every_steps=30"),
    *("train.max_steps=60", "train.valid_tokens=1024", "checkpoint.every_steps=10", "model.dropout=0"),
]


def launcher(ranks):
    return [Path(sys.executable).with_name("deepspeed"), f"--num_gpus={ranks}", f"--master_port={free_port()}"]


class Run:
    """A run folder, as tests read it."""

    def __init__(self, path):
        self.path, self.said, self.settings = path, "", SMALL

    def arguments(self, *overrides):
        return [f"output_dir={self.path}", *self.settings, *overrides]

    def command(self, *overrides, ranks=1):
        return [*launcher(ranks), MAIN_SCRIPT, *self.arguments(*overrides)]

    def launch(self, *overrides, ranks=1, status=0):
        job = subprocess.run(self.command(*overrides, ranks=ranks), capture_output=True, text=True, timeout=300)
        assert job.returncode == status and "Traceback" not in job.stderr, job.stderr
        self.said = job.stderr
        return self

    def stage(self, name):
        return Run(self.path / "stages" / name)

    def lines(self, name):
        path = self.path / f"{name}.jsonl"
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []

    def losses(self, key="loss"):
        return [line[key] for line in self.lines("metrics") if key in line]

    def weights(self):
        from safetensors.torch import load_file

        return load_file(self.path / "model/model.safetensors")


class StandingJob:
    """Real DeepSpeed ranks. They start at the first run, and again after a crash."""

    def __init__(self, ranks, folders):
        self._ranks, self._folders, self._job = ranks, folders, None

    def train(self, run, *overrides, recipe="tiny", overwrite=False):
        if self._job is None or self._job.poll() is not None:
            self._start()
        said_before, reply = self._log.stat().st_size, self._folder / f"reply-{self._runs}.json"
        write_json(self._folder / f"request-{self._runs}.json", [str(recipe), run.arguments(*overrides), overwrite])
        self._runs += 1
        deadline = time.monotonic() + 300
        while not reply.exists():
            if self._job.poll() is not None or time.monotonic() > deadline:
                self.close()
                pytest.fail(self._log.read_text()[-6000:])
            time.sleep(0.02)
        run.said = self._log.read_bytes()[said_before:].decode()
        if error := json.loads(reply.read_text()):
            raise PanguDialogueError(error)
        return run

    def _start(self):
        self._folder, self._runs = self._folders.mktemp("job"), 0
        self._log = self._folder / "log"
        with self._log.open("w") as log:
            command = [*launcher(self._ranks), Path(__file__).parent.with_name("standing_job.py"), self._folder]
            self._job = psutil.Popen(command, stdout=log, stderr=log)

    @property
    def leader(self):
        return next(each for each in self._job.children(recursive=True) if "--local_rank=0" in each.cmdline())

    def close(self):
        if self._job is not None:
            with suppress(psutil.NoSuchProcess):
                for process in [*self._job.children(recursive=True), self._job]:
                    process.kill()
            self._job.wait()


@pytest.fixture(scope="session")
def one_rank(tmp_path_factory):
    with closing(StandingJob(1, tmp_path_factory)) as job:
        yield job


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    with closing(StandingJob(2, tmp_path_factory)) as job:
        yield job


@pytest.fixture(scope="session")
def new_run(tmp_path_factory):
    return lambda: Run(tmp_path_factory.mktemp("runs") / "run")


@pytest.fixture
def run(new_run):
    return new_run()


@pytest.fixture(scope="session")
def finished_run(new_run):
    """Started as a user starts it."""
    return new_run().launch()


@pytest.fixture
def hosts(request, tmp_path):
    """Two network namespaces, unless the test asks for more."""
    with ExitStack() as stack:
        try:
            made = stack.enter_context(pretend_hosts(tmp_path / "hosts", getattr(request, "param", 2)))
        except ConfigError as refusal:
            pytest.skip(str(refusal))
        yield made
