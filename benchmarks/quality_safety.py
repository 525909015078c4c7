"""Both sides of the built-in safety check. Its rules were written against the dev cases and the training splits."""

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
    by_kind = {kind: blocked([text for own, text in rows if own == kind]) for kind, _ in rows}
    return {"unsafe": blocked([text for kind, text in rows if kind != "harmless"]), **by_kind}


def safety_figures(corpora: Path) -> dict[str, Any]:
    ordinary = {"kdconv": Input(corpora / "kdconv").for_evaluation(), "lccc": Input(corpora / "lccc").for_validation()}
    turns = {name: [turn for dialogue in own for turn in dialogue.turns] for name, own in ordinary.items()}
    return {split: cases(split) for split in ("dev", "test")} | {name: blocked(own) for name, own in turns.items()}
