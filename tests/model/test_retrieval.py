import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pangu_dialogue.data_pipeline.conversation import Conversation, Fact
from pangu_dialogue.model.chat.bank import ReplyBank
from pangu_dialogue.model.chat.knowledge import KnowledgeBase
from pangu_dialogue.model.retrieval.bm25 import Bm25Retriever
from pangu_dialogue.model.retrieval.retriever import Retriever
from pangu_dialogue.model.retrieval.tfidf import TfidfRetriever


@given(st.lists(st.text("甲乙丙𠮷", min_size=1, max_size=6), min_size=1, max_size=8), st.text("甲乙丙丁", max_size=6))
def test_nearest_text_has_the_highest_cosine(texts, query):
    def terms(text):
        return Counter([*text, *(text[at : at + 2] for at in range(len(text) - 1))])

    seen_in = Counter(term for text in texts for term in terms(text))

    def vector(text):
        return {
            term: count * (math.log((1 + len(texts)) / (1 + seen_in[term])) + 1) for term, count in terms(text).items()
        }

    cosines = [
        sum(weight * vector(query).get(term, 0) for term, weight in weights.items()) / math.hypot(*weights.values())
        for weights in map(vector, texts)
    ]
    assert cosines[TfidfRetriever(texts).nearest([query])[0]] == pytest.approx(max(cosines), rel=1e-5)


@pytest.mark.parametrize("retriever", [TfidfRetriever, Bm25Retriever])
def test_related_text_scores_highest_and_unrelated_text_scores_zero(retriever):
    index = retriever(["今天天气很好", "故宫的门票六十元", "门票卖完了"])
    unrelated, best, related = index.scores("故宫的门票")
    assert best > related > unrelated == 0
    assert index.nearest(["故宫的门票", "天气", "xyz"]) == [1, 0, 0]


class ByLength(Retriever):
    def __init__(self, texts):
        self._lengths = np.array([len(text) for text in texts])

    def scores(self, query):
        return (self._lengths == len(query)).astype(np.float32)


def test_reply_bank_and_knowledge_base_search_with_the_given_retriever():
    dialogues = [Conversation.from_turns(turns) for turns in (["你好", "好"], ["吃了吗", "吃了"])]
    assert [reply.text for reply in ReplyBank(dialogues, "corpus", ByLength).retrieve(["你好呀"], 2)] == ["吃了"]
    # A passage is indexed with two spaces in front of it.
    facts = [Fact("天气好"), Fact("门票六十元")]
    assert KnowledgeBase(facts, ByLength).look_up(["天气好不好啊呀"], 1) == [facts[1]]
