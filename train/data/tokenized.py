"""Tokenized examples, in a memory-mapped `datasets` cache that is keyed by content.

The environment variable HF_DATASETS_CACHE says where the cache is.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
from datasets.exceptions import DatasetGenerationError
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.readers.inputs import Selection
from pangu_dialogue.data_pipeline.records import VALID, content_hash
from pangu_dialogue.data_pipeline.splits import held_out, validation_hashes
from pangu_dialogue.errors import CorpusError, PanguDialogueError
from pangu_dialogue.folders import explaining_full_disk, json_digest
from pangu_dialogue.model.tokenization.chat_format import FORMAT_REVISION, ChatFormat, Example
from pangu_dialogue.model.tokenization.separators import separators_of
from pangu_dialogue.train.data.plan import StageData

_FEATURES = datasets.Features(
    {
        "ids": datasets.List(datasets.Value("int32")),
        "supervised": datasets.List(datasets.Value("bool")),
        "is_cut": datasets.Value("bool"),
        "length": datasets.Value("int32"),
        "record_hash": datasets.Value("int64"),  # Stored as signed: `datasets` rejects 2**63 and above.
        "starts_record": datasets.Value("bool"),
        "train_only": datasets.Value("bool"),
    }
)


class Origin(NamedTuple):
    """The record that an example was made from. Validation holds out whole records."""

    record_hash: int = 0
    starts_record: bool = False
    train_only: bool = False


@dataclass(frozen=True)
class TokenizedCorpus:
    """The examples at `indices` of a cached table. Batches are planned from `lengths`, without reading tokens."""

    table: datasets.Dataset
    indices: NDArray[np.int64]
    lengths: NDArray[np.int32]
    record_hashes: NDArray[np.uint64]

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    @property
    def cut_dialogues(self) -> int:
        starts, is_cut = (self.table.data.column(name).to_numpy() for name in ("starts_record", "is_cut"))
        return int((starts & is_cut)[self.indices].sum())

    def held_out_hashes(self, stage: StageData, share: float) -> NDArray[np.uint64]:
        """The hashes of the records that are held out for validation. Call it before taking a `subset`."""
        if stage.began_in_version == 1:
            held = held_out(self.record_hashes, share, VALID)
            return self.record_hashes[held & ~held.all()]
        starts, train_only = (self.table.data.column(name).to_numpy() for name in ("starts_record", "train_only"))
        return validation_hashes(self.record_hashes[starts], train_only[starts], share)

    def subset(self, chosen: NDArray[np.bool_]) -> "TokenizedCorpus":
        return replace(
            self, indices=self.indices[chosen], lengths=self.lengths[chosen], record_hashes=self.record_hashes[chosen]
        )

    def examples(self, indices: Sequence[int]) -> list[Example]:
        columns = self.table[self.indices[list(indices)].tolist()]
        return list(map(Example, columns["ids"], columns["supervised"]))


# Each corpus with its weight in a mixture. Without any weights, corpora count by their size.
WeightedCorpora = list[tuple[TokenizedCorpus, float | None]]


def tokenize(selection: Selection, stage: StageData, chat_format: ChatFormat) -> TokenizedCorpus:
    def examples() -> Iterator[tuple[Example, Origin]]:
        for record in stage.records(selection):
            record_hash = content_hash(record)
            for index, example in enumerate(chat_format.examples(record, stage.replies)):
                yield example, Origin(record_hash, index == 0, record.train_only)

    corpus = cached_corpus(examples, selection.input.name, stage.cache_key(selection), chat_format)
    if not corpus:
        raise CorpusError(
            f"{selection}: the corpus has nothing to learn from. A dialogue needs a turn and a reply to it."
        )
    return corpus


class _NoExamples(Exception):
    """`datasets` cannot store an empty table."""


def cached_corpus(
    examples: Callable[[], Iterable[tuple[Example, Origin]]], name: str, key: object, chat_format: ChatFormat
) -> TokenizedCorpus | None:
    """Load the examples from the cache, or make and store them. Returns None if there are none.

    `key` is JSON of everything that the examples depend on, apart from the chat format.
    """

    def rows() -> Iterator[dict[str, Any]]:
        example = None
        with ProgressBar(f"Tokenising {name}", None, "examples") as progress:
            for example, origin in progress.counting(examples()):
                signed = int(np.uint64(origin.record_hash).view(np.int64))
                yield {**vars(example), **origin._asdict(), "length": len(example.ids), "record_hash": signed}
        if example is None:
            raise _NoExamples

    datasets.disable_progress_bars()
    cache = Path(datasets.config.HF_DATASETS_CACHE)
    with explaining_full_disk(cache, "run the same command again, or set HF_DATASETS_CACHE"):
        try:
            table = datasets.Dataset.from_generator(
                rows, _FEATURES, cache_dir=str(cache), fingerprint=_cache_key(key, chat_format)
            )
        except DatasetGenerationError as error:
            if isinstance(error.__cause__, _NoExamples):
                return None
            if isinstance(error.__cause__, PanguDialogueError | OSError):
                raise error.__cause__ from None
            raise
    lengths, hashes = (table.data.column(name).to_numpy() for name in ("length", "record_hash"))
    return TokenizedCorpus(
        table.remove_columns(["length", "record_hash"]), np.arange(len(table)), lengths, hashes.view(np.uint64)
    )


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    return json_digest([sorted(tokenizer.get_vocab().items()), separators_of(tokenizer).to_json()])


def _cache_key(key: object, chat_format: ChatFormat) -> str:
    return json_digest([FORMAT_REVISION, key, tokenizer_fingerprint(chat_format.tokenizer), chat_format.context_tokens])
