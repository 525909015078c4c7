"""Any number of varied dialogues for benchmarks, made from real LCCC turns."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pangu_dialogue.data_pipeline.readers.inputs import Input

BLOCK_DIALOGUES = 10_000
NOISE = ("[泪]", "回复@小鹿:", "http://t.cn/Ab3xYz9", "#今日话题#", "<br>", "13800138000", "這個", "哈" * 9, "@晚风 ")


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("PANGU_DIALOGUE_TEST_DATA")
    parser.add_argument(
        "--data", type=Path, default=default, required=not default, help="the folder that holds corpora/"
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def varied_dialogues(data: Path, count: int) -> Iterator[list[str]]:
    """Real turns drawn at random, with a third of their characters redrawn by frequency.

    A dialogue has 2.7 turns on average. 3% are duplicates, 2% near duplicates, and 10% carry Weibo's noise.
    """
    real = [turn for dialogue in Input(data / "corpora/lccc").for_training() for turn in dialogue.texts]
    characters = np.frombuffer("".join(real).encode("utf-32-le"), dtype=np.uint32)
    rng = np.random.default_rng(0)
    earlier: list[list[str]] = []
    for start in range(0, count, BLOCK_DIALOGUES):
        sizes = 1 + rng.geometric(1 / 1.7, min(BLOCK_DIALOGUES, count - start))
        text = "\n".join(real[index] for index in rng.integers(len(real), size=sizes.sum()).tolist())
        codes = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32).copy()
        redrawn = (rng.random(len(codes)) < 1 / 3) & (codes != ord("\n"))
        codes[redrawn] = rng.choice(characters, redrawn.sum())
        turns = codes.tobytes().decode("utf-32-le").split("\n")
        block = [turns[end - size : end] for size, end in zip(sizes.tolist(), sizes.cumsum().tolist(), strict=True)]
        earlier += block[:500]
        for dialogue, chance, pick in zip(
            block, rng.random(len(block)), rng.integers(2**30, size=len(block)), strict=True
        ):
            if chance < 0.05:
                first, *rest = earlier[pick % len(earlier)]
                yield [first if chance < 0.03 else "嗯" + first, *rest]
            else:
                yield [*dialogue[:-1], NOISE[pick % len(NOISE)] + dialogue[-1]] if chance < 0.15 else dialogue
