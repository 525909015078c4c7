"""From a plan of the data to the batches of each step."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.model.tokenization.chat_format import ChatFormat, Example
from pangu_dialogue.train.backend.ranks import Rank
from pangu_dialogue.train.config import DataConfig, RunConfig, TrainConfig
from pangu_dialogue.train.data.auxiliary_data import tokenize_lessons
from pangu_dialogue.train.data.packing import Position, Row, deal, endless_rows, epoch_rows, passes_per_epoch
from pangu_dialogue.train.data.plan import DataPlan, Part, StageData
from pangu_dialogue.train.data.tokenized import TokenizedCorpus, tokenize
from pangu_dialogue.train.objectives.language_modelling import MicroBatch


@dataclass(frozen=True)
class Mix:
    """Corpora, and how often an epoch goes through each."""

    corpora: list[TokenizedCorpus]
    passes: list[float]

    @classmethod
    def of(cls, weighted: Sequence[tuple[TokenizedCorpus, float | None]]) -> "Mix":
        corpora, weights = [corpus for corpus, _ in weighted], [weight for _, weight in weighted]
        return cls(corpora, passes_per_epoch([corpus.tokens for corpus in corpora], weights))

    @property
    def tokens(self) -> float:
        return sum(corpus.tokens * passes for corpus, passes in zip(self.corpora, self.passes, strict=True))

    def with_shares(self, others: Sequence[tuple["Mix", float]]) -> "Mix":
        """Each of the others gets its share of the tokens, whatever its size."""
        corpora, passes = list(self.corpora), list(self.passes)
        tokens = self.tokens / (1 - sum(share for _, share in others))
        for mix, share in others:
            corpora += mix.corpora
            passes += [each * tokens * share / mix.tokens for each in mix.passes]
        return Mix(corpora, passes)

    def examples(self, rows: Sequence[Row]) -> list[Example]:
        refs = list(chain(*rows))
        wanted = [[index for corpus, index in refs if corpus == number] for number in range(len(self.corpora))]
        return [each for corpus, own in zip(self.corpora, wanted, strict=True) if own for each in corpus.examples(own)]


def _tokenize_stage(stage: StageData, chat_format: ChatFormat, config: DataConfig, trains: bool) -> tuple[Mix, Mix]:
    """What is trained on, and what is validated on."""

    def corpus_of(part: Part) -> TokenizedCorpus:
        return tokenize(part.selection, stage, chat_format, config.cache_dir)

    train, valid = [], [(corpus_of(part), part.weight) for part in stage.valid]
    for part in stage.train:
        if trains or part.holdout:
            corpus = corpus_of(part)
            held = np.isin(corpus.record_hashes, corpus.held_hashes(stage, part.holdout))
            if held.any():
                valid.append((corpus.subset(held), None))
                corpus = corpus.subset(~held)
            train.append((corpus, part.weight))
    return Mix.of(train), Mix.of(valid)


class TokenizedData:
    def __init__(self, plan: DataPlan, chat_format: ChatFormat, config: RunConfig) -> None:
        data = config.data
        self.new, self.valid = _tokenize_stage(plan.new, chat_format, data, trains=True)
        lessons = tokenize_lessons(plan.new, chat_format, config)
        self.lesson_valid = {each.name: Mix.of(each.valid) for each in lessons if each.valid}
        own = self.new.with_shares([(Mix.of(each.train), each.share) for each in lessons])
        earlier = {each.name: _tokenize_stage(each, chat_format, data, bool(plan.replayed)) for each in plan.earlier}
        # The earlier stages split the replay evenly, so that a large one does not drown a small one.
        replayed = [(earlier[stage.name][0], plan.replay_share / len(plan.replayed)) for stage in plan.replayed]
        self.train = own.with_shares(replayed)
        self.earlier_valid = {name: valid for name, (_, valid) in earlier.items() if valid.corpora}


@dataclass(frozen=True)
class BatchShape:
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
    """This rank's micro-batches, the means to make any other rank's, and the position after them."""

    micro_batches: list[MicroBatch]
    of_rank: Callable[[int], list[MicroBatch]]
    seed: tuple[int, ...]
    next_position: Position

    def seed_of(self, rank: int) -> int:
        """Dropout follows from the position in the data, so a resumed run needs no saved random state."""
        return int(np.random.SeedSequence([*self.seed, rank]).generate_state(1)[0])


class Batches:
    """Every rank plans the same rows from the same seed, and fetches the tokens of its own."""

    def __init__(self, config: RunConfig, row_tokens: int, rank: Rank, *, packed: bool = True) -> None:
        self.shape = BatchShape.of(config.train, row_tokens, rank.count)
        self._rank, self._seed, self._packed = rank, config.seed, packed
        self._max_epochs = config.train.max_epochs
        self._valid_rows = max(1, config.train.valid_tokens // row_tokens)

    def steps_per_epoch(self, mix: Mix) -> float:
        """Close, not exact: it ignores the little room that packing leaves unused."""
        examples = sum(len(corpus.rows) * passes for corpus, passes in zip(mix.corpora, mix.passes, strict=True))
        return (mix.tokens / self.shape.row_tokens if self._packed else examples) / self.shape.rows_per_step

    def training(self, mix: Mix, start: Position, steps_done: int = 0) -> Iterator[StepBatch]:
        """The step that reaches `max_epochs` has only the rows up to there."""
        rows = endless_rows(self._lengths(mix), mix.passes, self.shape.row_tokens, self._seed, start)
        size, epochs = self.shape.rows_per_step, self._max_epochs or math.inf
        most_rows = epochs * self.steps_per_epoch(mix) * size
        for first in count(steps_done * size + 1, size):
            step = list(islice(rows, size))
            within = (at.epoch + 1 <= epochs or number <= most_rows for number, (_, at) in enumerate(step, first))
            step = step[: max(1, sum(within))]
            # DeepSpeed updates only after its fixed number of micro-batches, so a short step gets empty rows.
            filled = [row for row, _ in step] + [Row()] * (size - len(step))
            of_rank, position = partial(self._fetch, mix, filled), step[-1][1]
            yield StepBatch(of_rank(self._rank.index), of_rank, (self._seed, *position), position)

    def validation(self, mix: Mix) -> list[MicroBatch]:
        """The same rows in every run. Empty if the mix is."""
        return self._fetch(mix, self._validation_rows(mix), self._rank.index)

    def validation_examples(self, mix: Mix, count: int) -> list[Example]:
        """The same few on every rank."""
        return mix.examples([list(islice(chain(*self._validation_rows(mix)), count))])

    def _validation_rows(self, mix: Mix) -> list[Row]:
        rows = epoch_rows(self._lengths(mix), mix.passes, self.shape.row_tokens, 0, Position()) if mix.corpora else ()
        return [row for row, _ in islice(rows, self._valid_rows)]

    def _lengths(self, mix: Mix) -> list[NDArray[np.int32]]:
        """Unpacked, each example counts as a whole row."""
        lengths = [corpus.lengths for corpus in mix.corpora]
        return lengths if self._packed else [np.full_like(each, self.shape.row_tokens) for each in lengths]

    def _fetch(self, mix: Mix, rows: Sequence[Row], rank: int) -> list[MicroBatch]:
        dealt = deal(rows, rank, self._rank.count, self.shape.rows_at_once)
        return [MicroBatch(mix.examples(own)) for own in dealt]
