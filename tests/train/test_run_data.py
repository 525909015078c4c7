import pytest

from pangu_dialogue.errors import CorpusError
from pangu_dialogue.model.chat_format import ChatFormat
from pangu_dialogue.train.ranks import Rank
from pangu_dialogue.train.run_config import load_run_config
from pangu_dialogue.train.run_data import DataPlan, RunData


@pytest.fixture
def data_of(tokenizer, tmp_path):
    def data_of(path, context=64):
        config = load_run_config("tiny", [f"data.train={path}", f"data.cache_dir={tmp_path / 'cache'}"])
        return RunData(DataPlan.of(config.data), ChatFormat(tokenizer, context), config, Rank(0, 1, 1))

    return data_of


def text_of(tokenizer, micro_batches):
    return "".join(tokenizer.decode(rows.ids.flatten().tolist()) for rows in micro_batches)


def test_cache_follows_the_content_and_not_the_path(data_of, write, tmp_path):
    def cached_tables():
        return len(list((tmp_path / "cache").rglob("*.arrow")))

    data_of(write("a.jsonl", [["你好", "你好呀"]]))
    data_of(write("moved.jsonl", [["你好", "你好呀"]]))
    assert cached_tables() == 1
    data_of(write("a.jsonl", [["你好", "你好啊"]]))
    data_of(tmp_path / "a.jsonl", context=32)
    assert cached_tables() == 3


def test_without_a_train_split_dev_is_trained_on_and_test_never(data_of, write, tokenizer, tmp_path):
    write("corpus/dev.jsonl", [[f"第{index}句", "开发"] for index in range(100)])
    write("corpus/test.jsonl", [["考试", "考试"]])
    data = data_of(tmp_path / "corpus")
    batches = data.training_batches(0)
    trained = "".join(text_of(tokenizer, next(batches)) for _ in range(3))
    validated = text_of(tokenizer, data.validation_batches())
    assert "开发" in validated and "考试" not in trained + validated
    assert all((f"第{index}句" in trained) != (f"第{index}句" in validated) for index in range(100))


@pytest.mark.parametrize(
    ("name", "records", "cause"),
    [("corpus/test.jsonl", [["你好", "你好呀"]], "only a test split"), ("corpus/a.jsonl", [["你好"]], "two turns")],
)
def test_nothing_to_train_on_is_explained(data_of, write, name, records, cause):
    with pytest.raises(CorpusError, match=cause):
        data_of(write(name, records).parent)
