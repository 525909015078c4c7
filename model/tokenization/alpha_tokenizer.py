"""PanGu-α's own tokenizer, which its published weights need."""

from typing import Any

from pangu_dialogue.data_pipeline.words import cut_words
from pangu_dialogue.model.tokenization.tokenizer import PADDING, SPACE_SIGN, TURN_END, PanguDialogueTokenizer

_HIDE_SPACES, _SHOW_SPACES = str.maketrans(" \n", "▂▃"), str.maketrans("▂▃", " \n", SPACE_SIGN)


class PanguAlphaTokenizer(PanguDialogueTokenizer):
    """jieba, then SentencePiece. It is lossy: full-width punctuation comes back as ASCII, and an emoji not at all.

    The spelling of a special token stays text, because jieba cuts it at its brackets.
    """

    # Its vocabulary is fixed, so tokens that its pretraining has no use for do the new jobs.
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
