from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from pangu_dialogue.data_pipeline.conversation import Conversation, Fact, Message
from pangu_dialogue.data_pipeline.records import to_json

texts = st.text('问答好a\n"', min_size=1, max_size=4)


@st.composite
def conversations(draw):
    messages = draw(
        st.lists(st.builds(Message, st.sampled_from(["user", "assistant"]), texts, st.none()), min_size=1, max_size=4)
    )
    facts = st.builds(Fact, texts, st.none() | texts, st.none() | texts, st.none() | st.integers(0, len(messages) - 1))
    return Conversation(
        messages,
        knowledge=draw(st.lists(facts, max_size=2)) or None,
        train_only=draw(st.booleans()),
        source="own",
        **{name: draw(st.none() | texts) for name in ("system", "domain", "id")},
    )


@settings(max_examples=12)
@given(st.lists(conversations(), min_size=1, max_size=5))
def test_export_reads_back_as_it_was(cli, read, write, tmp_path, dialogues):
    corpus = write("own.jsonl", list(map(to_json, dialogues)))
    assert cli("data", "export", corpus, "--out", tmp_path / "out").status == 0
    assert read(tmp_path / "out") == [replace(dialogue, source="out") for dialogue in dialogues]


def test_piece_of_equal_speakers_keeps_its_sides(cli, read, write, tmp_path):
    piece = Conversation.from_turns(["？？？", "请问有什么事", "我要投诉"]).piece(1, 3)
    cli("data", "export", write("own.jsonl", [to_json(piece)]), "--out", tmp_path / "out")
    assert read(tmp_path / "out")[0].messages == [("assistant", "请问有什么事", None), ("user", "我要投诉", None)]


def test_datasets_loads_fields_that_only_a_later_split_has(cli, write, tmp_path):
    from datasets import load_dataset

    write("own/train.jsonl", [["你好", "你好呀"]])
    write("own/valid.jsonl", [{"turns": ["几点开门", "九点"], "id": 7, "knowledge": ["九点开门"], "domain": "门店"}])
    cli("data", "export", tmp_path / "own", "--out", tmp_path / "out")
    (row,) = load_dataset(str(tmp_path / "out"), cache_dir=tmp_path / "cache")["valid"]
    assert (row["id"], row["domain"], row["knowledge"][0]["value"]) == ("7", "门店", "九点开门")
    assert row["messages"][1] == {"role": "assistant", "content": "九点"}


def test_export_neither_joins_nor_replaces_its_input(cli, write, tmp_path):
    corpus, out = write("in/own.jsonl", [["你好", "你好呀"]]).parent, tmp_path / "out"
    cli("data", "export", corpus, "--out", corpus / "out").fails_with("lies inside the input")
    assert cli("data", "export", corpus, "--out", out).status == 0
    cli("data", "export", out / "train.jsonl", "--out", out, "--overwrite").fails_with("would replace the input")
