import math
from collections import Counter
from itertools import compress, islice

import datasets
import pytest

from pangu_dialogue.errors import ConfigError, CorpusError
from pangu_dialogue.model.tokenization.chat_format import ChatFormat
from pangu_dialogue.train.data.batches import BatchLoader
from pangu_dialogue.train.data.mixing import TokenizedData
from pangu_dialogue.train.data.packing import Position
from pangu_dialogue.train.data.plan import DataPlan
from pangu_dialogue.train.recipes import load_run_config

LOADER = BatchLoader(load_run_config("tiny"), 64, rank=0, ranks=1)


def plan_of(path, *overrides, lineage=()):
    return DataPlan.of(load_run_config("tiny", [f"data.train={path}", *overrides]).data, lineage)


@pytest.fixture
def data_of(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def data_of(path, *overrides, context=64, lineage=()):
        config = load_run_config("tiny", [f"data.train={path}", *overrides])
        return TokenizedData(plan_of(path, *overrides, lineage=lineage), ChatFormat(tokenizer, context), config)

    return data_of


def text_of(tokenizer, micro_batches):
    return "".join(tokenizer.decode(example.ids) for batch in micro_batches for example in batch.examples)


def test_cache_follows_the_content_and_not_the_path(data_of, write, tmp_path):
    def cached_tables():
        return len(list((tmp_path / "cache").rglob("*.arrow")))

    data_of(write("a.jsonl", [["你好", "你好呀"]]))
    data_of(write("moved.jsonl", [["你好", "你好呀"]]))
    assert cached_tables() == 1
    data_of(write("a.jsonl", [["你好", "你好啊"]]))
    data_of(tmp_path / "a.jsonl", context=32)
    data_of(tmp_path / "a.jsonl", "data.loss_turns=last")
    assert cached_tables() == 4


def test_without_a_train_split_dev_is_trained_on_and_test_never(data_of, write, tokenizer, tmp_path):
    write("corpus/dev.jsonl", [[f"第{index}句", "开发"] for index in range(100)])
    write("corpus/test.jsonl", [["考试", "考试"]])
    data = data_of(tmp_path / "corpus")
    batches = LOADER.training(data.train, Position())
    trained = "".join(text_of(tokenizer, next(batches).micro_batches) for _ in range(3))
    validated = text_of(tokenizer, LOADER.validation(data.valid))
    assert "开发" in validated and "考试" not in trained + validated
    assert all((f"第{index}句" in trained) != (f"第{index}句" in validated) for index in range(100))


@pytest.mark.parametrize(
    ("name", "records", "cause"),
    [
        ("corpus/test.jsonl", [["你好", "你好呀"]], "only a test split"),
        ("corpus/a.jsonl", [["你好"]], "a turn and a reply"),
    ],
)
def test_nothing_to_train_on_is_explained(data_of, write, name, records, cause):
    with pytest.raises(CorpusError, match=cause):
        data_of(write(name, records).parent)


@pytest.fixture
def lineage(write):
    sizes = {"甲": 2000, "乙": 50}
    paths = [write(f"{mark}.jsonl", [[f"{index}号", mark] for index in range(size)]) for mark, size in sizes.items()]
    return [plan_of(path, "data.holdout=0.2").new.to_json() for path in paths]


def test_earlier_stages_share_the_replay_evenly_and_keep_what_they_held_out(data_of, lineage, write, tokenizer):
    new = write("new.jsonl", [[f"{index}号", "丙"] for index in range(600)])
    data = data_of(new, "data.replay_share=0.3", "data.holdout=0", lineage=lineage)
    batches = LOADER.training(data.train, Position())
    examples = [example for _ in range(40) for batch in next(batches).micro_batches for example in batch.examples]
    tokens = {
        mark: sum(len(example.ids) for example in examples if mark in tokenizer.decode(example.ids))
        for mark in "甲乙丙"
    }
    assert [count / sum(tokens.values()) for count in tokens.values()] == pytest.approx([0.15, 0.15, 0.7], abs=0.015)
    for mix in data.earlier_valid.values():
        held_out = [example for batch in LOADER.validation(mix) for example in batch.examples]
        assert len(held_out) > 5 and not {tuple(example.ids) for example in held_out} & {
            tuple(example.ids) for example in examples
        }
    assert list(data.earlier_valid) == ["甲", "乙"]


def test_earlier_data_that_is_gone_or_changed_is_a_warning_unless_it_is_to_be_replayed(lineage, write, tmp_path):
    new = write("new.jsonl", [["你好", "你好呀"]])
    write("甲.jsonl", [["换了", "换了"]])
    (tmp_path / "乙.jsonl").rename(tmp_path / "moved.jsonl")
    plan = plan_of(new, lineage=lineage)
    assert plan.earlier == [] and sum(line.startswith("Warning") for line in plan.describe()) == 2
    with pytest.raises(ConfigError, match=r"has changed.*data\.earlier"):
        plan_of(new, "data.replay_share=0.1", lineage=lineage)
    assert plan_of(new, "data.replay_share=0.1", f"data.earlier={tmp_path / 'moved.jsonl'}", lineage=lineage).replayed
    with pytest.raises(ConfigError, match="no earlier data"):
        plan_of(new, "data.replay_share=0.1")


def test_data_named_for_both_training_and_validation_is_split(data_of, write):
    path = write("a.jsonl", [[f"{index}号", "好"] for index in range(500)])
    data = data_of(path, f"data.valid={path}")
    (trained,), (validated,) = data.train.corpora, data.valid.corpora
    assert sorted([*trained.indices, *validated.indices]) == list(range(500))


def test_moved_earlier_data_keeps_its_own_holdout(lineage, write, tmp_path):
    moved = (tmp_path / "甲.jsonl").rename(tmp_path / "moved.jsonl")
    plan = plan_of(write("new.jsonl", [["你好", "好"]]), f"data.earlier={moved}", "data.holdout=0.4", lineage=lineage)
    assert plan.earlier[0].train[0].holdout == 0.2


def learned(data, tokenizer):
    examples = [example for corpus in data.train.corpora for example in corpus.examples(range(len(corpus.indices)))]
    return {tokenizer.decode(list(compress(example.ids, example.supervised))) for example in examples}


def test_only_the_assistant_is_learned_by_default_in_every_auxiliary_task(data_of, write, tokenizer):
    def chat(index):
        said = [("user", f"在吗{index}"), ("user", "多少钱"), ("assistant", f"{index}元"), ("user", "我要投诉")]
        return {"messages": [{"role": role, "content": text} for role, text in said], "knowledge": [f"{index}元"]}

    path = write("chats.jsonl", [chat(index) for index in range(30)])
    texts = learned(data_of(path, "data.knowledge_share=0.2", "data.holdout=0"), tokenizer)
    assert texts == {f"{index}元<sep>" for index in range(30)}


def test_validation_takes_no_answer_that_recurs_or_is_train_only(data_of, write, tokenizer):
    once = [{"turns": ["问", f"一次{index}"]} for index in range(30)]
    twice = [{"turns": ["问", f"两次{index}"]} for index in range(30)] * 2
    faq = [{"turns": ["问", f"必学{index}"], "train_only": True} for index in range(30)]
    texts = learned(data_of(write("chats.jsonl", once + twice + faq), "data.holdout=0.4"), tokenizer)
    kinds = Counter(text[:2] for text in texts)
    assert kinds["两次"] == kinds["必学"] == 30 and 10 < kinds["一次"] < 25


@pytest.mark.parametrize("dialogues", [3, 40, 200])
@pytest.mark.parametrize("epochs", [1, 2.5, 3])
def test_no_example_is_seen_more_often_than_max_epochs(data_of, write, starter_dialogues, dialogues, epochs):
    data = data_of(
        write("few.jsonl", [dialogue.turns[:2] for dialogue in starter_dialogues[:dialogues]]), "data.holdout=0"
    )
    batches = BatchLoader(load_run_config("tiny", [f"train.max_epochs={epochs}"]), 64, rank=0, ranks=1)
    steps = islice(batches.training(data.train, Position()), math.ceil(epochs * batches.steps_per_epoch(data.train)))
    seen = Counter(tuple(example.ids) for step in steps for batch in step.micro_batches for example in batch.examples)
    assert len(seen) > 0.9 * dialogues and max(seen.values()) <= math.ceil(epochs)
    assert 0.75 * epochs * dialogues <= seen.total() <= epochs * dialogues


def test_dialogues_that_outgrow_the_context_are_counted(data_of, write):
    records = [["你好", "你好呀"], ["你好", "很长" * 200], ["吃了吗", "吃了"] * 30, {"text": "很长" * 200}]
    records = [record if isinstance(record, dict) else {"turns": record} for record in records]
    assert data_of(write("a.jsonl", records), "data.holdout=0").new.corpora[0].cut_dialogues == 2


def test_whole_dialogues_have_loss_on_the_first_turn_but_not_on_the_system_prompt(data_of, write, tokenizer):
    path = write("a.jsonl", [{"system": "你是猫", "turns": ["今天吃鱼吗", "吃"]}])
    [example] = data_of(path, "data.loss_turns=whole").new.corpora[0].examples([0])
    assert tokenizer.decode(list(compress(example.ids, example.supervised))) == "今天吃鱼吗<sep>吃<sep>"
