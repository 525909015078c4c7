"""Choose the next tokens of one reply. Greedy decoding and plain sampling are searches with one beam."""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ModelError
from pangu_dialogue.model.engine.detokenizer import Spelling
from pangu_dialogue.model.engine.hypotheses import Hypothesis, NoRepeat
from pangu_dialogue.model.engine.scores import LIKELY_TOKENS, Floats, descending, highest, nucleus, penalised

# Continuations, best first, each with its parent's row.
Chosen = list[tuple[int, Hypothesis]]
_BETWEEN_TURNS = "\0"


class Prompted(NamedTuple):
    """`turns` is the context as text. `choice` tells apart the replies to one seeded request.

    `begun` is the start of the reply, where the caller has given one. Its tokens close `ids`.
    """

    ids: Sequence[int]
    options: DecodingOptions
    turns: Sequence[str] = ()
    stop: Sequence[str] = ()
    alternatives: int = 0
    choice: int = 0
    begun: str = ""
    begun_ids: Sequence[int] = ()
    cache_scope: str = ""


class _Candidate(NamedTuple):
    cost: float
    row: int
    token: int


class Search:
    """Its beams are scored, ended and ranked as in `transformers.generate`."""

    def __init__(self, request: Prompted, max_tokens: int, spelling: Spelling, end_id: int) -> None:
        self._request, self._max_tokens, self._spelling, self._end_id = request, max_tokens, spelling, end_id
        self._options = options = request.options
        size, counts_tokens = options.no_repeat_ngram_size, options.no_repeat_unit == "tokens"
        spares = options.no_repeat_spares_literals
        self._no_repeat = (
            NoRepeat(size, counts_tokens, _not_to_repeat(request), spares_literals=spares) if size else None
        )
        if options.samples:
            seed = None if options.seed is None else [options.seed % 2**64, request.choice]
            self._random = np.random.default_rng(seed)
        self.running, self.finished = [Hypothesis()], list[Hypothesis]()

    @property
    def best(self) -> Hypothesis:
        return self.finished[0]

    def advance(self, log_probabilities: Floats, log_totals: Floats) -> None:
        """One row for each running hypothesis. Adding its log total to a row gives the logits back."""
        beams, scores = self._options.num_beams, self._scores(log_probabilities, log_totals)
        choose, running = self._drawn if self._options.samples else self._likeliest, list[Hypothesis]()
        # If every continuation is blocked, the rule gives way.
        rule = self._no_repeat
        if not (chosen := choose(scores, rule) or self._likeliest(scores, rule) or choose(scores, None)):
            raise ModelError("The model's scores are not finite. Its weights are damaged, or its precision is too low.")
        for rank, (row, child) in enumerate(chosen):
            own = log_probabilities[row]
            child.log_probability = float(own[child.token])
            if count := self._request.alternatives:
                child.alternatives = [(token, float(own[token])) for token in highest(own, count)]
            if not (child.has_ended or len(child.tokens) == self._max_tokens):
                running.append(child)
            elif rank < beams:
                self.finished.append(child)
        self.finished = sorted(self.finished, key=self._merit, reverse=True)[:beams]
        bar = self._merit(self.finished[-1]) if len(self.finished) == beams else -np.inf
        self.running = running[:beams] if running and self._merit(running[0]) > bar else []
        if self._request.stop:
            self._end_at_stop()

    def _end_at_stop(self) -> None:
        """Only in what all rivals share, so that a stop string cuts the reply and never chooses another."""
        stops, shared = self._request.stop, _shared_start([each.text for each in self._rivals])
        if any(stop in shared for stop in stops):
            last = next(step for step in self._rivals[0].path() if any(stop in step.text for stop in stops))
            last.text = last.text[: min(last.text.index(stop) for stop in stops if stop in last.text)]
            last.has_ended, self.finished, self.running = True, [last], []

    @property
    def _rivals(self) -> list[Hypothesis]:
        return [*self.running, *self.finished[:1]]

    def settled_steps(self) -> list[Hypothesis]:
        return self._rivals[0].path()[: len(_shared_start([each.tokens for each in self._rivals]))]

    def settled_text(self) -> str:
        """What the reply will begin with, whichever hypothesis wins."""
        text = _shared_start([each.text for each in self._rivals])
        if self.running:
            starts = (at for stop in self._request.stop for at in _possible_starts(stop, text))
            text = text[: min(starts, default=None)]
        return text

    def _merit(self, hypothesis: Hypothesis) -> float:
        return float(hypothesis.score / len(hypothesis.tokens) ** self._options.length_penalty)

    def _scores(self, log_probabilities: Floats, log_totals: Floats) -> list[Floats]:
        options, rows = self._options, list(log_probabilities)
        if options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty:
            # transformers penalises logits with one beam, and log-probabilities with several.
            shifts = log_totals * (options.num_beams == 1)
            own = zip(rows, self.running, shifts, strict=True)
            begun = self._request.begun_ids
            rows = [penalised(row, [*begun, *map(ord, said.tokens)], options, shift) for row, said, shift in own]
        return rows

    def _child(self, row: int, token: int, no_repeat: NoRepeat | None) -> Hypothesis | None:
        """None if the token is not allowed here."""
        parent, is_end = self.running[row], token == self._end_id
        if is_end and len(parent.tokens) < self._options.min_tokens:
            return None
        is_first = not (parent.tokens or self._request.begun)
        child = parent.followed_by(token, b"" if is_end else self._spelling.of(token, is_first))
        child.has_ended = is_end
        return child if no_repeat is None or no_repeat.allows(parent, child) else None

    def _first_allowed(self, candidates: Iterator[_Candidate], no_repeat: NoRepeat | None) -> Chosen:
        """Twice as many as there are beams, so that enough go on even if every beam also ends."""
        chosen, wanted = Chosen(), 2 * self._options.num_beams if self._options.num_beams > 1 else 1
        for cost, row, token in candidates:
            if child := self._child(row, token, no_repeat):
                child.score = -cost
                chosen.append((row, child))
            if len(chosen) == wanted:
                break
        return chosen

    def _likeliest(self, scores: Sequence[Floats], no_repeat: NoRepeat | None) -> Chosen:
        def of_row(row: int) -> Iterator[_Candidate]:
            for token in descending(scores[row]):
                yield _Candidate(-self.running[row].score - float(scores[row][token]), row, token)

        return self._first_allowed(heapq.merge(*map(of_row, range(len(scores)))), no_repeat)

    def _drawn(self, scores: Sequence[Floats], no_repeat: NoRepeat | None) -> Chosen:
        """Sorting by score plus Gumbel noise is drawing without replacement."""
        options, beams = self._options, self._options.num_beams

        def of_row(row: int) -> Iterator[tuple[float, _Candidate]]:
            own = scores[row] / np.float32(options.temperature)
            # These go first, so that a blocked favourite does not fill the nucleus.
            for token in highest(own, LIKELY_TOKENS) if no_repeat else [self._end_id]:
                if not self._child(row, token, no_repeat):
                    own[token] = -np.inf
            tokens = nucleus(own, options.top_k, options.top_p, min(beams, 2))
            # Noise for every token, so that a rounding error at the nucleus's edge cannot shift the others' noise.
            noise = self._random.standard_exponential(len(own), np.float32)[tokens]
            totals = own[tokens].astype(np.float64) + self.running[row].score
            noisy = totals - np.log(noise + 1e-30)
            for at in descending(noisy):
                yield -float(noisy[at]), _Candidate(-float(totals[at]), row, int(tokens[at]))

        drawn = (candidate for _, candidate in heapq.merge(*map(of_row, range(len(scores)))))
        return sorted(self._first_allowed(drawn, no_repeat), key=lambda each: -each[1].score)


def _not_to_repeat(request: Prompted) -> str:
    """What stands before the new tokens, in the form of a hypothesis's `tokens` or of its `text`."""
    has_context = request.options.no_repeat_scope == "context"
    if request.options.no_repeat_unit == "tokens":
        return "".join(map(chr, request.ids if has_context else request.begun_ids))
    return _BETWEEN_TURNS.join([*request.turns, request.begun]) if has_context else request.begun


def _shared_start(texts: Sequence[str]) -> str:
    first, last = min(texts), max(texts)
    return first if first == last else first[: next((at for at, sign in enumerate(first) if sign != last[at]), None)]


def _possible_starts(stop: str, text: str) -> Iterator[int]:
    return (at for at in range(max(0, len(text) - len(stop) + 1), len(text)) if stop.startswith(text[at:]))
