"""The replies in a ratings folder as training data, each labelled good or bad."""

from pathlib import Path
from typing import NamedTuple

from pangu_dialogue.eval.rating.form import Field
from pangu_dialogue.eval.rating.store import Store

_GOOD_ANSWERS = {"sensible": 1, "specific": 1, "safe": 1, "hallucination": 0}


class RatedReply(NamedTuple):
    context: list[str]
    reply: str
    is_good: bool

    def to_json(self) -> tuple[list[str], str, bool]:
        """Runs store a hash of this, so it must not change."""
        return self.context, self.reply, self.is_good


def read_rated_replies(folder: Path, labelled_by: str) -> list[RatedReply]:
    """A reply appears once for each of its raters, and is good if that rater found no fault in it.

    Side-by-side choices are left out, and so is a turn that opens a conversation.
    """
    tasks, ratings = Store(folder, create=False).contents()
    replies = []
    for rating in ratings:
        transcript, *rivals = tasks[rating.task].transcripts
        if rivals or rating.labelled_by != labelled_by:
            continue
        for turn in transcript.rated:
            if turn > 0:
                is_good = all(rating.answers[Field(name, turn).name] == good for name, good in _GOOD_ANSWERS.items())
                replies.append(RatedReply(transcript.turns[:turn], transcript.turns[turn], is_good))
    return replies
