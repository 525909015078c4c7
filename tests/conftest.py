import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.folders import write_json
from pangu_dialogue.train.launcher.launch import MAIN_SCRIPT, free_port

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all tests that use standing ranks, so that those start once. So with servers."""
    for item in items:
        if {"one_rank", "two_ranks", "finished_run"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group("ranks"))
        elif "start_server" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("servers"))


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora and reference results."""
    if not os.environ.get("PANGU_DIALOGUE_TEST_DATA"):
        pytest.skip("PANGU_DIALOGUE_TEST_DATA does not name the folder of real corpora and reference results")
    return Path(os.environ["PANGU_DIALOGUE_TEST_DATA"])


@pytest.fixture(scope="session")
def on_hub():
    """Gives a hub model's id back, or skips where only a package index can be reached."""
    from huggingface_hub import hf_hub_download

    def on_hub(name):
        try:
            hf_hub_download(name, "config.json")
        except OSError as error:
            pytest.skip(f"{name} cannot be had from the Hugging Face hub: {type(error).__name__}")
        return name

    return on_hub


@pytest.fixture(scope="session")
def checkout():
    return Path(__file__).parent.parent


@pytest.fixture
def released(checkout, tmp_path):
    """A copy of the folders that releases have written."""
    return shutil.copytree(checkout / "tests/released", tmp_path / "released")


@pytest.fixture
def write(tmp_path):
    """Write text, bytes, or a list as JSON Lines, under the test's own folder."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@dataclass
class Finished:
    status: int
    out: str
    err: str

    def fails_with(self, *fragments):
        assert self.status == 2, self.err
        assert f"\n{self.err}".count("\nError:") == 1 and "Traceback" not in self.err, self.err
        for fragment in fragments:
            assert str(fragment) in self.err


@pytest.fixture
def cli(capfd, monkeypatch):
    """Run `pangu-dialogue` in this process."""
    from pangu_dialogue.cli import main

    def cli(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["pangu-dialogue", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        return Finished(ending.value.code or 0, *capfd.readouterr())

    return cli


@pytest.fixture(scope="session")
def starter_dialogues():
    from pangu_dialogue.data_pipeline.readers.inputs import Input
    from pangu_dialogue.data_pipeline.records import STARTER_CORPUS

    return list(Input(STARTER_CORPUS).for_training())


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory, starter_dialogues):
    from pangu_dialogue.model.tokenization.training import train_tokenizer

    return train_tokenizer(starter_dialogues, tmp_path_factory.mktemp("tokenizer") / "tokenizer", 2200)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer, starter_dialogues):
    """A model trained for a few seconds: enough to write characters and to end its replies."""
    import torch

    from pangu_dialogue.model.io.folder import save_model
    from pangu_dialogue.model.loss import token_nats
    from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
    from pangu_dialogue.model.tokenization.chat_format import ChatFormat

    torch.manual_seed(0)
    chat_format = ChatFormat(tokenizer, 96)
    shape = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 96}
    config = PanguAlphaConfig(vocab_size=len(tokenizer), hidden_dropout=0.0, attention_dropout=0.0, **shape)
    network = PanguAlphaForCausalLM(config)
    optimizer = torch.optim.AdamW(network.parameters(), lr=8e-3)
    examples = [example for dialogue in starter_dialogues for example in chat_format.examples(dialogue)]
    for _ in range(150):
        rows = [examples[index] for index in torch.randint(len(examples), (8,))]
        token_nats(network, rows).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("models") / "little"
    save_model(network, chat_format, [], folder)
    return folder


@pytest.fixture(scope="session")
def chatbot(model_folder):
    from pangu_dialogue import Chatbot

    return Chatbot.load(model_folder)


@pytest.fixture(scope="session")
def network(model_folder):
    """The same weights as a plain transformers model."""
    import torch

    from pangu_dialogue.model.io.folder import load_network

    return load_network(str(model_folder), torch.float32).eval()


SMALL = [
    *("model.width=32", "model.layers=2", "model.context_tokens=64", "tokenizer.vocab_size=2000"),
    *("train.batch_tokens=320", "train.warmup_steps=5", "train.learning_rate=0.01", "train.valid_every_steps=30"),
    *("train.max_steps=60", "train.valid_tokens=1024", "checkpoint.every_steps=10", "model.dropout=0"),
    "train.precision=fp32",  # Most tests compare losses more closely than bf16 allows.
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

    def train(self, run, *overrides, recipe="tiny", overwrite=False, environment=None, setup=""):
        """`setup` is code that each rank runs first, with its `job` and a MonkeyPatch `patch` for this run."""
        if self._job is None or self._job.poll() is not None:
            self._start()
        said_before, reply = self._log.stat().st_size, self._folder / f"reply-{self._runs}.json"
        request = [str(recipe), run.arguments(*overrides), overwrite, environment or {}, setup]
        write_json(self._folder / f"request-{self._runs}.json", request)
        self._runs += 1
        deadline = time.monotonic() + 300
        while not reply.exists():
            if self._job.poll() is not None or time.monotonic() > deadline:
                self.close()
                pytest.fail(self._log.read_text()[-6000:])
            time.sleep(0.02)
        run.said = self._log.read_bytes()[said_before:].decode()
        error, run.status = json.loads(reply.read_text())
        if error:
            raise PanguDialogueError(error)
        return run

    def _start(self):
        self._folder, self._runs = self._folders.mktemp("job"), 0
        self._log = self._folder / "log"
        with self._log.open("w") as log:
            command = [*launcher(self._ranks), Path(__file__).with_name("standing_job.py"), self._folder]
            self._job = psutil.Popen(command, stdout=log, stderr=log, cwd=self._folder)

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
