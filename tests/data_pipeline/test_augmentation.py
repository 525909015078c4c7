import random

from pangu_dialogue.data_pipeline.augmentation import chained, punctuated


def test_chains_hold_every_exchange_once_and_keep_each_dialogue_together():
    rng = random.Random(0)
    dialogues = [[f"{number}-{turn}" for turn in range(rng.randint(2, 7))] for number in range(300)]
    chains = list(chained(dialogues, rng))
    turns = [turn for chain in chains for turn in chain]
    assert sorted(turns) == sorted(turn for each in dialogues for turn in each[: len(each) // 2 * 2])
    assert 20 < len(chains) < 100 and max(len("|".join(chain)) for chain in chains) < 310
    for chain in chains:
        for at, turn in enumerate(chain):
            number, place = map(int, turn.split("-"))
            assert place % 2 == at % 2 and (not place or chain[at - 1] == f"{number}-{place - 1}")


def test_only_the_endings_of_the_users_turns_change_and_a_question_stays_one():
    rng = random.Random(0)
    turns = ["下雨了", "带伞了吗？", "你去不去", "去。", "真的？", "真的！"]
    statements, replies, questions, _, marked, _ = columns = [
        set(column) for column in zip(*(punctuated(turns, rng) for _ in range(1000)), strict=True)
    ]
    assert columns[1::2] == [replies, {"去。"}, {"真的！"}] and replies == {"带伞了吗？"}
    assert statements == {"下雨了" + ending for ending in ("。", "", "！", "~", "…")}
    assert questions == {"你去不去？", "你去不去", "你去不去?"} and marked == {"真的？", "真的", "真的?"}
