"""The n-gram metrics: F1, ROUGE-L, BLEU and Distinct, each on a scale of 0 to 100."""

from collections.abc import Iterable, Sequence

import numpy as np

from pangu_dialogue.eval.metrics.intervals import Estimate, Floats, Ints, leave_one_out_sums
from pangu_dialogue.eval.metrics.ngrams import ORDERS, clipped_matches, lcs_length, lengths_of, ngrams_of
from pangu_dialogue.eval.metrics.protocols import Protocol, Units

# A reference, or several, and the hypothesis.
Pair = tuple[str | Sequence[str], str]
_ROUGE_BETA = 1.2
_CHUNK_SIZE = 2000


def score(pairs: Iterable[Pair], protocol: Protocol) -> dict[str, float]:
    """The scores alone, without intervals. There must be at least one pair."""
    pairs = list(pairs)
    one_group = np.zeros(len(pairs), np.int64)
    return {name: estimate.value for name, estimate in estimates(pairs, protocol, one_group).items()}


def estimates(pairs: Sequence[Pair], protocol: Protocol, groups: Ints) -> dict[str, Estimate]:
    """`groups` holds each pair's jackknife group, as `groups_of` returns it."""
    hypotheses = [protocol.units(hypothesis) for _, hypothesis in pairs]
    references = [list(map(protocol.units, [texts] if isinstance(texts, str) else texts)) for texts, _ in pairs]
    chunks = (slice(start, start + _CHUNK_SIZE) for start in range(0, len(pairs), _CHUNK_SIZE))
    counts = np.concatenate([_counts(hypotheses[chunk], references[chunk]) for chunk in chunks], axis=1)
    items, f1, rouge_l, length, reference_length, *by_order = (leave_one_out_sums(row, groups) for row in counts)
    matches, totals = np.split(np.array(by_order), 2)
    items = items.clip(min=1)
    shares = {"f1": f1 / items, "rouge_l": rouge_l / items}
    shares |= {f"bleu_{n}": _bleu(matches[:n], totals[:n], reference_length, length) for n in ORDERS}
    return {name: Estimate.of(100 * share) for name, share in shares.items()} | distinct(hypotheses, protocol, groups)


def distinct(replies: Sequence[Units], protocol: Protocol, groups: Ints) -> dict[str, Estimate]:
    # EVA's scorer skips each reply's last n-gram, and published figures depend on that.
    orders = ngrams_of(replies, np.zeros_like(groups), without_last=protocol is not Protocol.STANDARD)
    scores, size = {}, groups.max() + 1
    for order, (numbers, reply) in zip(ORDERS, orders, strict=True):
        group = groups[reply]
        # Leaving a group out removes only those n-grams that occur in no other group.
        owner, is_shared = np.zeros(numbers.max(initial=-1) + 1, np.int64), np.zeros(numbers.max(initial=-1) + 1, bool)
        owner[numbers] = group
        is_shared[numbers[owner[numbers] != group]] = True
        different = len(owner) - np.concatenate([[0], np.bincount(owner[~is_shared], minlength=size)])
        counted = len(numbers) - np.concatenate([[0], np.bincount(group, minlength=size)])
        scores[f"distinct_{order}"] = Estimate.of(100 * different / counted.clip(min=1))
    return scores


def _counts(hypotheses: Sequence[Units], references: Sequence[Sequence[Units]]) -> Floats:
    """The statistics that are summed over items, [statistics, items].

    With several references, F1 and ROUGE-L use the best one, and BLEU's brevity penalty the closest in length.
    """
    flat, per_item = [reference for texts in references for reference in texts], lengths_of(references)
    item_of, firsts = np.repeat(np.arange(len(hypotheses)), per_item), per_item.cumsum() - per_item
    matches, overlaps = clipped_matches(hypotheses, flat, item_of)
    subsequences = np.array(
        [lcs_length(hypotheses[item], text) for item, text in zip(item_of.tolist(), flat, strict=True)]
    )
    lengths, reference_lengths = lengths_of(hypotheses), lengths_of(flat)

    def best_f_measure(shared: Ints, beta: float) -> Floats:
        f_measures = (1 + beta**2) * shared / (lengths[item_of] + beta**2 * reference_lengths).clip(min=1)
        return np.maximum.reduceat(f_measures, firsts)

    closest = np.lexsort((reference_lengths, abs(reference_lengths - lengths[item_of]), item_of))[firsts]
    totals = [(lengths - order + 1).clip(min=1) for order in ORDERS]  # As in NLTK, a short reply still counts one.
    measures = best_f_measure(overlaps, 1), best_f_measure(subsequences, _ROUGE_BETA)
    return np.array([np.ones(len(lengths)), *measures, lengths, reference_lengths[closest], *matches, *totals])


def _bleu(matches: Floats, totals: Floats, reference_length: Floats, length: Floats) -> Floats:
    """matches, totals: [orders, samples]. The k-th order without a match counts 1/2^k of one (NLTK's method 3)."""
    smoothed = np.where(matches > 0, matches, 0.5 ** (matches == 0).cumsum(0))
    brevity = np.minimum(0, 1 - reference_length / length.clip(min=1))
    return np.where(matches[0] > 0, np.exp(brevity + np.log(smoothed / totals.clip(min=1)).mean(0)), 0)
