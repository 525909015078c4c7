"""Messages and conversations: the types that the readers, the trainer, the evaluator and the server pass on.

Only this module decides which message is the assistant's, and which messages are replies to learn from.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, groupby, repeat
from typing import Any, Literal, NamedTuple

USER, ASSISTANT, SYSTEM = "user", "assistant", "system"
OTHER_ROLE = {USER: ASSISTANT, ASSISTANT: USER}

LossTurns = Literal["auto", "all", "whole", "assistant", "last"]


class Message(NamedTuple):
    """`role` is user or assistant. `name` is the data's own label for the speaker, such as A or 小王."""

    role: str
    content: str
    name: str | None = None


# Takes all three fields as a tuple. It is faster than the constructor, and a corpus has tens of millions of messages.
new_message = partial(tuple.__new__, Message)


@dataclass(slots=True)
class Fact:
    """A knowledge triple, or a passage if only `value` is set. `turn` is the index of the message that uses it."""

    value: str
    subject: str | None = None
    relation: str | None = None
    turn: int | None = None


@dataclass(slots=True)
class Conversation:
    """With `equal_speakers`, the data names no assistant: the roles only tell the two sides apart.

    `id` is the id that the record had in its file, if any. A `train_only` conversation is never held out.
    """

    messages: list[Message]
    equal_speakers: bool = False
    system: str | None = None
    knowledge: list[Fact] | None = None
    source: str = ""
    domain: str | None = None
    id: str | None = None
    train_only: bool = False

    @classmethod
    def from_turns(
        cls, turns: Sequence[str], labels: Sequence[str] | None = None, *, first_role: str = USER, **metadata: Any
    ) -> "Conversation":
        """`labels` names each turn's speaker; without them, two speakers alternate.

        If no label is `user` or `assistant`, the speakers are equals, and the first one takes `first_role`.
        """
        if not labels:
            alternating = zip(cycle((first_role, OTHER_ROLE[first_role])), turns, repeat(None))
            return cls(list(map(new_message, alternating)), True, **metadata)
        role = next((role for role in (ASSISTANT, USER) if role in labels), None)
        known_label, known_role = (role, role) if role else (labels[0], first_role)
        messages = [
            Message(
                known_role if label == known_label else OTHER_ROLE[known_role],
                turn,
                None if label in OTHER_ROLE else label,
            )
            for turn, label in zip(turns, labels, strict=True)
        ]
        return cls(messages, role is None, **metadata)

    @property
    def turns(self) -> list[str]:
        return [message.content for message in self.messages]

    texts = turns

    @property
    def labels(self) -> list[str] | None:
        """Each message's speaker, as `from_turns` takes them. None if two unnamed speakers alternate."""
        if self.equal_speakers and not self.messages[0].name:
            return None
        return [message.name or message.role for message in self.messages]

    @property
    def is_unfinished(self) -> bool:
        """Whether it ends with the assistant's own words, which a model should then continue."""
        return not self.equal_speakers and self.messages[-1].role == ASSISTANT

    def with_turns(self, turns: Sequence[str]) -> "Conversation":
        """A copy with each message's text replaced."""
        pairs = zip(self.messages, turns, strict=True)
        return self._with([new_message((role, turn, name)) for (role, _, name), turn in pairs], self.knowledge)

    def piece(self, start: int, end: int) -> "Conversation":
        """A slice of the conversation. The messages keep their roles, and the facts that they use."""
        facts = [
            fact if fact.turn is None else replace(fact, turn=fact.turn - start)
            for fact in self.knowledge or ()
            if fact.turn is None or start <= fact.turn < end
        ]
        return self._with(self.messages[start:end], facts or None)

    def before(self, reply: int) -> "Conversation":
        """The context of the message at `reply`. The facts are left out, since they may give the reply away."""
        return self._with(self.messages[:reply], None)

    def merged(self) -> "Conversation":
        """Join consecutive messages of one speaker with line breaks. This is the form in which a model sees them."""
        runs = [list(run) for _, run in groupby(self.messages, self._speaker_of)]
        if len(runs) == len(self.messages):
            return self
        new_index = dict(enumerate(index for index, run in enumerate(runs) for _ in run))
        facts = [
            fact if fact.turn is None else replace(fact, turn=new_index.get(fact.turn)) for fact in self.knowledge or ()
        ]
        messages = [run[0]._replace(content="\n".join(message.content for message in run)) for run in runs]
        return self._with(messages, facts or None)

    def replies(self, which: LossTurns = "auto") -> list[int]:
        """The indices of the messages to learn from or to score. Call it on a merged conversation.

        `auto` takes the assistant's, or those of both if the speakers are equals. `last` takes the last of these.
        `whole` has the replies of `all`, and training also learns the first message.
        """
        takes_all = which in ("all", "whole") or (self.equal_speakers and which != "assistant")
        chosen = [
            index for index, message in enumerate(self.messages) if index and (takes_all or message.role == ASSISTANT)
        ]
        return chosen[-1:] if which == "last" else chosen

    def _speaker_of(self, message: Message) -> str:
        # If there is an assistant, all other speakers count as one user.
        return (self.equal_speakers and message.name) or message.role

    def _with(self, messages: list[Message], knowledge: list[Fact] | None) -> "Conversation":
        return Conversation(
            messages, self.equal_speakers, self.system, knowledge, self.source, self.domain, self.id, self.train_only
        )
