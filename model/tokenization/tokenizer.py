"""A lossless SentencePiece tokenizer. A literal `<sep>` in the text stays text, and never becomes a special token."""

import copy
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from transformers import PreTrainedTokenizer

UNKNOWN, PADDING, TURN_END, DOCUMENT_END, SYSTEM_START = "<unk>", "<pad>", "<sep>", "<eod>", "<system>"
SPEAKERS = ("<speaker1>", "<speaker2>")
FACT, BAD = "<fact>", "<bad>"
# A vocabulary cannot grow without resizing the model, so it keeps room for further markers.
RESERVED = (FACT, *SPEAKERS, BAD, *(f"<reserved{index}>" for index in range(7)))
CONTROL_TOKENS = (TURN_END, DOCUMENT_END, SYSTEM_START, *RESERVED)
VOCAB_FILE = "tokenizer.model"

# SentencePiece writes a space as this sign. To tell the two apart, a literal sign is encoded as its bytes.
SPACE_SIGN = "▁"
_SPACE_SIGN_PIECES = [f"<0x{byte:02X}>" for byte in SPACE_SIGN.encode()]


def _chat_template(system_start: str, speakers: tuple[str, ...] = ()) -> str:
    """The Jinja template that is saved for other tools. This package builds its prompts with ChatFormat instead."""
    user, assistant = speakers or ("", "")
    return (
        "{% for message in messages %}"
        f"{{% if message.role in ('system', 'developer') %}}{system_start}{{{{ message.content }}}}{TURN_END}"
        "{% else %}"
        "{% if not loop.first and loop.previtem.role == message.role %}{{ '\\n' }}"
        f"{{% elif message.role == 'assistant' %}}{assistant}{{% else %}}{user}{{% endif %}}"
        "{{ message.content }}"
        f"{{% if loop.last or loop.nextitem.role != message.role %}}{TURN_END}{{% endif %}}"
        "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}"
        f"{{% if messages[-1].role == 'assistant' %}}{user}{{% else %}}{assistant}{{% endif %}}{{% endif %}}"
    )


class PanguDialogueTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": VOCAB_FILE}  # noqa: RUF012 - the base class declares these as plain attributes.
    model_input_names = ["input_ids", "attention_mask"]  # noqa: RUF012

    document_end, system_start, speakers = DOCUMENT_END, SYSTEM_START, SPEAKERS
    control_tokens: tuple[str, ...] = CONTROL_TOKENS

    def __init__(self, vocab_file: str, **kwargs: Any) -> None:
        self._pieces = SentencePieceProcessor(model_proto=Path(vocab_file).read_bytes())
        self._bytes_of = {
            self._pieces.id_to_piece(index): self._piece_bytes(index) for index in range(self._pieces.get_piece_size())
        }
        self._space_sign_ids: list[int] = self._pieces.piece_to_id(_SPACE_SIGN_PIECES)
        defaults = {
            "unk_token": UNKNOWN,
            "pad_token": PADDING,
            "eos_token": TURN_END,
            "extra_special_tokens": [token for token in self.control_tokens if token != TURN_END],
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
            "chat_template": _chat_template(self.system_start),
        }
        super().__init__(**(defaults | kwargs))

    @property
    def marks_speakers(self) -> bool:
        return bool(self.init_kwargs.get("speaker_tokens"))

    def mark_speakers(self, wanted: bool) -> None:
        """The choice is saved with the tokenizer, so that a model is prompted as it was trained."""
        self.init_kwargs["speaker_tokens"] = wanted
        self.chat_template = _chat_template(self.system_start, self.speakers if wanted else ())

    def _piece_bytes(self, index: int) -> bytes:
        piece: str = self._pieces.id_to_piece(index)
        return bytes.fromhex(piece[3:5]) if self._pieces.is_byte(index) else piece.replace(SPACE_SIGN, " ").encode()

    @property
    def vocab_size(self) -> int:
        return len(self._bytes_of)

    def get_vocab(self) -> dict[str, int]:
        return {piece: index for index, piece in enumerate(self._bytes_of)} | self.added_tokens_encoder

    def encode_text(self, text: str) -> list[int]:
        """The same ids as `encode`, but faster, because it skips the token strings."""
        first, *rest = text.split(SPACE_SIGN)
        ids: list[int] = self._pieces.encode(first)
        for part in rest:
            ids += self._space_sign_ids + self._pieces.encode(part)
        return ids

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        return [self._convert_id_to_token(index) for index in self.encode_text(text)]

    def _convert_token_to_id(self, token: str) -> int:
        return int(self._pieces.piece_to_id(token))

    def _convert_id_to_token(self, index: int) -> str:
        return str(self._pieces.id_to_piece(index))

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return b"".join(self._bytes_of.get(token) or token.encode() for token in tokens).decode(errors="replace")

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        """Encode the template's separators as special tokens, and the same strings inside a message as text."""
        tokenizer = copy.copy(self)
        tokenizer.split_special_tokens, tokenizer.sanitize_control_tokens = False, True
        return PreTrainedTokenizer.apply_chat_template(tokenizer, *args, **kwargs)

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory) / (f"{filename_prefix}-{VOCAB_FILE}" if filename_prefix else VOCAB_FILE)
        path.write_bytes(self._pieces.serialized_model_proto())
        return (str(path),)
