"""Mix a stage's tokenized corpora, its auxiliary tasks and the replay of earlier stages by their shares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pangu_dialogue.model.tokenization.chat_format import ChatFormat, Example
from pangu_dialogue.train.config import RunConfig
from pangu_dialogue.train.data.auxiliary import tokenize_auxiliary_tasks
from pangu_dialogue.train.data.packing import ExampleRef, passes_per_epoch
from pangu_dialogue.train.data.plan import DataPlan, StageData
from pangu_dialogue.train.data.tokenized import TokenizedCorpus, WeightedCorpora, tokenize


@dataclass(frozen=True)
class Mixture:
    """Corpora, and how many times an epoch passes over each."""

    corpora: list[TokenizedCorpus]
    passes: list[float]

    @classmethod
    def of(cls, weighted: WeightedCorpora) -> "Mixture":
        corpora, weights = [corpus for corpus, _ in weighted], [weight for _, weight in weighted]
        return cls(corpora, passes_per_epoch([corpus.tokens for corpus in corpora], weights))

    @property
    def tokens(self) -> float:
        return sum(corpus.tokens * passes for corpus, passes in zip(self.corpora, self.passes, strict=True))

    def with_shares(self, others: Sequence[tuple["Mixture", float]]) -> "Mixture":
        """Add other mixtures. Each gets the given share of all tokens, whatever its size."""
        corpora, all_passes = list(self.corpora), list(self.passes)
        tokens = self.tokens / (1 - sum(share for _, share in others))
        for other, share in others:
            corpora += other.corpora
            all_passes += [passes * tokens * share / other.tokens for passes in other.passes]
        return Mixture(corpora, all_passes)

    def examples(self, refs: Sequence[ExampleRef]) -> list[Example]:
        """Read the examples in the order of `refs`, with one read for each corpus."""
        read = {
            number: iter(self.corpora[number].examples([index for corpus, index in refs if corpus == number]))
            for number in {corpus for corpus, _ in refs}
        }
        return [next(read[corpus]) for corpus, _ in refs]


class TokenizedData:
    """All the mixtures of a run. `new` is the stage's plain data, and `train` adds auxiliary tasks and replay to it."""

    def __init__(self, plan: DataPlan, chat_format: ChatFormat, config: RunConfig) -> None:
        self.new, self.valid = _tokenize_stage(plan.new, chat_format, is_trained_on=True)
        tasks = tokenize_auxiliary_tasks(plan.new, chat_format, config)
        self.auxiliary_valid = {task.name: Mixture.of(task.valid) for task in tasks if task.valid}
        with_tasks = self.new.with_shares([(Mixture.of(task.train), task.share) for task in tasks])
        earlier = {
            stage.name: _tokenize_stage(stage, chat_format, is_trained_on=bool(plan.replayed)) for stage in plan.earlier
        }
        # The earlier stages split the replay evenly, so that a large one does not crowd out a small one.
        replayed = [(earlier[stage.name][0], plan.replay_share / len(plan.replayed)) for stage in plan.replayed]
        self.train = with_tasks.with_shares(replayed)
        self.earlier_valid = {name: valid for name, (_, valid) in earlier.items() if valid.corpora}


def _tokenize_stage(stage: StageData, chat_format: ChatFormat, *, is_trained_on: bool) -> tuple[Mixture, Mixture]:
    """Returns the stage's training and validation data."""
    train, valid = [], [(tokenize(part.selection, stage, chat_format), part.weight) for part in stage.valid]
    for part in stage.train:
        if is_trained_on or part.holdout:
            corpus = tokenize(part.selection, stage, chat_format)
            is_held_out = np.isin(corpus.record_hashes, corpus.held_out_hashes(stage, part.holdout))
            if is_held_out.any():
                valid.append((corpus.subset(is_held_out), None))
                corpus = corpus.subset(~is_held_out)
            train.append((corpus, part.weight))
    return Mixture.of(train), Mixture.of(valid)
