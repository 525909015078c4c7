"""Which names mean a split, and which only hold the word."""

import io
import json
import os
import zipfile

import pytest

from pangu_dialogue.data_pipeline.readers.inputs import Input

PAIR = [["你好", "你好呀"]]


@pytest.fixture
def splits(write, tmp_path, capfd):
    """The split of each of these files in one folder, and what was said about them."""

    def splits(*names):
        paths = [write(f"in/{name}", PAIR) for name in names]
        found = {file.source.path: file.source.split for file in Input(tmp_path / "in").files}
        return [found[path] for path in paths], capfd.readouterr().err

    return splits


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("test", "LCCC-base_test.json test_split.csv chats_test.jsonl test_chats.jsonl test-00000-of-00001.parquet"),
        ("test", "测试集.jsonl 客服测试集2024.jsonl 測試集.txt 测试数据集.json testB.json Test_v2.txt test/a.jsonl"),
        ("test", "driving_testset.jsonl STC_test.json.gz testdata.jsonl 测试集_软件开发.jsonl"),
        ("valid", "dev.txt zh_dev_human.txt 4class_dev.tsv val.json devSet/x.jsonl 验证集/x.jsonl"),
        ("train", "stc_train.txt toy_train.txt 训练集.jsonl"),
        (None, "driving_test_chats.jsonl dev_team_chat.jsonl train_tickets.jsonl latest.jsonl"),
        (
            None,
            "血糖测试记录.jsonl 测试集群故障.jsonl 开发集团.jsonl 验证码.jsonl BloodTestChats/a.jsonl test_drive.txt",
        ),
    ],
)
def test_clear_names_need_no_word(splits, split, names):
    assert splits(*names.split()) == ([split] * len(names.split()), "")


@pytest.mark.parametrize(
    ("names", "expected", "said"),
    [
        (["zodiac_test.jsonl"], ["test"], "it is taken for one"),
        (["english_test_tips.jsonl"], [None], "it is not taken for one"),
        (["测试数据.jsonl"], [None], "it is not taken for one"),
        (["psych_test.jsonl"], [None], "it is not taken for one"),
        (["train.jsonl", "血糖测试.jsonl"], ["train", None], "it is not taken for one"),
        (["medical.jsonl", "medical_test.jsonl"], [None, "test"], "it is taken for one"),
        (["chats.jsonl", "test_hard.jsonl"], [None, "test"], "it is taken for one"),
        (["test_train_tickets.jsonl"], ["test"], "it is taken for one"),
        (["train.jsonl", "my_film_test_notes.jsonl"], ["train", "test"], "it is taken for one"),
        (["train.jsonl", "test_film.jsonl"], ["train", "test"], None),
        (["客服训练.jsonl", "客服测试.jsonl"], ["train", "test"], None),
        (["train.jsonl", "driving_test_chats.jsonl"], ["train", None], "it is not taken for one"),
        (["train.jsonl", "zodiac_test.jsonl"], ["train", "test"], None),
        (["psych_train.jsonl", "psych_test.jsonl"], ["train", "test"], None),
        (["train_film.jsonl", "test_film.jsonl"], ["train", "test"], None),
        (["客服训练数据.jsonl", "客服测试数据.jsonl"], ["train", "test"], None),
    ],
)
def test_doubtful_name_is_settled_by_its_neighbours_or_reported(splits, names, expected, said):
    found, messages = splits(*names)
    assert found == expected
    assert said in messages and names[-1] in messages if said else not messages


def test_file_given_alone_is_settled_only_by_its_twin(write):
    film = write("film_test_notes.jsonl", PAIR)
    write("train.jsonl", PAIR)
    assert Input(film).splits == {None}
    write("film_train_notes.jsonl", PAIR)
    assert Input(film).splits == {"test"}


def test_keys_name_splits_in_the_same_way(turns, write):
    corpus = write("a.json", json.dumps({"driving_test_chats": PAIR, "测试集": [["再见", "再会"]]}))
    assert (turns(corpus, "train"), turns(corpus, "test")) == (PAIR, [["再见", "再会"]])


@pytest.mark.parametrize(
    "name",
    ["测试集.jsonl".encode("gbk"), "测试集\\一.jsonl".encode("gbk"), "測試集.jsonl".encode("big5"), "测试集".encode()],
    ids=["gbk", "gbk_folder", "big5", "utf8_without_its_flag"],
)
def test_zip_names_in_the_encoding_of_the_system_that_packed_them(turns, write, name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("x" * len(name), json.dumps(PAIR))
    packed = write("data.zip", file.getvalue().replace(b"x" * len(name), name))
    assert (turns(packed, "train"), turns(packed, "test")) == ([], PAIR)


def test_gbk_names_that_were_unpacked_without_being_decoded(splits):
    raw = "测试集.jsonl".encode("gbk")
    assert splits(os.fsdecode(raw), raw.decode("cp437")) == (["test", "test"], "")
