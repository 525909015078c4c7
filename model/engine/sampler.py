"""Top-k, top-p and penalties on one row of scores: [vocab]. A token that cannot be chosen scores minus infinity."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.model.engine.inputs import SamplingParams

Floats = NDArray[np.float32]
LIKELY_TOKENS, CONSIDERED_TOKENS = 16, 512


def top_indices(scores: NDArray[np.floating], count: int) -> list[int]:
    """The indices of the `count` highest scores, best first."""
    floor = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    above = np.flatnonzero(scores >= floor if floor > -np.inf else scores > floor)
    indices: list[int] = above[np.argsort(-scores[above], kind="stable")][:count].tolist()
    return indices


def descending_indices(scores: NDArray[np.floating]) -> Iterator[int]:
    """The same, found lazily. A caller nearly always stops after the first few, which are much cheaper to find."""
    if len(scores) and scores[best := int(scores.argmax())] > -np.inf:
        yield best
    yield from top_indices(scores, LIKELY_TOKENS)[1:]
    yield from top_indices(scores, CONSIDERED_TOKENS)[LIKELY_TOKENS:]


def apply_penalties(scores: Floats, output_ids: Iterable[int], params: SamplingParams, shift: float) -> Floats:
    """The repetition penalty divides a positive score and multiplies a negative one, after `shift` is added."""
    if not (counts := Counter(output_ids)):
        return scores
    scores, tokens, penalty = scores.copy(), list(counts), params.repetition_penalty
    shifted = scores[tokens] + shift
    penalized = np.where(shifted > 0, shifted / penalty, shifted * penalty) - shift
    scores[tokens] = penalized - params.presence_penalty - params.frequency_penalty * np.array(list(counts.values()))
    return scores


def nucleus(scores: Floats, top_k: int | None, top_p: float, min_kept: int) -> NDArray[np.intp]:
    """The tokens that are left to sample from after top-k and top-p."""
    floor = np.finfo(np.float32).min
    if top_k or top_p < 1:
        ordered = np.sort(scores)[::-1][: top_k and max(top_k, min_kept)]
        if top_p < 1 and ordered[0] > floor:
            mass = np.exp(ordered - ordered[0]).cumsum(dtype=np.float64)
            ordered = ordered[: max(min_kept, int(np.searchsorted(mass, top_p * mass[-1])) + 1)]
        floor = max(floor, ordered[-1])
    return np.flatnonzero(scores >= floor)
