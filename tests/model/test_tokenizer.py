import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.records import STARTER_CORPUS
from pangu_dialogue.model.tokenization.chat_format import ChatFormat
from pangu_dialogue.model.tokenization.training import train_tokenizer

AWKWARD = [
    "<sep>",
    "<pad>",
    "<unk>",
    "<0x41>",
    "▁",
    "▅",
    " ",
    "  ",
    "\n",
    "\t",
    "\x00",
    "，",
    "？",
    "😀",
    "𠮷",
    "Ａ",
    "你好",
]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=4), max_size=12).map("".join)


@pytest.fixture(scope="module")
def loaded(model_folder):
    return AutoTokenizer.from_pretrained(model_folder)


@given(text=texts)
@example(text=" 👨‍👩‍👧 ，。！ﬁ①\u2028 ")
def test_any_text_comes_back_exactly_and_holds_no_special_token(loaded, text):
    ids = loaded(text)["input_ids"]
    assert loaded.decode(ids) == loaded.decode(ids, skip_special_tokens=True) == text
    assert not set(ids) & set(loaded.all_special_ids)
    assert ids == loaded.encode_text(text)


@given(text=texts)
def test_a_corpus_full_of_special_spellings_trains_a_lossless_tokenizer(trained_on_awkward_text, text):
    ids = trained_on_awkward_text.encode(text)
    assert trained_on_awkward_text.decode(ids, skip_special_tokens=True) == text


@pytest.fixture(scope="module")
def trained_on_awkward_text(tmp_path_factory):
    dialogues = [Conversation.from_turns(["".join(AWKWARD), *AWKWARD])] * 50
    return train_tokenizer(dialogues, tmp_path_factory.mktemp("awkward") / "tokenizer", 8000)


def test_more_characters_than_tokens_keeps_the_frequent_ones(tmp_path):
    rare = "".join(map(chr, range(0x5000, 0x6000)))
    small = train_tokenizer([Conversation.from_turns([rare, "你好" * 50])], tmp_path / "tokenizer", 512)
    assert len(small) <= 512
    assert len(small.encode("你")) == 1
    assert small.decode(small.encode(rare)) == rare


def test_exported_chat_template_gives_the_ids_of_the_chat_format(loaded):
    turns = ["你好<sep>", "你好呀", "吃饭了吗？"]
    messages = [{"role": "system", "content": "你很友好"}]
    messages += [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
    exported = loaded.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert exported == ChatFormat(loaded, 96).prompt(Conversation.from_turns(turns, system="你很友好")).ids


def test_command_trains_on_the_train_split_alone(cli, write, tmp_path):
    write("corpus/train.jsonl", [["你好", "你好呀"]])
    write("corpus/test.jsonl", [["鼎", "鼎鼎"]])
    assert cli("tokenizer", tmp_path / "corpus", "--out", tmp_path / "tokenizer").status == 0
    vocabulary = AutoTokenizer.from_pretrained(tmp_path / "tokenizer").get_vocab()
    assert "你" in vocabulary and "鼎" not in vocabulary


def test_too_small_a_vocabulary_is_refused(cli, tmp_path):
    cli("tokenizer", STARTER_CORPUS, "--out", tmp_path / "tokenizer", "--vocab-size", 100).fails_with("512 or more")
    assert not (tmp_path / "tokenizer").exists()
