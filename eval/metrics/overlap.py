"""F1, ROUGE-L, BLEU and Distinct on a 0–100 scale, and perplexity."""

from collections.abc import Iterable, Sequence

import numpy as np

from pangu_dialogue.eval.metrics.intervals import LARGEST_EXPONENT, Estimate, Floats
from pangu_dialogue.eval.metrics.ngrams import ORDERS, Ints, clipped_matches, common_subsequence, lengths_of, ngrams_of
from pangu_dialogue.eval.metrics.protocols import Protocol, Units

# A reference, or several, and the hypothesis.
Pair = tuple[str | Sequence[str], str]
_ROUGE_BETA, _ITEMS_AT_ONCE = 1.2, 2000


def score(pairs: Iterable[Pair], protocol: Protocol) -> dict[str, float]:
    """There must be at least one pair."""
    pairs = list(pairs)
    return {name: each.value for name, each in estimates(pairs, protocol, np.zeros(len(pairs), np.int64)).items()}


def estimates(pairs: Sequence[Pair], protocol: Protocol, groups: Ints) -> dict[str, Estimate]:
    """`groups` numbers the pairs that are left out together, from 0 and without gaps."""
    hypotheses = [protocol.units(hypothesis) for _, hypothesis in pairs]
    references = [list(map(protocol.units, [own] if isinstance(own, str) else own)) for own, _ in pairs]
    pieces = (slice(at, at + _ITEMS_AT_ONCE) for at in range(0, len(pairs), _ITEMS_AT_ONCE))
    counts = np.concatenate([_counts(hypotheses[piece], references[piece]) for piece in pieces], axis=1)
    items, f1, rouge_l, length, reference_length, *by_order = (sums_without_each(row, groups) for row in counts)
    matches, totals = np.split(np.array(by_order), 2)
    items = items.clip(min=1)
    shares = {"f1": f1 / items, "rouge_l": rouge_l / items}
    shares |= {f"bleu_{n}": _bleu(matches[:n], totals[:n], reference_length, length) for n in ORDERS}
    return {name: Estimate.of(100 * share) for name, share in shares.items()} | distinct(hypotheses, protocol, groups)


def sums_without_each(values: Sequence[float] | Floats, groups: Ints) -> Floats:
    """The whole sum, and then the sum without each group."""
    by_group = np.bincount(groups, values)
    return np.asarray(by_group.sum() - np.concatenate([[0], by_group]), np.float64)


def mean(values: Sequence[float] | Floats, groups: Ints) -> Estimate:
    return Estimate.of(sums_without_each(values, groups) / sums_without_each(np.ones(len(groups)), groups).clip(min=1))


def perplexity(nats: Sequence[float], counts: Sequence[float], groups: Ints) -> Estimate:
    per_count = sums_without_each(nats, groups) / sums_without_each(counts, groups).clip(min=1)
    return Estimate.of(np.exp(per_count.clip(0, LARGEST_EXPONENT)), is_ratio=True)


def distinct(replies: Sequence[Units], protocol: Protocol, groups: Ints) -> dict[str, Estimate]:
    # EVA's scorer skips each reply's last n-gram, and published figures depend on that.
    orders = ngrams_of(replies, np.zeros_like(groups), without_last=protocol is not Protocol.STANDARD)
    found, size = {}, groups.max() + 1
    for order, (numbers, reply) in zip(ORDERS, orders, strict=True):
        group = groups[reply]
        owner, is_shared = np.zeros(numbers.max(initial=-1) + 1, np.int64), np.zeros(numbers.max(initial=-1) + 1, bool)
        owner[numbers] = group
        is_shared[numbers[owner[numbers] != group]] = True
        different = len(owner) - np.concatenate([[0], np.bincount(owner[~is_shared], minlength=size)])
        counted = len(numbers) - np.concatenate([[0], np.bincount(group, minlength=size)])
        found[f"distinct_{order}"] = Estimate.of(100 * different / counted.clip(min=1))
    return found


def _counts(hypotheses: Sequence[Units], references: Sequence[Sequence[Units]]) -> Floats:
    """[kinds, items]. With several references, F1 and ROUGE-L take the best, and BLEU the closest in length."""
    flat, each_has = [each for own in references for each in own], lengths_of(references)
    item_of, firsts = np.repeat(np.arange(len(hypotheses)), each_has), each_has.cumsum() - each_has
    matches, overlaps = clipped_matches(hypotheses, flat, item_of)
    subsequences = np.array(
        [common_subsequence(hypotheses[item], own) for item, own in zip(item_of.tolist(), flat, strict=True)]
    )
    lengths, reference_lengths = lengths_of(hypotheses), lengths_of(flat)

    def best_f_measure(shared: Ints, beta: float) -> Floats:
        each = (1 + beta**2) * shared / (lengths[item_of] + beta**2 * reference_lengths).clip(min=1)
        return np.maximum.reduceat(each, firsts)

    closest = np.lexsort((reference_lengths, abs(reference_lengths - lengths[item_of]), item_of))[firsts]
    totals = [(lengths - order + 1).clip(min=1) for order in ORDERS]  # As in NLTK, a short reply still counts one.
    measures = best_f_measure(overlaps, 1), best_f_measure(subsequences, _ROUGE_BETA)
    return np.array([np.ones(len(lengths)), *measures, lengths, reference_lengths[closest], *matches, *totals])


def _bleu(matches: Floats, totals: Floats, reference_length: Floats, length: Floats) -> Floats:
    """matches, totals: [orders, samples]. The k-th order without a match counts 1/2^k of one (NLTK's method 3)."""
    smoothed = np.where(matches > 0, matches, 0.5 ** (matches == 0).cumsum(0))
    brevity = np.minimum(0, 1 - reference_length / length.clip(min=1))
    return np.where(matches[0] > 0, np.exp(brevity + np.log(smoothed / totals.clip(min=1)).mean(0)), 0)
