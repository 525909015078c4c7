"""Scores candidate replies, and chooses the one with the highest weighted sum.

To add a score, subclass `ReplyScorer`, list it in `SCORERS`, and give `DecodingOptions` a field `<name>_weight`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.model.chat.knowledge import share_stated
from pangu_dialogue.model.chat.reply import Candidate, ReplyRequest
from pangu_dialogue.model.chat.tasks import EngineCoroutine
from pangu_dialogue.model.engine.inputs import ScoringRequest
from pangu_dialogue.model.tokenization.chat_format import ChatFormat

# The results of a scorer's own requests, by the candidate's text.
Logprobs = Mapping[str, Sequence[float]]


class ReplyScorer(ABC):
    """Gives each candidate one number. Higher is better."""

    name: str

    def weight(self, options: DecodingOptions) -> float:
        return float(getattr(options, f"{self.name}_weight"))

    def scoring_request(
        self, request: ReplyRequest, candidate: Candidate, chat_format: ChatFormat
    ) -> ScoringRequest | None:
        """What the chatbot's model has to compute for a candidate. All scorers' requests run in one batch."""
        return None

    @abstractmethod
    def score(self, request: ReplyRequest, candidates: Sequence[Candidate], logprobs: Logprobs) -> Sequence[float]:
        """One score for each candidate. The candidates already have the scores of the scorers before this one."""


class Likelihood(ReplyScorer):
    """The mean log-probability of the candidate's tokens."""

    name = "likelihood"

    def scoring_request(
        self, request: ReplyRequest, candidate: Candidate, chat_format: ChatFormat
    ) -> ScoringRequest | None:
        if candidate.source == "retrieved" and (request.options.likelihood_weight or request.options.rating_weight):
            return ScoringRequest(request.generation.prompt_ids, candidate.token_ids)
        return None

    def score(self, request: ReplyRequest, candidates: Sequence[Candidate], logprobs: Logprobs) -> Sequence[float]:
        return [
            fmean(logprobs[candidate.text]) if candidate.source == "retrieved" and logprobs else candidate.mean_logprob
            for candidate in candidates
        ]


class Consensus(ReplyScorer):
    """The mean overlap with the other candidates, as in minimum Bayes risk decoding."""

    name = "consensus"

    def score(self, request: ReplyRequest, candidates: Sequence[Candidate], logprobs: Logprobs) -> Sequence[float]:
        f1 = overlaps([candidate.text for candidate in candidates])
        return list(map(float, (f1.sum(1) - f1.diagonal()) / max(1, len(candidates) - 1)))


class Rating(ReplyScorer):
    """How much likelier the candidate is as a normal reply than after the mark of a bad one, in nats per token."""

    name = "rating"

    def scoring_request(
        self, request: ReplyRequest, candidate: Candidate, chat_format: ChatFormat
    ) -> ScoringRequest | None:
        if not request.options.rating_weight:
            return None
        return bad_reply_request(chat_format, request.rating_history, request.generation.reply_prefix + candidate.text)

    def score(self, request: ReplyRequest, candidates: Sequence[Candidate], logprobs: Logprobs) -> Sequence[float]:
        def rating(candidate: Candidate) -> float:
            # The likelihood does not cover a prefix that the caller gave, so it is left out here too.
            start = -len(candidate.token_ids) if request.generation.reply_prefix else 0
            return candidate.scores[Likelihood.name] - fmean(logprobs[candidate.text][start:])

        return [rating(candidate) if logprobs else 0.0 for candidate in candidates]


class Similarity(ReplyScorer):
    """How like this conversation a retrieved candidate's original context is."""

    name = "similarity"

    def score(self, request: ReplyRequest, candidates: Sequence[Candidate], logprobs: Logprobs) -> Sequence[float]:
        return [candidate.similarity for candidate in candidates]


class Grounding(ReplyScorer):
    """The share of the best fact's value that the candidate states."""

    name = "grounding"

    def score(self, request: ReplyRequest, candidates: Sequence[Candidate], logprobs: Logprobs) -> Sequence[float]:
        value, prefix = request.first_fact_value, request.generation.reply_prefix
        return [share_stated(value, match_key(prefix + candidate.text)) if value else 0.0 for candidate in candidates]


SCORERS: Sequence[ReplyScorer] = (Likelihood(), Consensus(), Rating(), Similarity(), Grounding())
SIGNALS = tuple(scorer.name for scorer in SCORERS)


def score_candidates(
    request: ReplyRequest, candidates: Sequence[Candidate], scorers: Sequence[ReplyScorer], chat_format: ChatFormat
) -> EngineCoroutine[Sequence[Candidate]]:
    """Returns copies of the candidates, with their `scores`."""
    needed = {
        (scorer.name, candidate.text): replace(scoring, cache_scope=request.generation.cache_scope)
        for scorer in scorers
        for candidate in candidates
        if (scoring := scorer.scoring_request(request, candidate, chat_format))
    }
    outputs = dict(zip(needed, (yield list(needed.values())), strict=True))
    scored = [replace(candidate, scores={}) for candidate in candidates]
    for scorer in scorers:
        logprobs = {
            text: output.continuation_logprobs for (name, text), output in outputs.items() if name == scorer.name
        }
        for candidate, score in zip(scored, scorer.score(request, scored, logprobs), strict=True):
            candidate.scores[scorer.name] = score
    return scored


def signals(candidates: Sequence[Candidate], scorers: Sequence[ReplyScorer] = SCORERS) -> NDArray[np.float64]:
    """The candidates' scores as a table: [candidates, scorers]."""
    return np.array([[candidate.scores.get(scorer.name, 0.0) for scorer in scorers] for candidate in candidates])


def best_of(
    candidates: Sequence[Candidate], options: DecodingOptions, scorers: Sequence[ReplyScorer] = SCORERS
) -> Candidate:
    weights = [scorer.weight(options) for scorer in scorers]
    return candidates[int((signals(candidates, scorers) @ weights).argmax())]


def bad_reply_request(chat_format: ChatFormat, history: Sequence[int], reply: str) -> ScoringRequest:
    """Asks for the reply's log-probabilities after the mark of a bad reply."""
    example = chat_format.bad_reply_example(history, [reply])
    start = example.supervised.index(True)
    return ScoringRequest(example.ids[:start], example.ids[start:])


def overlaps(texts: Sequence[str]) -> NDArray[np.float32]:
    """The F1 of each pair of texts, over characters and their bigrams: [texts, texts]."""
    columns: dict[tuple[object, int], int] = {}
    # Each occurrence of an n-gram has its own column, so the dot product of two rows is their clipped overlap.
    columns_of_texts = [
        [
            columns.setdefault((gram, occurrence), len(columns))
            for gram, count in Counter([*text, *pairwise(text)]).items()
            for occurrence in range(count)
        ]
        for text in texts
    ]
    table = np.zeros((len(texts), len(columns)), np.float32)
    for row, present in zip(table, columns_of_texts, strict=True):
        row[present] = 1
    sizes = table.sum(1)
    return np.asarray(2 * (table @ table.T) / (sizes[:, None] + sizes).clip(min=1))
