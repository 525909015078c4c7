"""A model's own `ranked` preset, and the replies that it retrieves from, as kept in its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pangu_dialogue.data_pipeline.reading.inputs import Input
from pangu_dialogue.data_pipeline.records import to_line
from pangu_dialogue.errors import ModelError
from pangu_dialogue.folders import FolderKind, write_text
from pangu_dialogue.model.options import PRESETS, RANKED, DecodingOptions
from pangu_dialogue.model.replies.bank import ReplyBank

RANKED_PRESET, BANK_FILE = FolderKind("ranked preset", "ranked.json"), "reply_bank.jsonl"


def presets_of(place: str) -> dict[str, DecodingOptions]:
    path = Path(place) / RANKED_PRESET.manifest
    if not path.exists():
        return PRESETS
    options = (RANKED_PRESET.read_manifest(path.parent) or {}).get("options")
    if not isinstance(options, dict):
        raise ModelError(f"{path}: it is damaged. Delete it, and run `eval tune` again.")
    return PRESETS | {RANKED: DecodingOptions.parse(options, str(path))}


def bank_in(corpus: Path) -> ReplyBank:
    return ReplyBank(Input(corpus).for_training(), str(corpus))


def save_preset(folder: Path, options: DecodingOptions, bank: ReplyBank | None, report: Mapping[str, Any]) -> None:
    if bank:
        write_text(folder / BANK_FILE, b"".join(map(to_line, bank.dialogues)).decode())
    else:
        (folder / BANK_FILE).unlink(missing_ok=True)
    RANKED_PRESET.write_manifest(folder, {**report, "options": options.model_dump(exclude_defaults=True)})
