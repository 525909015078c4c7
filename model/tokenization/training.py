"""Train the tokenizer on the user's corpus."""

import io
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from sentencepiece import SentencePieceTrainer

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.records import Record
from pangu_dialogue.errors import ConfigError, CorpusError
from pangu_dialogue.folders import FolderKind
from pangu_dialogue.model.tokenization.tokenizer import (
    CONTROL_TOKENS,
    PADDING,
    SPACE_SIGN,
    UNKNOWN,
    VOCAB_FILE,
    PanguDialogueTokenizer,
)

TOKENIZER_FOLDER = FolderKind("tokenizer folder", "pangu_dialogue.json")
MIN_VOCAB_SIZE = 512
_FIXED_PIECES = 256 + 2 + len(CONTROL_TOKENS)
_MAX_SAMPLE_LINES = 1_000_000
_LINE_CHARS = 256
# SentencePiece's trainer treats these characters specially, so they get no piece and are encoded as bytes.
_UNTRAINABLE = frozenset(f"\x00\t\n\r▅{SPACE_SIGN}")


def train_tokenizer(
    records: Iterable[Record], folder: Path, vocab_size: int, *, inputs: Sequence[Path] = (), overwrite: bool = False
) -> PanguDialogueTokenizer:
    """A corpus too small to fill `vocab_size` gets a smaller vocabulary. `inputs` is where the records are from."""
    if vocab_size < MIN_VOCAB_SIZE:
        raise ConfigError(
            f"The vocabulary size is {vocab_size}, too small for all bytes. Use {MIN_VOCAB_SIZE} or more."
        )
    with TOKENIZER_FOLDER.create(folder, inputs, overwrite=overwrite) as staging:
        lines = _without_rare_characters(_sample_lines(records), keep=vocab_size - _FIXED_PIECES - 1)
        if not lines:
            raise CorpusError("The corpus holds no text to train a tokenizer on. Give one with dialogues in it.")
        (staging / VOCAB_FILE).write_bytes(_train_pieces(lines, vocab_size))
        tokenizer = PanguDialogueTokenizer(str(staging / VOCAB_FILE))
        tokenizer.save_pretrained(staging)
        TOKENIZER_FOLDER.write_manifest(staging, {"vocab_size": tokenizer.vocab_size})
    return tokenizer


def _lines(records: Iterable[Record]) -> Iterator[str]:
    for record in records:
        for text in record.texts:
            yield from (text[start : start + _LINE_CHARS] for start in range(0, len(text), _LINE_CHARS))


def _sample_lines(records: Iterable[Record]) -> list[str]:
    """Reservoir sampling bounds the memory. The seed is fixed, so every host trains the same tokenizer."""
    rng = random.Random(0)
    sample: list[str] = []
    with ProgressBar("Sampling text for the tokenizer", None, "lines") as progress:
        for seen, line in enumerate(_lines(records), start=1):
            if len(sample) < _MAX_SAMPLE_LINES:
                sample.append(line)
            elif (slot := rng.randrange(seen)) < _MAX_SAMPLE_LINES:
                sample[slot] = line
            if seen % 10_000 == 0:
                progress.advance(10_000)
    return sample


def _without_rare_characters(lines: list[str], keep: int) -> list[str]:
    """Split the lines at all but the `keep` commonest characters, which is as many as the vocabulary has room for."""
    counts = Counter(character for line in lines for character in line if character not in _UNTRAINABLE)
    rare = counts.keys() - {" ", *(character for character, _ in counts.most_common(keep))}
    cuts = dict.fromkeys(map(ord, rare | _UNTRAINABLE), "\n")
    return [part for line in lines for part in line.translate(cuts).split("\n") if part.strip()]


def _train_pieces(lines: list[str], vocab_size: int) -> bytes:
    model = io.BytesIO()
    SentencePieceTrainer.train(
        # The extra line guarantees a piece for the space, which would otherwise be encoded as the bytes of ▁.
        sentence_iterator=iter([*lines, " "]),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        hard_vocab_limit=False,
        character_coverage=1.0,
        max_sentencepiece_length=8,
        split_digits=True,
        # The next four options make the tokenizer lossless.
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=False,
        unk_id=0,
        unk_piece=UNKNOWN,
        pad_id=1,
        pad_piece=PADDING,
        bos_id=-1,
        eos_id=-1,
        control_symbols=list(CONTROL_TOKENS),
        minloglevel=2,
    )
    return model.getvalue()
