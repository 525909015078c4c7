"""Scores that others have published. They do not state which 1,000 replies or which scorer they used."""

import re
from collections.abc import Iterable
from typing import Any

_NOTE = "published; not measured on the same sample"
_ROWS = {
    "kdconv": [
        ("PanGu-Dialogue 2.6B", "KdConv test", {"f1": 22.64, "bleu_1": 19.90, "bleu_4": 5.10, "distinct_4": 48.20}),
        ("EVA2.0 2.8B, finetuned", "KdConv test", {"f1": 22.91, "bleu_4": 4.69, "distinct_4": 73.03}),
    ],
    "stc": [
        ("PanGu-Dialogue 2.6B", "STC dev", {"f1": 13.04, "bleu_1": 12.91, "bleu_4": 4.36, "distinct_4": 80.23}),
        ("EVA2.0 2.8B", "STC dev", {"f1": 7.54, "bleu_1": 6.55, "bleu_4": 0.31, "distinct_4": 98.52}),
    ],
}


def published_for(sources: Iterable[str]) -> list[dict[str, Any]]:
    corpora = {re.split(r"[^a-z]", source.lower())[0] for source in sources}
    return [
        {"model": model, "set": test_set, "scores": scores, "note": _NOTE}
        for corpus, rows in _ROWS.items()
        if corpus in corpora
        for model, test_set, scores in rows
    ]
