import resource

import pytest
import torch

from pangu_dialogue.errors import ModelError, OutputError
from pangu_dialogue.train.backend import checkpoints
from pangu_dialogue.train.backend.best_step import BestStep
from pangu_dialogue.train.backend.checkpoints import (
    read_checkpoint,
    saved_checkpoints,
    set_aside_damaged,
    write_checkpoint,
)


def save(folder, step, size=100, best=None):
    write_checkpoint(folder, step, ((name, torch.full((size,), float(step))) for name in "abc"), 2, BestStep(0, best))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_FILE_BYTES", 500)
    for step in (1, 2, 3):
        save(tmp_path, step)
    return tmp_path


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_newest_are_kept_and_read_back_across_files(folder):
    assert list(saved_checkpoints(folder)) == [2, 3]
    assert len(list(folder.glob("step-0000003/*.safetensors"))) == 2
    assert {name: tensor.mean().item() for name, tensor in read_checkpoint(folder / "step-0000003")} == dict.fromkeys(
        "abc", 3
    )


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.unlink()])
@pytest.mark.parametrize("name", ["state-00001.safetensors", "checkpoint.json"])
def test_any_damage_falls_back_but_never_to_a_fresh_start(folder, harm, name):
    harm(folder / "step-0000003" / name)
    set_aside_damaged(folder)
    assert sorted(path.name for path in folder.iterdir()) == ["damaged-step-0000003", "step-0000002"]
    harm(folder / "step-0000002" / name)
    with pytest.raises(ModelError, match="no earlier one does"):
        set_aside_damaged(folder)
    assert list(saved_checkpoints(folder)) == [2]


def test_write_that_the_disk_refuses_leaves_the_earlier_ones_whole(folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(OutputError, match="step 4 could not be saved"):
            save(folder, 4, size=2**23)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    set_aside_damaged(folder)
    assert sorted(path.name for path in folder.iterdir()) == ["step-0000002", "step-0000003"]


def test_save_that_was_killed_midway_is_ignored_and_replaced(folder):
    (folder / ".step.partial").mkdir()
    (folder / ".step.partial/state-00007.safetensors").write_bytes(b"half")
    assert list(saved_checkpoints(folder)) == [2, 3]
    save(folder, 4)
    assert len(list(read_checkpoint(folder / "step-0000004"))) == 3
