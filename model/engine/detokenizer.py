"""The bytes that each token adds to a reply."""

import re
from functools import cache

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF_SIGN = {sign: byte for byte, sign in bytes_to_unicode().items()}


class Spelling:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode("a", add_special_tokens=False)[-1:]
        self._anchor_length = len(self._decode(self._anchor))
        self.of = cache(self._of)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _of(self, token: int, is_first: bool = False) -> bytes:
        """Some tokenizers drop the space before a first word, so any later token is decoded behind another."""
        text = self._decode([token]) if is_first else self._decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" not in text:
            return text.encode()
        piece = str(self._tokenizer.convert_ids_to_tokens(token))
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return bytes(map(_BYTE_OF_SIGN.__getitem__, piece)) if set(piece) <= _BYTE_OF_SIGN.keys() else b""
