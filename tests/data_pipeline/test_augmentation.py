import random

from pangu_dialogue.data_pipeline.chaining import chained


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
