import json
import resource
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from pangu_dialogue import Chatbot, DecodingOptions, PanguDialogueError
from pangu_dialogue.decoding import PRESETS
from pangu_dialogue.model.io.folder import save_model


@pytest.fixture
def copy(model_folder, tmp_path):
    return shutil.copytree(model_folder, tmp_path / "copy")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_transformers_alone_gives_the_same_reply(model_folder, chatbot):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_folder), AutoTokenizer.from_pretrained(model_folder)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "你好"}], return_tensors="pt")
    # The two draw their samples differently, so the saved settings are compared with the sampling switched off.
    assert (model.generation_config.do_sample, model.generation_config.top_p) == (True, PRESETS["chat"].top_p)
    ids = model.generate(**prompt, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(ids, skip_special_tokens=True) == chatbot.reply(
        ["你好"], decoding=PRESETS["chat"].but(temperature=0)
    )


def test_hub_model_loads_by_its_id(on_hub):
    reply = Chatbot.load(on_hub("HuggingFaceTB/SmolLM2-135M-Instruct")).reply(
        ["What is the capital of France?"], decoding=DecodingOptions(max_tokens=10)
    )
    assert "Paris" in reply


def test_weights_are_as_readable_as_the_other_files(model_folder):
    assert len({path.stat().st_mode for path in model_folder.iterdir()}) == 1


def test_full_disk_under_the_weights_names_the_folder(model_folder, chatbot, tmp_path):
    network, limits = AutoModelForCausalLM.from_pretrained(model_folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((model_folder / "model.safetensors").stat().st_size // 2, limits[1]))
    try:
        with pytest.raises(PanguDialogueError, match="saved: there is no room"):
            save_model(network, chatbot.chat_format, [], tmp_path / "saved")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_missing_tensor_is_an_error_not_random_weights(copy):
    weights = load_file(copy / "model.safetensors")
    del weights["transformer.wqe.weight"]
    save_file(weights, copy / "model.safetensors")
    with pytest.raises(PanguDialogueError, match=r"lack transformer\.wqe\.weight"):
        Chatbot.load(copy)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"num_hidden_layers": 3}, "lack"), ({"num_hidden_layers": 1}, "no place"), ({"hidden_size": 64}, "wrong shape")],
)
def test_config_that_disagrees_with_the_weights_is_an_error(copy, change, cause):
    edit_json(copy / "config.json", **change)
    with pytest.raises(PanguDialogueError, match=cause):
        Chatbot.load(copy)


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.model", "config.json", "tokenizer_config.json"])
def test_file_cut_short_is_one_clear_error(copy, cli, name):
    content = (copy / name).read_bytes()
    (copy / name).write_bytes(content[: len(content) // 2])
    cli("chat", copy).fails_with(copy, "does not load")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.model"])
def test_missing_file_is_one_clear_error(copy, cli, name):
    (copy / name).unlink()
    cli("chat", copy).fails_with(copy, "does not load")


def test_code_in_a_folder_is_never_run(copy, tmp_path):
    (copy / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(copy / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    with pytest.raises(PanguDialogueError):
        Chatbot.load(copy)
    assert not (tmp_path / "ran").exists()


def test_folder_from_a_later_release_is_refused(copy):
    edit_json(copy / "pangu_dialogue.json", format_version=99)
    with pytest.raises(PanguDialogueError, match="Upgrade"):
        Chatbot.load(copy)


def test_places_without_a_model_are_explained(cli, tmp_path, write):
    cli("chat", tmp_path).fails_with(tmp_path, "no model here")
    cli("serve", tmp_path / "typo", "--port", 0).fails_with("no such folder")
    cli("chat", write("run/config.yaml", "").parent).fails_with("has not finished")
