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
from pangu_dialogue.eval.metrics.intervals import Floats, groups_of, mean

_CHECKED_ITEMS = 200
_UNRELATED_CONTEXTS = 3
_MIN_ITEMS = 8


class CoherenceScorer:
    """Real dialogues supply the unrelated contexts, and are used to check that the score works.

    They come from `check_inputs`, or else from the model's validation data, or else from the starter corpus.
    """

    def __init__(self, model: LocalModel, check_inputs: Sequence[Path]) -> None:
        self._model, self.origin = model, [model.origin(), list(check_inputs)]
        self._data, items = ("", []) if check_inputs else self._validation_items()
        if len(items) < _MIN_ITEMS:
            items = TestSet(check_inputs or [STARTER_CORPUS]).sample(_CHECKED_ITEMS, 0)
            self._data = (
                ", ".join(map(str, check_inputs)) or "the starter corpus, which the scorer may have been trained on"
            )
        if len(items) < _MIN_ITEMS:
            raise CorpusError(f"--check {self._data}: it has too few replies. Give at least {_MIN_ITEMS}.")
        self._unrelated = [item.context for item in items[:_UNRELATED_CONTEXTS]]
        self._items = items[_UNRELATED_CONTEXTS:]

    def _validation_items(self) -> tuple[str, list[Item]]:
        dialogues = validation_dialogues(self._model.lineage(), "--check")
        return "the scorer's validation data", sample_items(items_of(dialogues), _CHECKED_ITEMS, 0)

    def score(self, exchanges: Sequence[tuple[Conversation, str]]) -> Floats:
        """Score (context, reply) pairs in nats per token. A reply that would fit anywhere scores about 0."""
        pairs = [*exchanges, *((context, reply) for context in self._unrelated for _, reply in exchanges)]
        with ProgressBar("Scoring coherence", len(pairs), "readings") as progress:
            losses = np.array([nats / tokens for nats, tokens in progress.counting(self._model.losses(pairs))])
        related, *unrelated = losses.reshape(1 + len(self._unrelated), -1)
        return np.asarray(np.mean(unrelated, 0) - related)

    def check(self) -> dict[str, Any]:
        """Measure how often the true reply scores above a reply from another dialogue. Chance is 50%."""
        items = self._items
        others = [
            next((other for other in (*items[index:], *items) if other.dialogue != item.dialogue), items[index - 1])
            for index, item in enumerate(items)
        ]
        true = self.score([(item.context, item.reference) for item in items])
        shuffled = self.score([(item.context, other.reference) for item, other in zip(items, others, strict=True)])
        accuracy = mean(50 + 50 * np.sign(true - shuffled), groups_of([item.dialogue for item in items]))
        return {
            "scorer": self._model.name,
            "data": self._data,
            "samples": len(items),
            "accuracy": accuracy.value,
            "interval": accuracy.wilson_interval(len(items)),
            "true_replies": float(true.mean()),
            "shuffled_replies": float(shuffled.mean()),
        }
