"""How text is cut into the units that the metrics count."""

import unicodedata
from collections.abc import Sequence
from enum import StrEnum

from pangu_dialogue.data_pipeline.words import cut_words

Units = Sequence[str]


class Protocol(StrEnum):
    STANDARD = "standard"
    EVA = "eva"
    KDCONV = "kdconv"

    def units(self, text: str) -> Units:
        if self is Protocol.STANDARD:
            return "".join(unicodedata.normalize("NFKC", text).split())
        return text if self is Protocol.EVA else tuple(cut_words(text))
