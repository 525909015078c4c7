"""The formats of the output folders that other commands read back."""

from pathlib import Path

from pydantic import BaseModel, Field

from pangu_dialogue.errors import CorpusError
from pangu_dialogue.folders import FolderKind, Manifest, unchanged

REPLIES_FILE = "replies.jsonl"
DIALOGUES_FILE = "dialogues.jsonl"
FAILED_FILE = "failed.jsonl"


def _count_failed_samples(report: Manifest) -> Manifest:
    """Upgrade from version 1, which left failed samples out of the count and scored the rest."""
    failed = report.get("failed")
    return report | {"samples": report["samples"] + failed, "scores": None} if failed else report


STATIC_EVALUATION = FolderKind("static evaluation", "report.json", migrations=[_count_failed_samples])
SELF_CHAT = FolderKind("self-chat", "report.json", migrations=[_count_failed_samples])
DECODING_STUDY = FolderKind("decoding study", "report.json", migrations=[unchanged])


def read_complete_report(kind: FolderKind, folder: Path) -> Manifest | None:
    """Return None if the folder is of another kind. A run with failures is refused, because its sample is biased."""
    report = kind.read_manifest(folder)
    if report and report.get("failed"):
        raise CorpusError(
            f"{folder}: this {kind.name} is incomplete, since {report['failed']:,} of its requests failed "
            f"(see {FAILED_FILE}). Run its command again."
        )
    return report


class Chat(BaseModel):
    """A line of dialogues.jsonl. The first turn is the opener. `cut_off` lists the turns that a token limit ended."""

    domain: str | None = None
    turns: list[str] = Field(min_length=2)
    keywords: list[str] | None = None
    cut_off: list[int] | None = None
