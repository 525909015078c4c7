import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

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
        sum(weight * vector(query).get(term, 0) for term, weight in own.items()) / math.hypot(*own.values())
        for own in map(vector, texts)
    ]
    assert cosines[TfidfRetriever(texts).nearest([query])[0]] == pytest.approx(max(cosines), rel=1e-5)
