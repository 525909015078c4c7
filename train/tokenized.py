"""Tokenised examples in a memory-mapped `datasets` cache, keyed by content."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import xxhash
from datasets.exceptions import DatasetGenerationError
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.conversation import LossTurns
from pangu_dialogue.data_pipeline.reading.inputs import Selection
from pangu_dialogue.data_pipeline.records import content_hash
from pangu_dialogue.errors import CorpusError, PanguDialogueError
from pangu_dialogue.model.chat_format import FORMAT_REVISION, ChatFormat, Example
from pangu_dialogue.model.separators import separators_of

_FEATURES = datasets.Features(
    {
        "ids": datasets.List(datasets.Value("int32")),
        "supervised": datasets.List(datasets.Value("bool")),
        "length": datasets.Value("int32"),
        "record_hash": datasets.Value("int64"),  # The same bits, signed: `datasets` cannot write the upper half.
    }
)


@dataclass(frozen=True)
class TokenizedCorpus:
    """Some rows of a cached table. Batches are planned from `lengths` alone, without touching the tokens."""

    table: datasets.Dataset
    rows: NDArray[np.int64]
    lengths: NDArray[np.int32]
    record_hashes: NDArray[np.uint64]

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    def subset(self, chosen: NDArray[np.bool_]) -> "TokenizedCorpus":
        return replace(
            self, rows=self.rows[chosen], lengths=self.lengths[chosen], record_hashes=self.record_hashes[chosen]
        )

    def examples(self, indices: Sequence[int]) -> list[Example]:
        columns = self.table[self.rows[list(indices)].tolist()]
        return list(map(Example, columns["ids"], columns["supervised"]))


def tokenize(
    selection: Selection, chat_format: ChatFormat, loss_turns: LossTurns, cache_dir: Path | None
) -> TokenizedCorpus:
    def examples() -> Iterator[tuple[Example, int]]:
        for record in selection:
            record_hash = content_hash(record)
            yield from ((example, record_hash) for example in chat_format.examples(record, loss_turns))

    corpus = cached_corpus(examples, selection.input.name, (selection.fingerprint, loss_turns), chat_format, cache_dir)
    if not corpus:
        raise CorpusError(f"{selection}: the corpus has nothing to learn from. A dialogue needs two turns.")
    return corpus


class _NoExamples(Exception):
    """`datasets` cannot store an empty table."""


def cached_corpus(
    examples: Callable[[], Iterable[tuple[Example, int]]],
    name: str,
    key: object,
    chat_format: ChatFormat,
    cache_dir: Path | None,
) -> TokenizedCorpus | None:
    """Each example comes with its record's hash. `key` is all that they depend on, besides the chat format."""

    def rows() -> Iterator[dict[str, Any]]:
        example = None
        with ProgressBar(f"Tokenising {name}", None, "examples") as progress:
            for example, record_hash in progress.counting(examples()):
                signed = int(np.uint64(record_hash).view(np.int64))
                yield {**vars(example), "length": len(example.ids), "record_hash": signed}
        if example is None:
            raise _NoExamples

    datasets.disable_progress_bars()
    try:
        table = datasets.Dataset.from_generator(
            rows,
            _FEATURES,
            cache_dir=cache_dir and str(cache_dir),
            fingerprint=_cache_key(key, chat_format),
        )
    except DatasetGenerationError as error:
        if isinstance(error.__cause__, _NoExamples):
            return None
        if isinstance(error.__cause__, PanguDialogueError | OSError):
            raise error.__cause__ from None
        raise
    lengths, hashes = (table.data.column(name).to_numpy() for name in ("length", "record_hash"))
    return TokenizedCorpus(
        table.select_columns(["ids", "supervised"]), np.arange(len(table)), lengths, hashes.view(np.uint64)
    )


def tokenizer_fingerprint(tokenizer: PreTrainedTokenizerBase) -> str:
    return xxhash.xxh3_128_hexdigest(ascii((sorted(tokenizer.get_vocab().items()), separators_of(tokenizer))).encode())


def _cache_key(key: object, chat_format: ChatFormat) -> str:
    parts = (FORMAT_REVISION, key, tokenizer_fingerprint(chat_format.tokenizer), chat_format.context_tokens)
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())
