"""Chooses the next tokens of one request. Greedy decoding and plain sampling are beam searches with one beam."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pangu_dialogue.errors import ModelError
from pangu_dialogue.model.engine.detokenizer import Detokenizer
from pangu_dialogue.model.engine.hypotheses import Hypothesis, NgramBlocker
from pangu_dialogue.model.engine.inputs import GenerationRequest
from pangu_dialogue.model.engine.outputs import CompletionOutput, TokenLogprob
from pangu_dialogue.model.engine.sampler import (
    LIKELY_TOKENS,
    Floats,
    apply_penalties,
    descending_indices,
    nucleus,
    top_indices,
)

# New hypotheses, best first, each with its parent's row.
_Children = list[tuple[int, Hypothesis]]


class _NextToken(NamedTuple):
    negated_score: float  # So that the best sorts first.
    row: int
    token: int


class BeamSearch:
    """Beams are scored, ended and ranked as in `transformers.generate`."""

    def __init__(self, request: GenerationRequest, max_tokens: int, detokenizer: Detokenizer, end_id: int) -> None:
        self.request, self.max_tokens, self._detokenizer, self._end_id = request, max_tokens, detokenizer, end_id
        self._params = params = request.params
        self._blocker = NgramBlocker(request, size) if (size := params.no_repeat_ngram_size) else None
        if params.temperature:
            seed = None if params.seed is None else [params.seed % 2**64, params.sample_index]
            self._random = np.random.default_rng(seed)
        self.running, self.finished = [Hypothesis()], list[Hypothesis]()
        self._settled_logprobs = list[TokenLogprob]()

    def advance(self, logprobs: Floats, logsumexp: Floats) -> None:
        """Add one token. logprobs: [running beams, vocab]; logsumexp: [running beams]."""
        beams, scores, blocker = self._params.num_beams, self._penalized(logprobs, logsumexp), self._blocker
        choose, running = self._sample if self._params.temperature else self._likeliest, list[Hypothesis]()
        # If the blocker rejects every token, look beyond the nucleus, and then go without the blocker for this step.
        if not (children := choose(scores, blocker) or self._likeliest(scores, blocker) or choose(scores, None)):
            raise ModelError("The model's scores are not finite. Its weights are damaged, or its precision is too low.")
        for rank, (row, child) in enumerate(children):
            child.logprob = float(logprobs[row, child.token])
            if count := self._params.logprobs:
                child.alternatives = [
                    (token, float(logprobs[row, token])) for token in top_indices(logprobs[row], count)
                ]
            if not (child.has_ended or len(child.tokens) == self.max_tokens):
                running.append(child)
            elif rank < beams:
                self.finished.append(child)
        self.finished = sorted(self.finished, key=self._normalized_score, reverse=True)[:beams]
        worst_finished = self._normalized_score(self.finished[-1]) if len(self.finished) == beams else -np.inf
        self.running = running[:beams] if running and self._normalized_score(running[0]) > worst_finished else []
        if self._params.stop:
            self._check_stop_strings()

    def outputs(self) -> list[CompletionOutput]:
        """The best finished sequences. While the search is running, the prefix that every possible winner has."""
        if not self.running:
            return list(map(self._finished_output, self.finished[: self._params.num_return_sequences]))
        contenders = self._contenders()
        text = _common_prefix([beam.text for beam in contenders])
        stop_starts = (start for stop in self._params.stop for start in _partial_match_starts(stop, text))
        if self._params.logprobs is not None:
            num_settled = len(_common_prefix([beam.tokens for beam in contenders]))
            newly_settled = contenders[0].path()[len(self._settled_logprobs) : num_settled]
            self._settled_logprobs += map(self._token_logprob, newly_settled)
        return [CompletionOutput(text[: min(stop_starts, default=None)], tuple(self._settled_logprobs))]

    def _finished_output(self, beam: Hypothesis) -> CompletionOutput:
        steps, wants_logprobs = beam.path(), self._params.logprobs is not None
        return CompletionOutput(
            beam.text,
            logprobs=[self._token_logprob(step) for step in steps if wants_logprobs and not step.has_ended],
            token_ids=list(map(ord, beam.tokens)),
            cumulative_logprob=math.fsum(step.logprob for step in steps),
            finish_reason="stop" if beam.has_ended else "length",
        )

    def _token_logprob(self, step: Hypothesis) -> TokenLogprob:
        token_bytes, is_first = self._detokenizer.token_bytes, len(step.tokens) == 1 and not self.request.reply_prefix
        alternatives = [(token_bytes(token, is_first), logprob) for token, logprob in step.alternatives]
        text_end = len(step.text) + bool(step.pending_bytes)
        return TokenLogprob(token_bytes(step.token, is_first), step.logprob, alternatives, text_end)

    def _contenders(self) -> list[Hypothesis]:
        """The beams that may still turn out best."""
        return [*self.running, *self.finished[:1]]

    def _check_stop_strings(self) -> None:
        """A stop string counts once all contenders share it. So it cuts the reply short, but never changes it."""
        stops, contenders = self._params.stop, self._contenders()
        shared_text = _common_prefix([beam.text for beam in contenders])
        if any(stop in shared_text for stop in stops):
            last = next(step for step in contenders[0].path() if any(stop in step.text for stop in stops))
            last.text = last.text[: min(last.text.index(stop) for stop in stops if stop in last.text)]
            last.has_ended, self.finished, self.running = True, [last], []

    def _normalized_score(self, beam: Hypothesis) -> float:
        return float(beam.score / len(beam.tokens) ** self._params.length_penalty)

    def _penalized(self, logprobs: Floats, logsumexp: Floats) -> list[Floats]:
        params, prefix_ids = self._params, self.request.reply_prefix_ids
        if params.repetition_penalty == 1 and not params.presence_penalty and not params.frequency_penalty:
            return list(logprobs)
        # transformers penalizes logits with one beam, and log-probabilities with several.
        shifts = logsumexp * (params.num_beams == 1)
        return [
            apply_penalties(row, [*prefix_ids, *map(ord, beam.tokens)], params, shift)
            for row, beam, shift in zip(logprobs, self.running, shifts, strict=True)
        ]

    def _child(self, row: int, token: int, blocker: NgramBlocker | None) -> Hypothesis | None:
        """The beam of that row with one more token, or None if the token is not allowed there."""
        parent, is_end = self.running[row], token == self._end_id
        if is_end and len(parent.tokens) < self._params.min_tokens:
            return None
        is_first = not (parent.tokens or self.request.reply_prefix)
        child = parent.followed_by(token, b"" if is_end else self._detokenizer.token_bytes(token, is_first))
        child.has_ended = is_end
        return child if blocker is None or blocker.allows(parent, child) else None

    def _first_allowed(self, next_tokens: Iterator[_NextToken], blocker: NgramBlocker | None) -> _Children:
        """Takes twice as many as there are beams, so that enough continue even if every beam also ends."""
        children, count = _Children(), 2 * self._params.num_beams if self._params.num_beams > 1 else 1
        for negated_score, row, token in next_tokens:
            if child := self._child(row, token, blocker):
                child.score = -negated_score
                children.append((row, child))
            if len(children) == count:
                break
        return children

    def _likeliest(self, scores: Sequence[Floats], blocker: NgramBlocker | None) -> _Children:
        def best_first(row: int) -> Iterator[_NextToken]:
            for token in descending_indices(scores[row]):
                yield _NextToken(-self.running[row].score - float(scores[row][token]), row, token)

        return self._first_allowed(heapq.merge(*map(best_first, range(len(scores)))), blocker)

    def _sample(self, scores: Sequence[Floats], blocker: NgramBlocker | None) -> _Children:
        """Samples without replacement, by sorting on the score plus Gumbel noise."""
        params = self._params

        def noisy_best_first(row: int) -> Iterator[tuple[float, _NextToken]]:
            tempered = scores[row] / np.float32(params.temperature)
            # Likely tokens that are not allowed are removed before top-p, or they could fill the whole nucleus.
            for token in top_indices(tempered, LIKELY_TOKENS) if blocker else [self._end_id]:
                if not self._child(row, token, blocker):
                    tempered[token] = -np.inf
            tokens = nucleus(tempered, params.top_k, params.top_p, min(params.num_beams, 2))
            # Noise is drawn for the whole vocabulary, so that a token's noise does not depend on the nucleus's size.
            noise = self._random.standard_exponential(len(tempered), np.float32)[tokens]
            totals = tempered[tokens].astype(np.float64) + self.running[row].score
            noisy = totals - np.log(noise + 1e-30)
            for index in descending_indices(noisy):
                yield -float(noisy[index]), _NextToken(-float(totals[index]), row, int(tokens[index]))

        sampled = (next_token for _, next_token in heapq.merge(*map(noisy_best_first, range(len(scores)))))
        return sorted(self._first_allowed(sampled, blocker), key=lambda pair: -pair[1].score)


def _common_prefix(texts: Sequence[str]) -> str:
    first, last = min(texts), max(texts)
    return first if first == last else first[: next((at for at, char in enumerate(first) if char != last[at]), None)]


def _partial_match_starts(stop: str, text: str) -> Iterator[int]:
    """The positions from which the rest of `text` could still grow into `stop`."""
    return (at for at in range(max(0, len(text) - len(stop) + 1), len(text)) if stop.startswith(text[at:]))
