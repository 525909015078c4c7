"""F1, ROUGE-L, BLEU and Distinct on a 0–100 scale, under the three protocols."""

import math
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import StrEnum

from pangu_dialogue.data_pipeline.words import cut_words

Units = Sequence[str]
ORDERS = (1, 2, 3, 4)
_ROUGE_BETA = 1.2


class Protocol(StrEnum):
    STANDARD = "standard"
    EVA = "eva"
    KDCONV = "kdconv"

    def units(self, text: str) -> Units:
        if self is Protocol.STANDARD:
            return "".join(unicodedata.normalize("NFKC", text).split())
        return text if self is Protocol.EVA else tuple(cut_words(text))


def _ngrams(units: Units, order: int) -> list[Units]:
    return [units[start : start + order] for start in range(len(units) - order + 1)]


def _common_subsequence(first: Units, second: Units) -> int:
    """The length of the longest one, with a row of the usual table held in the bits of an integer."""
    places: dict[str, int] = {}
    for index, unit in enumerate(first):
        places[unit] = places.get(unit, 0) | 1 << index
    row = everything = (1 << len(first)) - 1
    for unit in second:
        matched = row & places.get(unit, 0)
        row = ((row + matched) | (row - matched)) & everything
    return len(first) - row.bit_count()


def _f_measure(overlap: int, reference_length: int, hypothesis_length: int, beta: float) -> float:
    return (1 + beta**2) * overlap / (hypothesis_length + beta**2 * reference_length) if overlap else 0.0


def _bleu(matches: Sequence[int], totals: Sequence[int], reference_length: int, hypothesis_length: int) -> float:
    """Corpus BLEU with equal weights. The k-th order without a match counts 1/2^k of one (NLTK's method 3)."""
    if not matches[0]:
        return 0.0
    log_precision, unmatched_orders = 0.0, 0
    for matched, total in zip(matches, totals, strict=True):
        unmatched_orders += not matched
        log_precision += math.log((matched or 2.0**-unmatched_orders) / total)
    return math.exp(min(0.0, 1 - reference_length / hypothesis_length) + log_precision / len(matches))


def score(pairs: Iterable[tuple[str, str]], protocol: Protocol) -> dict[str, float]:
    """Score (reference, hypothesis) pairs, of which there must be at least one."""
    count = reference_length = hypothesis_length = 0
    f1 = rouge_l = 0.0
    matches, totals, counted = ([0] * len(ORDERS) for _ in range(3))
    distinct: list[set[Units]] = [set() for _ in ORDERS]
    for reference, hypothesis in (map(protocol.units, pair) for pair in pairs):
        count += 1
        reference_length += len(reference)
        hypothesis_length += len(hypothesis)
        rouge_l += _f_measure(_common_subsequence(reference, hypothesis), len(reference), len(hypothesis), _ROUGE_BETA)
        for index, order in enumerate(ORDERS):
            ngrams = _ngrams(hypothesis, order)
            overlap = (Counter(ngrams) & Counter(_ngrams(reference, order))).total()
            matches[index] += overlap
            totals[index] += max(1, len(ngrams))  # As in NLTK, a reply shorter than the order still counts one.
            if order == 1:
                f1 += _f_measure(overlap, len(reference), len(hypothesis), beta=1)
            # EVA's scorer skips each reply's last n-gram, and published figures depend on that.
            ngrams = ngrams if protocol is Protocol.STANDARD else ngrams[:-1]
            distinct[index].update(ngrams)
            counted[index] += len(ngrams)
    shares = {
        "f1": f1 / count,
        "rouge_l": rouge_l / count,
        **{f"bleu_{n}": _bleu(matches[:n], totals[:n], reference_length, hypothesis_length) for n in ORDERS},
        **{f"distinct_{n}": len(distinct[n - 1]) / max(1, counted[n - 1]) for n in ORDERS},
    }
    return {name: 100 * share for name, share in shares.items()}
