"""Turns single tokens into bytes, so that text can be built up one token at a time."""

import re
from functools import cache

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE, as in GPT-2, writes each byte as one printable character.
_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class Detokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._anchor_length = len(self._decode(self._anchor))
        self.token_bytes = cache(self._token_bytes)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _token_bytes(self, token: int, is_first: bool = False) -> bytes:
        # Some tokenizers drop the leading space of a text. To keep it, later tokens are decoded after an anchor token.
        text = self._decode([token]) if is_first else self._decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" not in text:
            return text.encode()
        # The token holds only a part of a character, so its bytes are read from the vocabulary.
        piece = str(self._tokenizer.convert_ids_to_tokens(token))
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return bytes(map(_BYTE_OF_CHARACTER.__getitem__, piece)) if set(piece) <= _BYTE_OF_CHARACTER.keys() else b""
