"""The augmented corpora that the recipe `base` trains on.

Run it as `python -m pangu_dialogue.data_pipeline.augmentation DIR`.
"""

import argparse
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import CONTRASTS_CORPUS, EVERYDAY_CORPUS, to_line

Turns = list[str]

# A turn's separator counts as a character. The upper limit is about the 256 tokens of the model's context.
_MIN_CHAIN_CHARS, _MAX_CHAIN_CHARS = 80, 310
_QUESTION = re.compile("[吗呢？]$|什么|怎么|多少|多久|[哪谁啥]|(.)[不没]\\1")
_QUESTION_ENDINGS = {"？": 70, "": 25, "?": 5}
_STATEMENT_ENDINGS = {"。": 55, "": 33, "！": 10, "~": 1, "…": 1}


def chained(dialogues: Iterable[Turns], rng: random.Random) -> Iterator[Turns]:
    """Join short dialogues end to end, in whole exchanges, so that the same speaker opens every subject.

    A model with learned positions talks well only at positions that it was trained on, and follows a change of subject
    only if it has seen some.
    """
    rng.shuffle(shuffled := [turns[: len(turns) // 2 * 2] for turns in dialogues])
    chain, room = list[str](), 0
    for turns in shuffled:
        size = sum(map(len, turns)) + len(turns)
        if size > room:
            if chain:
                yield chain
            chain, room = [], rng.randint(_MIN_CHAIN_CHARS, _MAX_CHAIN_CHARS)
        chain, room = chain + turns, room - size
    if chain:
        yield chain


def punctuated(turns: Turns, rng: random.Random) -> Turns:
    """End the user's turns in the ways that people type them.

    In the corpora the user seldom ends a turn with a full stop and the bot always does. A model would take a full stop
    for a sign of who is speaking.
    """

    def ended(turn: str) -> str:
        endings = _QUESTION_ENDINGS if _QUESTION.search(turn) else _STATEMENT_ENDINGS
        return turn.rstrip("。？！") + rng.choices(list(endings), list(endings.values()))[0]

    return [turn if index % 2 else ended(turn) for index, turn in enumerate(turns)]


def _augmented(dialogues: list[Turns], rng: random.Random) -> Iterator[Turns]:
    """Every dialogue alone, and a third of them chained as well."""
    for turns in (*dialogues, *chained(rng.sample(dialogues, len(dialogues) // 3), rng)):
        yield punctuated(turns, rng)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    (folder := parser.parse_args().folder).mkdir(parents=True, exist_ok=True)
    everyday, contrasts = (
        [list(dialogue.texts) for dialogue in Input(corpus).for_training()]
        for corpus in (EVERYDAY_CORPUS, CONTRASTS_CORPUS)
    )
    corpora = {
        "chained": (everyday, chained, 2),
        "punctuated": (everyday, _augmented, 1),
        "punctuated-again": (everyday, _augmented, 2),
        "contrasts": (contrasts, _augmented, 3),
    }
    for seed, (name, (dialogues, augment, passes)) in enumerate(corpora.items()):
        rng = random.Random(seed)
        with (folder / f"{name}.jsonl").open("wb") as file:
            for _ in range(passes):
                file.writelines(to_line(Conversation.from_turns(turns)) for turns in augment(dialogues, rng))


if __name__ == "__main__":
    main()
