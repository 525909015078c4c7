import random

from pangu_dialogue.data_pipeline.punctuating import punctuated


def test_only_the_endings_of_the_users_turns_change_and_a_question_stays_one():
    rng = random.Random(0)
    turns = ["下雨了", "带伞了吗？", "你去不去", "去。", "真的？", "真的！"]
    statements, replies, questions, _, marked, _ = columns = [
        set(column) for column in zip(*(punctuated(turns, rng) for _ in range(1000)), strict=True)
    ]
    assert columns[1::2] == [replies, {"去。"}, {"真的！"}] and replies == {"带伞了吗？"}
    assert statements == {"下雨了" + ending for ending in ("。", "", "！", "~", "…")}
    assert questions == {"你去不去？", "你去不去", "你去不去?"} and marked == {"真的？", "真的", "真的?"}
