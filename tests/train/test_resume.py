"""Nothing is lost: real DeepSpeed ranks are killed, starved of disk and restarted."""

import os
import resource
import shutil
import subprocess
import sys
import time

import psutil
import pytest
import torch

from pangu_dialogue import PanguDialogueError
from pangu_dialogue.data_pipeline.records import STARTER_CORPUS
from pangu_dialogue.model.io.lineage import read_lineage
from pangu_dialogue.train.backend.checkpoints import read_checkpoint, saved_checkpoints


@pytest.fixture
def copy(finished_run, run):
    shutil.copytree(finished_run.path, run.path)
    return run


def steps_saved(run):
    return list(saved_checkpoints(run.path / "checkpoints"))


def lose_the_end(run):
    shutil.rmtree(run.path / "model")
    shutil.rmtree(saved_checkpoints(run.path / "checkpoints")[steps_saved(run)[-1]])


def test_run_killed_during_a_save_resumes_to_the_losses_of_an_unbroken_one(two_ranks, new_run):
    settings = ("model.dropout=0.1", "train.zero_stage=1", "checkpoint.every_steps=2", "train.max_steps=40")
    unbroken, run = two_ranks.train(new_run(), *settings), new_run()
    half_saved = run.path / "checkpoints/.step.partial"
    with psutil.Popen(run.command(*settings, ranks=2), stderr=subprocess.DEVNULL) as job:
        while not steps_saved(run):
            assert job.poll() is None
            time.sleep(0.02)
        processes = job.children(recursive=True)
        leader = next(each for each in processes[::-1] if "--local_rank=0" in each.cmdline())
        while not half_saved.exists():
            leader.resume()
            while not half_saved.exists():
                assert job.poll() is None
            leader.suspend()
            time.sleep(0.05)
        with pytest.raises(PanguDialogueError, match="another process is writing here"):
            two_ranks.train(run, *settings)
        for process in processes[::-1]:
            process.kill()
    assert half_saved.exists() and not (run.path / "model").exists()

    assert "Resuming after step" in two_ranks.train(run, *settings).said
    assert run.losses() == unbroken.losses()
    assert run.lines("samples") == unbroken.lines("samples")
    torch.testing.assert_close(run.weights(), unbroken.weights(), atol=0, rtol=0)


def test_lora_resumes_exactly_from_a_checkpoint_of_the_adapters_alone(one_rank, finished_run, run):
    settings = (f"init_from={finished_run.path}", "lora.rank=2", "train.max_steps=20", "model.dropout=0.1")
    unbroken = one_rank.train(run, *settings).losses()
    assert all("lora_" in name for name, _ in read_checkpoint(run.path / "checkpoints/step-0000010") if "/" in name)
    lose_the_end(run)
    assert one_rank.train(run, *settings).losses() == unbroken


def test_fp16_resumes_exactly_although_steps_have_overflowed(one_rank, run, write):
    # With so few tokens in a step, the first loss scale is far too high.
    data = f"data.train={write('a.jsonl', [['问' * 50 + str(index), '好'] for index in range(40)])}"
    settings = (data, "train.precision=fp16", "train.batch_tokens=64", "train.max_steps=20", "tokenizer.vocab_size=512")
    unbroken = one_rank.train(run, *settings).losses()
    assert 0 < dict(read_checkpoint(run.path / "checkpoints/step-0000010"))["updates"] < 10
    lose_the_end(run)
    assert one_rank.train(run, *settings).losses() == unbroken


def test_damaged_checkpoint_falls_back_and_resumes_on_other_ranks_under_zero_3(two_ranks, finished_run, copy):
    shutil.rmtree(copy.path / "model")
    (copy.path / "checkpoints/step-0000060/state-00000.safetensors").write_bytes(b"cut short")
    with (copy.path / "events.jsonl").open("a") as events:
        events.write('{"kind": "cut sh')
    settings = ("train.zero_stage=3", "train.offload_optimizer=true", "train.activation_checkpointing=true")
    assert "falls back to step 50" in two_ranks.train(copy, *settings, "train.sample_replies=0").said
    assert copy.losses() == pytest.approx(finished_run.losses(), abs=1e-4)
    assert copy.lines("events")[-2]["kind"] == "resume"
    ours, theirs = copy.weights(), finished_run.weights()
    torch.testing.assert_close(ours["transformer.wte.weight"], theirs["transformer.wte.weight"], atol=1e-3, rtol=0)
    assert ours.keys() == theirs.keys()


def test_full_disk_stops_every_rank_and_leaves_the_last_checkpoint(two_ranks, finished_run, copy):
    settings = ("train.zero_stage=2", "train.max_steps=62")
    two_ranks.train(copy)
    limits = two_ranks.leader.rlimit(resource.RLIMIT_FSIZE)
    two_ranks.leader.rlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(PanguDialogueError, match="step 62 could not be saved"):
            two_ranks.train(copy, *settings)
    finally:
        two_ranks.leader.rlimit(resource.RLIMIT_FSIZE, limits)
    assert "Resuming after step 60" in two_ranks.train(copy, *settings).said


def test_full_disk_under_the_logs_or_the_cache_names_the_folder(one_rank, copy, new_run, write):
    one_rank.train(copy)
    with (copy.path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 60}\n' * 50_000)
    prose, cache = write("prose.jsonl", [{"text": "天地玄黄" * 100}] * 500), os.environ["HF_DATASETS_CACHE"]
    limits = one_rank.leader.rlimit(resource.RLIMIT_FSIZE)
    one_rank.leader.rlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(PanguDialogueError, match=f"{copy.path}: there is no room .* resumes"):
            one_rank.train(copy, "train.max_steps=61")
        with pytest.raises(PanguDialogueError, match=f"{cache}: there is no room .* HF_DATASETS_CACHE"):
            one_rank.train(new_run(), f"init_from={copy.path}", f"data.train={prose}")
    finally:
        one_rank.leader.rlimit(resource.RLIMIT_FSIZE, limits)


