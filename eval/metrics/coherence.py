"""Coherence: how much likelier a model finds a reply after its own context than after unrelated ones."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.records import STARTER_CORPUS
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.eval.backends.local import LocalModel
from pangu_dialogue.eval.data.items import Item, TestSet, items_of, sample_items
from pangu_dialogue.eval.data.training_data import validation_dialogues
from pangu_dialogue.eval.metrics.intervals import Floats, groups_of
from pangu_dialogue.eval.metrics.overlap import mean

_CHECKED_ITEMS, _UNRELATED_CONTEXTS, _LEAST_ITEMS = 200, 3, 8


class Coherence:
    """It is checked on the named dialogues, else on the scorer's validation data, else on the starter corpus."""

    def __init__(self, scorer: LocalModel, check_inputs: Sequence[Path]) -> None:
        self._scorer, self.origin = scorer, [scorer.origin(), list(check_inputs)]
        self._data, items = ("", []) if check_inputs else self._validation_items()
        if len(items) < _LEAST_ITEMS:
            items = TestSet(check_inputs or [STARTER_CORPUS]).sample(_CHECKED_ITEMS, 0)
            self._data = (
                ", ".join(map(str, check_inputs)) or "the starter corpus, which the scorer may have been trained on"
            )
        if len(items) < _LEAST_ITEMS:
            raise CorpusError(f"--check {self._data}: it has too few replies. Give at least {_LEAST_ITEMS}.")
        self._unrelated = [item.context for item in items[:_UNRELATED_CONTEXTS]]
        self._items = items[_UNRELATED_CONTEXTS:]

    def _validation_items(self) -> tuple[str, list[Item]]:
        dialogues = validation_dialogues(self._scorer.place, "--check")
        return "the scorer's validation data", sample_items(items_of(dialogues), _CHECKED_ITEMS, 0)

    def of(self, exchanges: Sequence[tuple[Conversation, str]]) -> Floats:
        """In nats a token. About 0 for a reply that would fit anywhere."""
        pairs = [*exchanges, *((context, reply) for context in self._unrelated for _, reply in exchanges)]
        with ProgressBar("Scoring coherence", len(pairs), "readings") as progress:
            losses = np.array([nats / tokens for nats, tokens in progress.counting(self._scorer.losses(pairs))])
        own, *unrelated = losses.reshape(1 + len(self._unrelated), -1)
        return np.asarray(np.mean(unrelated, 0) - own)

    def check(self) -> dict[str, Any]:
        """How often a context's true reply scores above the reply from another dialogue. Chance is 50."""
        items = self._items
        others = [
            next((o for o in (*items[at:], *items) if o.dialogue != item.dialogue), items[at - 1])
            for at, item in enumerate(items)
        ]
        true = self.of([(item.context, item.reference) for item in items])
        shuffled = self.of([(item.context, other.reference) for item, other in zip(items, others, strict=True)])
        accuracy = mean(50 + 50 * np.sign(true - shuffled), groups_of([item.dialogue for item in items]))
        return {
            "scorer": self._scorer.name,
            "data": self._data,
            "samples": len(items),
            "accuracy": accuracy.value,
            "interval": accuracy.share_interval(len(items)),
            "true_replies": float(true.mean()),
            "shuffled_replies": float(shuffled.mean()),
        }
