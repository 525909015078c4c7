"""From the config's data keys to the batches of each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from pangu_dialogue.data_pipeline.holdout import held_out
from pangu_dialogue.data_pipeline.reading.inputs import Input, Selection
from pangu_dialogue.data_pipeline.records import STARTER_CORPUS, VALID
from pangu_dialogue.model.chat_format import ChatFormat
from pangu_dialogue.model.loss import PackedRows, pack_rows
from pangu_dialogue.train.packing import Row, deal, endless_rows, epoch_rows, passes_per_epoch
from pangu_dialogue.train.ranks import Rank
from pangu_dialogue.train.run_config import DataConfig, RunConfig, WeightedInput
from pangu_dialogue.train.tokenized import TokenizedCorpus, tokenize


class Part(NamedTuple):
    selection: Selection
    weight: float | None
    holds_out: bool = False


@dataclass(frozen=True)
class DataPlan:
    """Which split of which input is trained on and validated on."""

    train: list[Part]
    valid: list[Part]

    @classmethod
    def of(cls, config: DataConfig) -> "DataPlan":
        train = []
        valid = [Part(Input(entry.path).for_validation(), entry.weight) for entry in config.valid or ()]
        for entry in config.train or [WeightedInput(path=STARTER_CORPUS)]:
            source = Input(entry.path)
            selection = source.for_training()
            has_own_valid = source.has(VALID) and selection.split != VALID
            train.append(Part(selection, entry.weight, holds_out=not (config.valid or has_own_valid)))
            if has_own_valid and not config.valid:
                valid.append(Part(source.for_validation(), None))
        return cls(train, valid)

    def describe(self) -> Iterator[str]:
        for part in self.train:
            if part.selection.input.path == STARTER_CORPUS:
                yield "Training on the starter corpus (model-written). Set data.train to use your own."
            elif part.selection.split == VALID:
                yield f"{part.selection.input.path} has no train split, so training uses its dev (valid) split."
            else:
                yield f"Training on {part.selection}."


class RunData:
    """Every rank plans the same rows from the same seed, and fetches the tokens of its own."""

    def __init__(self, plan: DataPlan, chat_format: ChatFormat, config: RunConfig, rank: Rank) -> None:
        self._rank, self._seed, self._row_tokens = rank, config.seed, chat_format.context_tokens
        self.rows_per_step = max(1, config.train.batch_tokens // self._row_tokens)
        self._rows_at_once = max(1, config.train.micro_batch_tokens // self._row_tokens)
        self._valid_rows = max(1, config.train.valid_tokens // self._row_tokens)

        self._train: list[TokenizedCorpus] = []
        self._valid = [tokenize(part.selection, chat_format, config.data.cache_dir) for part in plan.valid]
        valid_weights = [part.weight for part in plan.valid]
        for part in plan.train:
            corpus = tokenize(part.selection, chat_format, config.data.cache_dir)
            held = held_out(corpus.record_hashes, config.data.holdout if part.holds_out else 0, VALID)
            if held.any() and not held.all():
                self._valid.append(corpus.subset(held))
                valid_weights.append(None)
                corpus = corpus.subset(~held)
            self._train.append(corpus)
        self._passes = passes_per_epoch([corpus.tokens for corpus in self._train], [part.weight for part in plan.train])
        self._valid_passes = passes_per_epoch([corpus.tokens for corpus in self._valid], valid_weights)

    @property
    def train_tokens(self) -> int:
        return sum(corpus.tokens for corpus in self._train)

    @property
    def steps_per_epoch(self) -> float:
        """Close, not exact: it ignores the little room that packing leaves unused."""
        return self.train_tokens / (self.rows_per_step * self._row_tokens)

    @property
    def micro_batches_per_step(self) -> int:
        return len(deal([[]] * self.rows_per_step, self._rank.index, self._rank.count, self._rows_at_once))

    def training_batches(self, steps_done: int) -> Iterator[list[PackedRows]]:
        """This rank's micro-batches for each step after `steps_done`."""
        rows = endless_rows([corpus.lengths for corpus in self._train], self._passes, self._row_tokens, self._seed)
        rows = islice(rows, steps_done * self.rows_per_step, None)
        while True:
            yield self._fetch(self._train, list(islice(rows, self.rows_per_step)))

    def validation_batches(self) -> list[PackedRows]:
        """The same rows at every call. Empty if the run has no validation data."""
        if not self._valid:
            return []
        lengths = [corpus.lengths for corpus in self._valid]
        rows = epoch_rows(lengths, self._valid_passes, self._row_tokens, np.random.default_rng(0))
        return self._fetch(self._valid, list(islice(rows, self._valid_rows)))

    def _fetch(self, corpora: Sequence[TokenizedCorpus], rows: Sequence[Row]) -> list[PackedRows]:
        return [
            pack_rows([[corpora[corpus].example(index) for corpus, index in row] for row in micro_batch])
            for micro_batch in deal(rows, self._rank.index, self._rank.count, self._rows_at_once)
        ]