def test_warning_about_the_data_is_given_once_however_many_ranks(two_ranks, run, write):
    chats = [
        {"messages": [{"role": "user", "content": f"第{index}问"}, {"role": "assistant", "content": "好"}]}
        for index in range(20)
    ]
    chats[0]["messages"].append({"role": "tool", "content": "晴"})
    two_ranks.train(run, f"data.train={write('chats.jsonl', chats)}", "train.max_steps=1")
    assert run.said.count("left out 1 of 20 records") == 1


def test_changed_model_is_refused_once_however_many_ranks(copy):
    before = (copy.path / "config.yaml").read_text()
    message = copy.launch("model.layers=3", ranks=2, status=2).said
    assert message.count("Error:") == 1 and "model.layers=2" in message
    assert (copy.path / "config.yaml").read_text() == before


def test_starting_model_that_has_changed_is_refused(one_rank, copy, new_run):
    settings = (f"init_from={copy.path}", "lora.rank=2")
    later = one_rank.train(new_run(), *settings, "train.max_steps=1")
    one_rank.train(copy, "train.max_steps=61")
    with pytest.raises(PanguDialogueError, match="another starting model"):
        one_rank.train(later, *settings, "train.max_steps=2")


def test_finished_run_is_left_as_it_is(one_rank, copy):
    before = {name: (copy.path / name).read_text() for name in ("config.yaml", "events.jsonl", "run.json")}
    assert "already finished" in one_rank.train(copy, "train.zero_stage=1", "checkpoint.keep=5").said
    assert {name: (copy.path / name).read_text() for name in before} == before


@pytest.mark.parametrize(
    ("change", "also"), [("train.learning_rate=0.5", []), ("train.warmup_steps=9", ["train.max_epochs=1000"])]
)
def test_finished_run_refuses_to_pass_for_one_with_other_settings(one_rank, copy, change, also):
    with pytest.raises(PanguDialogueError, match=f"has finished with .* so {change} would change nothing"):
        one_rank.train(copy, change, *also)


def test_attempt_to_go_further_that_saved_nothing_does_not_count_as_the_models_training(one_rank, copy):
    with pytest.raises(PanguDialogueError, match="diverged"):
        one_rank.train(copy, "train.max_steps=69", "train.learning_rate=1e30")
    with pytest.raises(PanguDialogueError, match=r"finished with train\.learning_rate=0\.01"):
        one_rank.train(copy, "train.learning_rate=1e30")
    assert "already finished" in one_rank.train(copy).said


def test_resumed_run_says_and_records_from_which_step_a_setting_has_changed(one_rank, copy):
    lose_the_end(copy)
    assert (
        "train.learning_rate was 0.01, and is 0.02 from step 51"
        in one_rank.train(copy, "train.learning_rate=0.02").said
    )
    change = {"key": "train.learning_rate", "old": 0.01, "new": 0.02}
    (event,) = [each for each in copy.lines("events") if each["kind"] == "change"]
    assert (change | {"step": 51}).items() <= event.items()

    one_rank.train(copy, "train.learning_rate=0.02", "train.max_steps=61")
    extended = {"key": "train.max_steps", "old": 60, "new": 61, "from_step": 61}
    assert read_lineage(str(copy.path / "model"))[-1]["changes"] == [change | {"from_step": 51}, extended]


@pytest.mark.parametrize("name", ["README.md", "ranked.json", "model-best.safetensors", "notes.txt"])
def test_training_further_deletes_nothing_that_was_put_in_the_model_folder(one_rank, copy, name):
    (own := copy.path / "model" / name).write_text("mine")
    with pytest.raises(PanguDialogueError, match=f"{name} was .*--overwrite"):
        one_rank.train(copy, "train.max_steps=61")
    assert own.read_text() == "mine" and len(copy.losses()) == 60
    assert len(one_rank.train(copy, "train.max_steps=61", overwrite=True).losses()) == 61


def test_model_folder_holds_no_path_and_its_data_is_found_from_the_run(one_rank, finished_run, run, write, tmp_path):
    data = write("客户/chats.jsonl", [[f"第{index}问", f"第{index}答"] for index in range(20)])
    one_rank.train(run, f"init_from={finished_run.path}", f"data.train={data}", "train.max_steps=1")
    for file in (run.path / "model").iterdir():
        for path in (data.parent, finished_run.path.parent, run.path.parent, STARTER_CORPUS):
            assert str(path).encode() not in file.read_bytes(), file
    paths = [stage["data"][0]["path"] for stage in read_lineage(str(run.path / "model"))]
    assert paths == [str(STARTER_CORPUS), str(data)]
    shared = shutil.copytree(run.path / "model", tmp_path / "shared")
    assert [sorted(stage["data"][0].keys() & {"name", "path"}) for stage in read_lineage(str(shared))] == [["name"]] * 2


def test_ending_the_train_command_saves_and_ends_its_ranks(run):
    arguments = run.arguments("train.max_steps=100000", "checkpoint.every_steps=100000", "train.zero_stage=3")
    with psutil.Popen([sys.executable, "-m", "pangu_dialogue", "train", "--ranks=2", *arguments]) as job:
        while not run.losses():
            assert job.poll() is None
            time.sleep(0.1)
        descendants = job.children(recursive=True)
        job.terminate()
    assert len(descendants) >= 4
    assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in descendants)
    assert run.lines("events")[-1]["kind"] == "stop"
    assert steps_saved(run) == [len(run.losses())]
