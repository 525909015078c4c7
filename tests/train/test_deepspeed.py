"""Runs on real DeepSpeed ranks: what they learn, log and leave behind."""

import math
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pangu_dialogue import Chatbot, PanguDialogueError
from pangu_dialogue.model.io.lineage import read_lineage
from pangu_dialogue.train.launcher.launch import MAIN_SCRIPT
from pangu_dialogue.train.launcher.placement import Placement


def test_run_learns_and_leaves_a_model_that_talks(finished_run):
    run = finished_run
    assert run.losses("step") == list(range(1, 61))
    assert run.losses()[-1] < run.losses()[0] - 1
    halfway, final = run.losses("valid_loss")
    assert final < halfway
    assert [event["kind"] for event in run.lines("events")] == ["start", "finish"]
    assert sorted(path.name for path in (run.path / "checkpoints").iterdir()) == ["step-0000050", "step-0000060"]
    assert len(EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")) == 60
    assert (run.path / "losses.png").read_bytes().startswith(b"\x89PNG")
    assert Chatbot.load(run.path).reply(["你好"], decoding="greedy")


def test_run_tells_its_size_its_speed_and_what_it_would_reply(finished_run):
    assert "60 steps of 320 tokens" in finished_run.said and "GiB of memory" in finished_run.said
    assert all(line["tokens_per_s"] > 0 and line["mfu"] > 0 for line in finished_run.lines("metrics"))
    samples, chatbot = finished_run.lines("samples"), Chatbot.load(finished_run.path)
    assert [sample["step"] for sample in samples] == [30] * 3 + [60] * 3
    for sample in samples[3:]:
        reply = chatbot.reply(sample["context"].split("<sep>")[:-1], decoding="greedy")
        assert sample["reply"] and reply.startswith(sample["reply"]) and sample["reply"] in finished_run.said


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_two_ranks_with_uneven_accumulation_follow_the_curve_of_one(one_rank, two_ranks, new_run, stage):
    short = ("train.max_steps=8", "train.sample_replies=2")
    alone = one_rank.train(new_run(), *short)
    shared = two_ranks.train(new_run(), *short, f"train.zero_stage={stage}", "train.micro_batch_tokens=64")
    for key in ("loss", "valid_loss"):
        assert shared.losses(key) == pytest.approx(alone.losses(key), abs=1e-4)
    assert [bool(sample["reply"]) for sample in alone.lines("samples")] == [True, True]
    assert shared.lines("samples") == alone.lines("samples")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_the_fp32_curve(one_rank, new_run, precision):
    full, half = (
        one_rank.train(new_run(), "train.max_steps=10", f"train.precision={name}", "train.micro_batch_tokens=128")
        for name in ("fp32", precision)
    )
    assert half.losses() == pytest.approx(full.losses(), abs=0.1)
    assert half.weights()["transformer.wte.weight"].dtype == {"bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def test_activation_checkpointing_recomputes_each_block_with_the_same_dropout(measure_steps):
    small = ["model.width=32", "model.layers=2", "model.vocab_size=512", "model.dropout=0.3"]
    kept, recomputed = measure_steps(small, [*small, "train.activation_checkpointing=true"])
    assert recomputed["block_calls"] == 2 * kept["block_calls"] > 0
    assert recomputed["losses"] == pytest.approx(kept["losses"], abs=1e-5)


def test_new_run_builds_on_an_earlier_model(one_rank, finished_run, run):
    one_rank.train(run, f"init_from={finished_run.path}", "train.max_steps=2", "model.width=64")
    assert run.lines("events")[0]["valid_loss"] == pytest.approx(finished_run.losses("valid_loss")[-1], abs=1e-5)
    assert run.losses("learning_rate") == pytest.approx([0.002, 0.004])
    assert [stage["steps"] for stage in read_lineage(str(run.path / "model"))] == [60, 2]


@pytest.mark.parametrize("stage", [0, 3])
def test_lora_changes_only_its_targets_and_exports_what_it_validated(one_rank, two_ranks, finished_run, new_run, stage):
    lora = ("lora.rank=2", "lora.targets=[q_proj,c_fc]", "train.max_steps=8", "train.sample_replies=0")
    run = two_ranks.train(new_run(), f"init_from={finished_run.path}", *lora, f"train.zero_stage={stage}")
    before, after = finished_run.weights(), run.weights()
    assert before.keys() == after.keys()
    changes = {name: after[name] - before[name] for name in before if not torch.equal(before[name], after[name])}
    assert set(changes) == {name for name in before if name.endswith(("q_proj.weight", "c_fc.weight"))}
    assert {int(torch.linalg.matrix_rank(change, rtol=1e-3)) for change in changes.values()} == {2}
    merged = one_rank.train(new_run(), f"init_from={run.path}", "train.max_steps=1")
    assert merged.lines("events")[0]["valid_loss"] == pytest.approx(run.losses("valid_loss")[-1], abs=1e-5)


@pytest.mark.parametrize(
    ("model", "settings"),
    [("openai-community/gpt2", ["train.learning_rate=1e-4"]), ("HuggingFaceTB/SmolLM2-135M-Instruct", ["lora.rank=4"])],
)
def test_hub_model_learns_with_its_own_tokenizer(one_rank, run, on_hub, write, model, settings):
    data = write("data.jsonl", [["What is the password?", "It is blue otter."]])
    valid = write("valid.jsonl", [["What is the password, then?", "It is blue otter."]])
    few = ("train.max_steps=3", "train.warmup_steps=1", "train.batch_tokens=64", "train.sample_replies=1")
    inputs = (f"init_from={on_hub(model)}", f"data.train={data}", f"data.valid={valid}")
    one_rank.train(run, *inputs, *few, "train.learning_rate=1e-3", *settings)
    assert "one example a row" not in run.said
    assert run.losses("valid_loss")[-1] < run.lines("events")[0]["valid_loss"] - 0.5
    chatbot = Chatbot.load(run.path)
    assert "pangu_alpha" not in (run.path / "model/config.json").read_text()
    assert chatbot.reply(["What is the password, then?"], decoding="greedy").startswith(
        run.lines("samples")[0]["reply"]
    )


def test_model_that_cannot_be_packed_trains_on_an_example_a_row(two_ranks, run, tokenizer, tmp_path):
    from transformers import MambaConfig, MambaForCausalLM

    MambaForCausalLM(MambaConfig(vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1)).save_pretrained(
        tmp_path
    )
    tokenizer.save_pretrained(tmp_path)
    two_ranks.train(run, f"init_from={tmp_path}", "train.max_steps=8", "train.micro_batch_tokens=64")
    assert "one example a row" in run.said
    assert math.isfinite(run.losses()[-1]) and run.losses("valid_loss")[-1] < run.lines("events")[0]["valid_loss"]


def test_run_that_cannot_fit_is_refused_before_it_takes_the_memory(two_ranks, run):
    with pytest.raises(PanguDialogueError, match=r"needs about [\d.]+ GiB of host memory.*smaller model"):
        two_ranks.train(run, "model.width=32768", "model.layers=100")


def test_diverged_weights_are_not_saved(one_rank, run):
    with pytest.raises(PanguDialogueError, match="diverged"):
        one_rank.train(run, "train.learning_rate=1e30", "checkpoint.every_steps=1", "train.warmup_steps=1")
    assert not list(run.path.glob("checkpoints/step-*"))


def test_ranks_take_the_gpus_that_are_visible(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,6")
    placement = Placement.of(2, None)
    assert placement.launcher_options() == ["--include=localhost:3,5"]
    assert placement.without({placement.slots[0]}).launcher_options() == ["--include=localhost:5"]
    with pytest.raises(PanguDialogueError, match="only 3 GPUs"):
        Placement.of(4, None)


def test_script_without_the_launcher_says_how_to_start_it(tmp_path):
    job = subprocess.run([sys.executable, MAIN_SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert job.returncode == 2 and "deepspeed train/main.py" in job.stderr


PROBE = """
from deepspeed.comm import comm
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.train.backend.engine import TrainingEngine
from pangu_dialogue.train.backend.process_group import joined_job
from pangu_dialogue.train.objectives.language_modelling import PaddedLanguageModelling
from pangu_dialogue.train.backend.ranks import Rank
from pangu_dialogue.train.config import TrainConfig

with joined_job(Rank(0, 1, 1)) as job:
    network = PanguAlphaForCausalLM(PanguAlphaConfig(hidden_size=32, num_hidden_layers=1, vocab_size=8))
    engine = TrainingEngine(PaddedLanguageModelling(network), TrainConfig(), 1, job)
    engine.set_timeout(7)
    assert comm.cdb.shm_comm_op is None
    assert engine.deepspeed.data_parallel_group._get_backend(job.device).options._timeout.total_seconds() == 7
"""


def test_private_switches_still_take_effect(run_as_rank):
    run_as_rank("-c", PROBE)


CUSTOM_OBJECTIVE = """
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.tokenization.chat_format import Example
from pangu_dialogue.train.backend.engine import TrainingEngine
from pangu_dialogue.train.backend.objective import Objective
from pangu_dialogue.train.backend.process_group import joined_job
from pangu_dialogue.train.backend.ranks import Rank
from pangu_dialogue.train.config import TrainConfig
from pangu_dialogue.train.data.batches import MicroBatch

class TwoPerExample(Objective):
    def forward(self, batch):
        weight = self.network.get_input_embeddings().weight[0, 0]
        return (2 + weight - weight.detach()) * self.count_terms(batch)

    def count_terms(self, batch):
        return len(batch.examples) if batch.supervised_tokens else 0

with joined_job(Rank(0, 1, 1)) as job:
    network = PanguAlphaForCausalLM(PanguAlphaConfig(hidden_size=32, num_hidden_layers=1, vocab_size=8))
    engine = TrainingEngine(TwoPerExample(network), TrainConfig(), 2, job)
    batches = [MicroBatch([Example([1] * 6, [False] + [True] * 5)] * count) for count in (1, 3)]
    result = engine.forward_backward(batches)
    assert abs(result.loss - 2) < 1e-6 and result.tokens == 20
    assert network.get_input_embeddings().weight.grad[0, 0] == 1
    assert abs(engine.mean_loss(batches) - 2) < 1e-6
"""


def test_objective_decides_what_the_loss_is_a_mean_over(run_as_rank):
    run_as_rank("-c", CUSTOM_OBJECTIVE)
