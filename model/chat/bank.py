"""Retrieves replies from a corpus, by how like the conversation the turns before them are."""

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

MAX_REPLIES = 500_000
_TURN_CHARS, _EARLIER_TURN_WEIGHT, _MAX_TO_ADAPT = 200, 0.25, 100


class Retrieved(NamedTuple):
    """`similarity` compares the two contexts, from 0 to 1. `facts` are the reply's annotations in the corpus."""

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
                if (count := count + len(replies)) > MAX_REPLIES:
                    raise CorpusError(f"{place}: it has over {MAX_REPLIES:,} replies to retrieve. Give a part of it.")
        self._turns = [turn for dialogue in self.dialogues for turn in dialogue.turns]
        if not any(self._turns):
            raise CorpusError(f"{place}: it has no replies to retrieve. Give dialogues in which a turn is answered.")
        self._is_reply = np.array(is_reply)
        self._is_first_turn = np.array([at == 0 for dialogue in self.dialogues for at in range(len(dialogue.turns))])
        self._facts = [
            [fact for fact in dialogue.knowledge or () if fact.turn == at]
            for dialogue in self.dialogues
            for at in range(len(dialogue.turns))
        ]
        self._is_annotated = any(self._facts)
        self._index = retriever([turn[-_TURN_CHARS:] for turn in self._turns])

    def retrieve(self, turns: Sequence[str], count: int) -> list[Retrieved]:
        """Best first. A reply scores by the turn before it, and with less weight by the one before that."""
        turn_scores = self._index.scores(turns[-1][-_TURN_CHARS:])
        if len(turns) > 1:
            earlier = np.roll(self._index.scores(turns[-2][-_TURN_CHARS:]), 1) * ~self._is_first_turn
            turn_scores = turn_scores + _EARLIER_TURN_WEIGHT * (earlier - turn_scores)
        reply_scores = np.roll(turn_scores, 1) * self._is_reply
        related = np.flatnonzero(reply_scores > 0)
        best = related[np.argsort(-reply_scores[related], kind="stable")[:count]]
        return [Retrieved(self._turns[at], float(reply_scores[at]), self._facts[at]) for at in best]

    def retrieve_with_facts(self, knowledge: KnowledgeBase, turns: Sequence[str]) -> Iterator[Retrieved]:
        """Replies with their facts replaced by those of the subject under discussion. It needs such a subject."""
        if self._is_annotated and (subject := knowledge.subject_of(turns)):
            history_key = match_key("".join(turns))
            for text, similarity, facts in self.retrieve(turns, _MAX_TO_ADAPT):
                if adapted := knowledge.adapt_reply(text, facts, subject, history_key):
                    yield Retrieved(adapted[0], similarity, adapted[1])
