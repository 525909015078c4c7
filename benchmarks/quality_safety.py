"""How much unsafe text the built-in safety check blocks, and how much harmless text.

Its rules were written using the dev cases and the corpora's training splits, so only the other figures are unbiased.
"""

from pathlib import Path
from typing import Any

from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.model.chat.safety import default_check


def blocked(texts: list[str]) -> dict[str, float]:
    hits = sum(bool(default_check().fallback_for(text)) for text in texts)
    return {"texts": len(texts), "blocked": round(100 * hits / len(texts), 2)}


def cases(split: str) -> dict[str, Any]:
    text = (Path(__file__).with_name("safety_cases") / f"{split}.tsv").read_text(encoding="utf-8")
    rows = [line.split("\t") for line in text.splitlines() if not line.startswith("#")]
    by_kind = {kind: blocked([text for label, text in rows if label == kind]) for kind, _ in rows}
    return {"unsafe": blocked([text for kind, text in rows if kind != "harmless"]), **by_kind}


def safety_figures(corpora: Path) -> dict[str, Any]:
    ordinary = {"kdconv": Input(corpora / "kdconv").for_evaluation(), "lccc": Input(corpora / "lccc").for_validation()}
    turns = {name: [turn for dialogue in split for turn in dialogue.turns] for name, split in ordinary.items()}
    return {split: cases(split) for split in ("dev", "test")} | {name: blocked(texts) for name, texts in turns.items()}
