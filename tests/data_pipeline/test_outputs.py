"""The report, the statistics and the export."""

import json

import pytest

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.export import as_messages

RECORDS = [
    {"turns": ["你好", "你好呀", "吃了吗"], "source": "chat"},
    {
        "turns": ["故宫在哪", "在北京"],
        "source": "travel",
        "roles": ["user", "assistant"],
        "system": "你是导游",
        "domain": "旅游",
        "knowledge": [{"subject": "故宫", "relation": "城市", "value": "北京", "turn": 1}, {"value": "故宫很大"}],
    },
    {"text": "春天来了。", "source": "chat"},
]


def test_stats_are_per_corpus(cli, write):
    counted = json.loads(cli("data", "stats", write("a.jsonl", RECORDS), "--json").out)
    assert counted["corpora"]["chat"] == {
        "dialogues": 1,
        "documents": 1,
        "turns": 3,
        "characters": 13,
        "turn_length": {"min": 2, "mean": 2.67, "max": 3},
        "turns_per_dialogue": {"min": 3, "mean": 3, "max": 3},
    }
    assert counted["total"]["turns_per_dialogue"] == {"min": 2, "mean": 2.5, "max": 3}
    assert "2/2.7/3" in cli("data", "stats", write("a.jsonl", RECORDS)).out


def test_clean_corpus_keeps_every_field_and_datasets_loads_it(clean, write, tmp_path):
    from datasets import load_dataset

    write("in/train.jsonl", RECORDS[:1])
    write("in/valid.jsonl", RECORDS[1:])
    cleaned = clean(tmp_path / "in")
    assert cleaned.records() + cleaned.records("valid") == RECORDS
    loaded = load_dataset(str(cleaned.folder), cache_dir=tmp_path / "cache")
    assert loaded["train"]["turns"] == [RECORDS[0]["turns"]]
    assert (loaded["valid"][0]["knowledge"][0], loaded["valid"][1]["text"]) == (
        RECORDS[1]["knowledge"][0],
        "春天来了。",
    )


def test_export_loads_in_datasets_and_reads_back(cli, clean, read, tmp_path):
    from datasets import load_dataset

    finished = cli("data", "export", clean(RECORDS).folder, "--out", tmp_path / "messages")
    assert "1 plain texts were left out" in finished.err
    loaded = load_dataset(str(tmp_path / "messages"), cache_dir=tmp_path / "cache")["train"]["messages"]
    assert [[message["role"] for message in messages] for messages in loaded] == [
        ["user", "assistant", "user"],
        ["system", "user", "assistant"],
    ]
    assert [(record.turns, record.system) for record in read(tmp_path / "messages")] == [
        (record["turns"], record.get("system")) for record in RECORDS[:2]
    ]


@pytest.mark.parametrize("roles", [["小王", "user", "小王"], ["assistant", "小李", "assistant"]])
def test_export_never_swaps_a_known_role(roles):
    messages = as_messages(Conversation.from_turns(["一", "二", "三"], roles))["messages"]
    assert [message["role"] for message in messages] == ["assistant", "user", "assistant"]


def test_report_shows_examples_as_text_and_without_personal_data(clean):
    cleaned = clean(
        [["<script>看这个", "打138\u200b00138000[泪]"], ["写信给a@example.com", "转发微博"]], "--rules", "social"
    )
    page = (cleaned.folder / "report.html").read_text()
    assert all(shown in page for shown in ("emoticon", "[泪]", "stock_reply", "Characters per turn"))
    assert "<script" not in page
    assert not any(secret in page + json.dumps(cleaned.report) for secret in ("00138000", "example.com"))


@pytest.mark.parametrize(
    ("out", "cause"), [("in", "replace the input"), ("in/clean", "inside the input"), ("", "input")]
)
def test_output_never_overlaps_the_input(cli, write, tmp_path, out, cause):
    corpus = write("in/a.jsonl", RECORDS)
    cli("data", "clean", corpus.parent, "--out", tmp_path / out).fails_with(cause)
    assert corpus.exists()
