"""The output folders that later commands read again."""

from pydantic import BaseModel, Field

from pangu_dialogue.folders import FolderKind

FAILED_FILE, DIALOGUES_FILE = "failed.jsonl", "dialogues.jsonl"
STATIC_EVALUATION = FolderKind("static evaluation", "report.json")
SELF_CHAT = FolderKind("self-chat", "report.json")


class Chat(BaseModel):
    """A line of dialogues.jsonl. The first turn is the opener."""

    domain: str | None = None
    turns: list[str] = Field(min_length=2)
    keywords: list[str] | None = None
