"""The original PanGu-α tokenizer, which the published weights need."""

from typing import Any

from pangu_dialogue.data_pipeline.words import cut_words
from pangu_dialogue.model.tokenization.tokenizer import PADDING, SPACE_SIGN, TURN_END, PanguDialogueTokenizer

_HIDE_SPACES, _SHOW_SPACES = str.maketrans(" \n", "▂▃"), str.maketrans("▂▃", " \n", SPACE_SIGN)


class PanguAlphaTokenizer(PanguDialogueTokenizer):
    """Cuts text into words with jieba, then applies SentencePiece.

    It is lossy: full-width punctuation is decoded as ASCII, and emoji are lost. A literal `<sep>` in the text is never
    read as the special token, because jieba splits it at the brackets.
    """

    # The vocabulary is fixed, so the chat format reuses special tokens that are already in it.
    document_end, system_start, speakers = "<eot>", "<s>", ("</s>", "<mask>")
    control_tokens = (TURN_END, "<eot>", "<s>", "</s>", "<mask>", "<eod>")

    def __init__(self, vocab_file: str, **kwargs: Any) -> None:
        super().__init__(vocab_file, **kwargs)
        if self._pieces.piece_to_id(["▃", "▂", TURN_END, PADDING, self.document_end]) != [3, 4, 5, 6, 9]:
            raise ValueError("its special tokens are not where PanGu-α has them")

    def encode_text(self, text: str) -> list[int]:
        ids: list[int] = self._pieces.encode(" ".join(word.translate(_HIDE_SPACES) for word in cut_words(text)))
        return ids

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return "".join(tokens).translate(_SHOW_SPACES)
