"""Join short dialogues into long ones that change their subject, as the recipe `base` needs them.

A model with learned positions talks well only at positions that it was trained on, and only follows a change of subject
if it has seen some. Run it as `python -m pangu_dialogue.data_pipeline.chaining > FILE`.
"""

import random
import sys
from collections.abc import Iterable, Iterator

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import EVERYDAY_CORPUS, to_line

# A turn's separator counts as a character. The most is about the 256 tokens of the model's context.
_LEAST_CHARS, _MOST_CHARS, _PASSES = 80, 310, 2


def chained(dialogues: Iterable[list[str]], rng: random.Random) -> Iterator[list[str]]:
    """Each dialogue once, in whole exchanges, so that the same speaker opens every subject."""
    rng.shuffle(shuffled := [turns[: len(turns) // 2 * 2] for turns in dialogues])
    chain, room = list[str](), 0
    for turns in shuffled:
        size = sum(map(len, turns)) + len(turns)
        if size > room:
            if chain:
                yield chain
            chain, room = [], rng.randint(_LEAST_CHARS, _MOST_CHARS)
        chain, room = chain + turns, room - size
    if chain:
        yield chain


def main() -> None:
    dialogues, rng = [list(each.texts) for each in Input(EVERYDAY_CORPUS).for_training()], random.Random(0)
    for _ in range(_PASSES):
        sys.stdout.buffer.writelines(to_line(Conversation.from_turns(turns)) for turns in chained(dialogues, rng))


if __name__ == "__main__":
    main()
