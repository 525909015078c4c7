"""Arithmetic on one row of scores: [vocab]. A token that cannot be chosen has minus infinity."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.decoding import DecodingOptions

Floats = NDArray[np.float32]
LIKELY_TOKENS, CONSIDERED_TOKENS = 16, 512


def highest(scores: NDArray[np.floating], count: int) -> list[int]:
    """Their indices, best first."""
    floor = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    above = np.flatnonzero(scores >= floor if floor > -np.inf else scores > floor)
    indices: list[int] = above[np.argsort(-scores[above], kind="stable")][:count].tolist()
    return indices


def descending(scores: NDArray[np.floating]) -> Iterator[int]:
    """Nearly always the first few are enough, and those are much cheaper to find."""
    if len(scores) and scores[best := int(scores.argmax())] > -np.inf:
        yield best
    yield from highest(scores, LIKELY_TOKENS)[1:]
    yield from highest(scores, CONSIDERED_TOKENS)[LIKELY_TOKENS:]


def penalised(scores: Floats, said: Iterable[int], options: DecodingOptions, shift: float) -> Floats:
    """The repetition penalty divides a positive score and multiplies a negative one, after `shift` is added."""
    if not (counts := Counter(said)):
        return scores
    scores, tokens, penalty = scores.copy(), list(counts), options.repetition_penalty
    own = scores[tokens] + shift
    own = np.where(own > 0, own / penalty, own * penalty) - shift
    scores[tokens] = own - options.presence_penalty - options.frequency_penalty * np.array(list(counts.values()))
    return scores


def nucleus(scores: Floats, top_k: int | None, top_p: float, least: int) -> NDArray[np.intp]:
    """The tokens to draw from."""
    floor = np.finfo(np.float32).min
    if top_k or top_p < 1:
        ordered = np.sort(scores)[::-1][: top_k and max(top_k, least)]
        if top_p < 1 and ordered[0] > floor:
            mass = np.exp(ordered - ordered[0]).cumsum(dtype=np.float64)
            ordered = ordered[: max(least, int(np.searchsorted(mass, top_p * mass[-1])) + 1)]
        floor = max(floor, ordered[-1])
    return np.flatnonzero(scores >= floor)
