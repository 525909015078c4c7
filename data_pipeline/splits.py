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


def validation_hashes(hashes: NDArray[np.uint64], train_only: NDArray[np.bool_], share: float) -> NDArray[np.uint64]:
    """Of a corpus with no valid split, the records that the trainer validates on. `hashes` has one for each record.

    A record that recurs stays in training, since holding it out would take all its copies.
    """
    distinct, copies = np.unique(hashes, return_counts=True)
    candidates = np.setdiff1d(distinct[copies == 1], hashes[train_only])
    held = candidates[held_out(candidates, share, VALID)]
    return held if len(held) < len(hashes) else held[:0]
