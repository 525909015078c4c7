"""Replies that people once gave, found by how close their context is to the present one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pangu_dialogue.data_pipeline.conversation import Conversation, Fact
from pangu_dialogue.data_pipeline.records import Record
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.model.chat.knowledge import KnowledgeBase
from pangu_dialogue.model.retrieval.retriever import RetrieverFactory
from pangu_dialogue.model.retrieval.tfidf import TfidfRetriever

MOST_REPLIES = 500_000
_TURN_CHARS, _EARLIER_TURN_WEIGHT, _MOST_TO_RESTATE = 200, 0.25, 100


class Retrieved(NamedTuple):
    """`similarity` is its context's, from 0 to 1. `facts` are those that its corpus says it states."""

    text: str
    similarity: float
    facts: Sequence[Fact] = ()


class ReplyBank:
    def __init__(self, records: Iterable[Record], place: str, retriever: RetrieverFactory = TfidfRetriever) -> None:
        self.dialogues, is_reply, count = list[Conversation](), list[bool](), 0
        for dialogue in (record.merged() for record in records if isinstance(record, Conversation)):
            if replies := set(dialogue.replies()):
                self.dialogues.append(dialogue)
                is_reply += (at in replies for at in range(len(dialogue.messages)))
                if (count := count + len(replies)) > MOST_REPLIES:
                    raise CorpusError(f"{place}: it has over {MOST_REPLIES:,} replies to retrieve. Give a part of it.")
        self._turns = [turn for each in self.dialogues for turn in each.turns]
        if not any(self._turns):
            raise CorpusError(f"{place}: it has no replies to retrieve. Give dialogues in which a turn is answered.")
        self._is_reply = np.array(is_reply)
        self._opens = np.array([at == 0 for each in self.dialogues for at in range(len(each.turns))])
        self._facts = [
            [fact for fact in each.knowledge or () if fact.turn == at]
            for each in self.dialogues
            for at in range(len(each.turns))
        ]
        self._is_annotated = any(self._facts)
        self._index = retriever([turn[-_TURN_CHARS:] for turn in self._turns])

    def retrieve(self, turns: Sequence[str], count: int) -> list[Retrieved]:
        """Best first."""
        closeness = self._index.scores(turns[-1][-_TURN_CHARS:])
        if len(turns) > 1:
            earlier = np.roll(self._index.scores(turns[-2][-_TURN_CHARS:]), 1) * ~self._opens
            closeness = closeness + _EARLIER_TURN_WEIGHT * (earlier - closeness)
        of_reply = np.roll(closeness, 1) * self._is_reply
        related = np.flatnonzero(of_reply > 0)
        best = related[np.argsort(-of_reply[related], kind="stable")[:count]]
        return [Retrieved(self._turns[at], float(of_reply[at]), self._facts[at]) for at in best]

    def retrieve_with_facts(self, knowledge: KnowledgeBase, turns: Sequence[str]) -> Iterator[Retrieved]:
        """With the present subject's values in place of their own. Without a subject, none could be trusted."""
        if self._is_annotated and (subject := knowledge.subject_of(turns)):
            said = match_key("".join(turns))
            for text, similarity, facts in self.retrieve(turns, _MOST_TO_RESTATE):
                if restated := knowledge.restated(text, facts, subject, said):
                    yield Retrieved(restated[0], similarity, restated[1])
