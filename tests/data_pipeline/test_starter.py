import re
from collections import Counter

from pangu_dialogue.data_pipeline.readers.inputs import Input, Selection
from pangu_dialogue.data_pipeline.records import STARTER_CORPUS


def test_starter_corpus_is_large_varied_and_has_held_out_parts():
    splits = {split: list(Selection(Input(STARTER_CORPUS), split)) for split in ("train", "valid", "test")}
    assert {split: len(dialogues) for split, dialogues in splits.items()} == {"train": 648, "valid": 48, "test": 72}
    dialogues = [dialogue for part in splits.values() for dialogue in part]
    assert min(len(dialogue.turns) for dialogue in dialogues) >= 4
    turns = Counter(turn for dialogue in dialogues for turn in dialogue.turns)
    assert all(re.search("[\u4e00-\u9fff]", turn) for turn in turns)
    assert len(turns) > 0.95 * turns.total()


def test_default_rules_leave_it_whole(cli, tmp_path):
    assert "Read 768, kept 768, dropped none." in cli("data", "clean", STARTER_CORPUS, "--out", tmp_path / "out").err
