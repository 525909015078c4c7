import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from pangu_dialogue.data_pipeline.readers.inputs import Input, Selection
from pangu_dialogue.data_pipeline.readers.options import ReadOptions


@pytest.fixture
def read():
    return lambda path, split=None, **options: list(Selection(Input(path, ReadOptions(**options)), split))


@pytest.fixture
def turns(read):
    return lambda path, split=None, **options: [record.turns for record in read(path, split, **options)]


@dataclass
class Cleaned:
    folder: Path
    messages: str

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    def records(self, split="train"):
        parts = sorted(self.folder.glob(f"{split}/part-*.jsonl"))
        return [json.loads(line) for part in parts for line in part.read_bytes().splitlines()]

    def turns(self, split="train"):
        return [record["turns"] for record in self.records(split)]

    def removed(self, name="dropped.jsonl"):
        return [json.loads(line) for line in (self.folder / name).read_bytes().splitlines()]

    def data(self):
        return {str(path.relative_to(self.folder)): path.read_bytes() for path in self.folder.glob("*/*.jsonl")}


@pytest.fixture
def clean(cli, write, tmp_path):
    """Run `data clean` on a path or on a list of records, and check that its report adds up."""

    def clean(corpus, *options, rules=None, out="clean"):
        path = write("corpus.jsonl", corpus) if isinstance(corpus, list) else corpus
        if rules is not None:
            options += ("--rules", write("rules.yaml", yaml.safe_dump(rules)))
        finished = cli("data", "clean", path, "--out", tmp_path / out, *options)
        assert finished.status == 0, finished.err
        cleaned = Cleaned(tmp_path / out, finished.err)
        report = cleaned.report
        assert report["read"] == report["kept"] + sum(report["dropped"].values())
        written = sum(len(cleaned.records(split)) for split in ("train", "valid", "test"))
        assert written == report["kept"] + report["split_off"] == sum(report["written"].values())
        assert Counter(entry["rule"] for entry in cleaned.removed()) == report["dropped"]
        return cleaned

    return clean
