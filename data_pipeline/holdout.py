"""Held-out splits by dialogue hash: a dialogue lands on the same side whatever else the corpus holds."""

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.records import VALID

_MIN_DIALOGUES = 3


def held_out(hashes: NDArray[np.uint64], share: float, split: str) -> NDArray[np.bool_]:
    """Mark about `share` of the hashes: the lowest for `valid`, the highest for `test`.

    A corpus too small to have a hash in that band gives up its single most extreme one.
    """
    distances = hashes if split == VALID else ~hashes
    chosen = distances < np.uint64(share * 2.0**64)
    if share > 0 and not chosen.any() and len(np.unique(hashes)) >= _MIN_DIALOGUES:
        return np.asarray(distances == distances.min())
    return chosen
