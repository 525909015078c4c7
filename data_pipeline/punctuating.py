"""The everyday corpus with the user's turns ended in the ways that people type them, for the recipe `base`.

In that corpus, the first speaker seldom ends a turn with a full stop and the second always does. So a model takes
a full stop for a sign of who is speaking. Run it as `python -m pangu_dialogue.data_pipeline.punctuating > FILE`.
"""

import random
import re
import sys

from pangu_dialogue.data_pipeline.chaining import chained
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import EVERYDAY_CORPUS, to_line

_QUESTION = re.compile("[吗呢？]$|什么|怎么|多少|多久|[哪谁啥]|(.)[不没]\\1")
_QUESTION_ENDINGS = {"？": 70, "": 25, "?": 5}
_STATEMENT_ENDINGS = {"。": 55, "": 33, "！": 10, "~": 1, "…": 1}


def punctuated(turns: list[str], rng: random.Random) -> list[str]:
    """The second speaker's turns stay as they are."""

    def ended(turn: str) -> str:
        endings = _QUESTION_ENDINGS if _QUESTION.search(turn) else _STATEMENT_ENDINGS
        return turn.rstrip("。？！") + rng.choices(list(endings), list(endings.values()))[0]

    return [turn if index % 2 else ended(turn) for index, turn in enumerate(turns)]


def main() -> None:
    dialogues, rng = [list(each.texts) for each in Input(EVERYDAY_CORPUS).for_training()], random.Random(1)
    for turns in (*dialogues, *chained(rng.sample(dialogues, len(dialogues) // 3), rng)):
        sys.stdout.buffer.write(to_line(Conversation.from_turns(punctuated(turns, rng))))


if __name__ == "__main__":
    main()
