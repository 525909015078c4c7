from functools import partial

import pytest
from transformers import Gemma3Config

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.model.tokenization.training import train_tokenizer
from pangu_dialogue.train.backend.lora import add_adapters
from pangu_dialogue.train.backend.memory import ModelSize
from pangu_dialogue.train.data.plan import DataPlan
from pangu_dialogue.train.recipes import load_run_config
from pangu_dialogue.train.run.folder import RunFolder
from pangu_dialogue.train.run.identity import identity_of
from pangu_dialogue.train.starting_point import StartingPoint, given_tokenizer


def test_earlier_model_refuses_a_tokenizer_that_is_not_its_own(model_folder, tmp_path):
    train_tokenizer([Conversation.from_turns(["别的", "词表"])], tmp_path / "other", 512)
    with pytest.raises(ConfigError, match="another vocabulary"):
        given_tokenizer(load_run_config("tiny", [f"init_from={model_folder}", f"tokenizer.path={tmp_path / 'other'}"]))


@pytest.mark.parametrize(("changed", "cause"), [("tokenizer", "another tokenizer"), ("data", "other data")])
def test_files_that_changed_under_the_same_path_cannot_be_resumed_with(write, tmp_path, changed, cause):
    config = load_run_config("tiny", [f"tokenizer.path={tmp_path / 'tokenizer'}", f"data.train={tmp_path / 'a.jsonl'}"])
    run = RunFolder(tmp_path / "run")

    def claim(tokenizer="你好", data="你好"):
        train_tokenizer([Conversation.from_turns([tokenizer])], tmp_path / "tokenizer", 512)
        write("a.jsonl", [["在吗", data]])
        identity = partial(identity_of, config, DataPlan.of(config.data), given_tokenizer(config))
        run.claim(identity(), partial(identity, version_1_hashes=True))

    claim()
    (run.checkpoints / "step-0000001").mkdir(parents=True)
    claim()
    with pytest.raises(ConfigError, match=cause):
        claim(**{changed: "再见"})


def test_misspelt_lora_target_is_refused_beside_a_right_one(model_folder):
    config = load_run_config("tiny", [f"init_from={model_folder}", "lora.rank=2", "lora.targets=[q_proj,vproj]"])
    with pytest.raises(ConfigError, match=r"no linear layer vproj.*v_proj"):
        add_adapters(StartingPoint(config, given_tokenizer(config)).meta_network, config.lora)


def test_model_whose_text_settings_lie_in_a_section_can_be_started_from(tokenizer, tmp_path):
    text = {"vocab_size": len(tokenizer), "max_position_embeddings": 48, "num_hidden_layers": 1}
    Gemma3Config(text_config=text, vision_config={"num_hidden_layers": 1}).save_pretrained(tmp_path)
    start = StartingPoint(load_run_config("tiny", [f"init_from={tmp_path}"]), tokenizer)
    assert start.chat_format.context_tokens == 48 and ModelSize.of(start.meta_network).vocab == len(tokenizer)


def test_kill_during_the_first_write_does_not_spoil_the_folder(write):
    run = RunFolder(write("run/.run.json.partial", "{").parent)
    run.claim({}, dict)
    assert [path.name for path in run.path.iterdir()] == ["run.json"]
