"""The batches of each step: planned by `packing` from lengths alone, and then read once, in their final order."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from operator import itemgetter

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.model.ops.packed_attention import BLOCK_TOKENS
from pangu_dialogue.model.tokenization.chat_format import Example
from pangu_dialogue.train.config import RunConfig, TrainConfig
from pangu_dialogue.train.data.mixing import Mixture
from pangu_dialogue.train.data.packing import (
    Position,
    Row,
    attention_order,
    endless_rows,
    epoch_rows,
    micro_batches_of_rank,
)

# A rank with no examples runs this one, which has no loss, because it must still join the others' collectives.
_PLACEHOLDER = Example([0, 0], [False, False])
_BY_CORPUS = itemgetter(0)


class MicroBatch:
    """The examples of one forward pass. It is not a list, because DeepSpeed would search a list for tensors."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = list(examples) or [_PLACEHOLDER]
        # An example's last token is only a target, so the network never reads it.
        self.lengths = [len(example.ids) - 1 for example in self.examples]
        self.supervised_tokens = sum(sum(example.supervised) for example in examples)


@dataclass(frozen=True)
class BatchShape:
    """`rows_per_step` counts all ranks. One rank takes `micro_batches` of `rows_at_once` rows each."""

    row_tokens: int
    rows_per_step: int
    rows_at_once: int
    micro_batches: int

    @classmethod
    def of(cls, config: TrainConfig, row_tokens: int, ranks: int) -> "BatchShape":
        rows_per_step = max(1, config.batch_tokens // row_tokens)
        rows_per_rank = -(-rows_per_step // ranks)
        rows_at_once = min(rows_per_rank, max(1, config.micro_batch_tokens // row_tokens))
        return cls(row_tokens, rows_per_step, rows_at_once, -(-rows_per_rank // rows_at_once))


@dataclass(frozen=True)
class StepBatch:
    """This rank's data for one step. `of_rank` reads another rank's, so that a watchdog can recompute its work."""

    micro_batches: list[MicroBatch]
    of_rank: Callable[[int], list[MicroBatch]]
    seed: tuple[int, ...]
    next_position: Position

    def seed_of(self, rank: int) -> int:
        """The seed for dropout. It follows from the position in the data, so checkpoints need no random state."""
        return int(np.random.SeedSequence([*self.seed, rank]).generate_state(1)[0])


class BatchLoader:
    """Every rank plans the same rows from the same seed, and reads the tokens of its share only."""

    def __init__(self, config: RunConfig, row_tokens: int, rank: int, ranks: int, *, packed: bool = True) -> None:
        self.shape = BatchShape.of(config.train, row_tokens, ranks)
        self._rank, self._ranks, self._seed, self._packed = rank, ranks, config.seed, packed
        self._max_epochs = config.train.max_epochs
        self._valid_rows = max(1, config.train.valid_tokens // row_tokens)

    def steps_per_epoch(self, data: Mixture) -> float:
        """An estimate: it ignores the little room that packing leaves unused."""
        examples = sum(len(corpus.lengths) * passes for corpus, passes in zip(data.corpora, data.passes, strict=True))
        return (data.tokens / self.shape.row_tokens if self._packed else examples) / self.shape.rows_per_step

    def training(self, data: Mixture, start: Position, steps_done: int = 0) -> Iterator[StepBatch]:
        """An endless stream of steps. The step that reaches `max_epochs` has only the rows up to that point."""
        rows = endless_rows(self._lengths(data), data.passes, self.shape.row_tokens, self._seed, start)
        size, epochs = self.shape.rows_per_step, self._max_epochs or math.inf
        most_rows = epochs * self.steps_per_epoch(data) * size
        for first in count(steps_done * size + 1, size):
            step = list(islice(rows, size))
            within = (at.epoch + 1 <= epochs or number <= most_rows for number, (_, at) in enumerate(step, first))
            step = step[: max(1, sum(within))]
            # DeepSpeed updates only after its fixed number of micro-batches, so a short step gets empty rows.
            filled = [row for row, _ in step] + [Row()] * (size - len(step))
            of_rank, position = partial(self._read, data, filled), step[-1][1]
            yield StepBatch(of_rank(self._rank), of_rank, (self._seed, *position), position)

    def validation(self, data: Mixture) -> list[MicroBatch]:
        """This rank's share of the validation rows. They do not depend on the run's seed."""
        return self._read(data, self._validation_rows(data), self._rank)

    def validation_examples(self, data: Mixture, count: int) -> list[Example]:
        """The first `count` validation examples, which are the same on every rank."""
        return data.examples(sorted(islice(chain(*self._validation_rows(data)), count), key=_BY_CORPUS))

    def _validation_rows(self, data: Mixture) -> list[Row]:
        if not data.corpora:
            return []
        rows = epoch_rows(self._lengths(data), data.passes, self.shape.row_tokens, 0, Position())
        return [row for row, _ in islice(rows, self._valid_rows)]

    def _lengths(self, data: Mixture) -> list[NDArray[np.int32]]:
        """The room that each example takes in a row. Without packing, that is the whole row."""
        return [
            corpus.lengths if self._packed else np.full_like(corpus.lengths, self.shape.row_tokens)
            for corpus in data.corpora
        ]

    def _read(self, data: Mixture, rows: Sequence[Row], rank: int) -> list[MicroBatch]:
        micro_batches = []
        for refs in micro_batches_of_rank(rows, rank, self._ranks, self.shape.rows_at_once):
            # The order decides where dropout falls. Changing it would change the losses of a resumed run.
            refs.sort(key=_BY_CORPUS)
            input_lengths = [int(data.corpora[corpus].lengths[index]) - 1 for corpus, index in refs]
            ordered = [refs[index] for index in attention_order(input_lengths, BLOCK_TOKENS)]
            micro_batches.append(MicroBatch(data.examples(ordered)))
        return micro_batches
