import json
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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
    from pangu_dialogue.data_pipeline.reading.inputs import Input
    from pangu_dialogue.data_pipeline.records import STARTER_CORPUS

    return list(Input(STARTER_CORPUS).for_training())


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory, starter_dialogues):
    from pangu_dialogue.model.tokenizer_training import train_tokenizer

    return train_tokenizer(starter_dialogues, tmp_path_factory.mktemp("tokenizer") / "tokenizer", 2200)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer, starter_dialogues):
    """A model trained for a few seconds: enough to write characters and to end its replies."""
    import torch

    from pangu_dialogue.model.chat_format import ChatFormat
    from pangu_dialogue.model.folder import save_model
    from pangu_dialogue.model.loss import token_nats
    from pangu_dialogue.model.network import PanguAlphaConfig, PanguAlphaForCausalLM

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

    from pangu_dialogue.model.folder import load_network

    return load_network(str(model_folder), torch.float32).eval()
