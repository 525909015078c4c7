"""A result is replaced only by the same command, or with --overwrite."""

import pytest

from pangu_dialogue.model.chat.chatbot import Chatbot


@pytest.fixture
def command(request, endpoint, corpus, write):
    endpoint.owner, endpoint.models = "pangu-dialogue", ["only"]
    lines = [{"reference": f"回答{at}", "hypothesis": "回答"} for at in range(3)]
    return {
        "static": ("static", endpoint.url, corpus, "--samples=2"),
        "decoding": ("decoding", endpoint.url, corpus, "--samples=1"),
        "self-chat": ("self-chat", endpoint.url, "--samples=1"),
        "compare": ("compare", write("one.jsonl", lines), write("two.jsonl", lines)),
    }[request.param]


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        ("static", ["--seed=1", "--samples=3", "--protocol=eva", "--decoding=greedy", "--assistant-only"]),
        ("decoding", ["--seed=1", "--set=top_k=5", "--multi-reference"]),
        ("self-chat", ["--seed=1", "--samples=2", "--set=max_tokens=64"]),
        ("compare", ["--protocol=eva"]),
    ],
    indirect=["command"],
)
def test_other_settings_and_edits_are_refused_before_any_request(cli, endpoint, tmp_path, command, changes):
    arguments = ("eval", *command, "--out", tmp_path / "out")
    assert cli(*arguments).status == 0 and cli(*arguments).status == 0
    endpoint.requests.clear()
    for change in changes:
        cli(*arguments, change).fails_with("other inputs", "--overwrite")
    (tmp_path / "out/notes.txt").write_text("mine")
    cli(*arguments).fails_with("notes.txt was added")
    assert not endpoint.requests and cli(*arguments, changes[0], "--overwrite").status == 0


def test_other_data_or_another_model_is_refused_before_it_is_loaded(
    cli, output_of, endpoint, model_folder, corpus, write, tmp_path, monkeypatch
):
    output_of("static", endpoint.url, corpus)
    monkeypatch.setattr(Chatbot, "load", lambda *_, **__: pytest.fail("The model was loaded."))
    for model, data in ((model_folder, corpus), (endpoint.url, write("other.jsonl", [["早", "早呀"]]))):
        cli("eval", "static", model, data, "--out", tmp_path / "out").fails_with("other inputs")
