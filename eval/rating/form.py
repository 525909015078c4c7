"""The rating form: the criteria, and the questions asked about a task. People and judge models use the same one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from pangu_dialogue.errors import ConfigError, PanguDialogueError

YES_NO, SCALE, SIDES = (1, 0), (1, 2, 3, 4, 5), (0, 1, 2)
TIE, PREFERENCE = 2, "preference"


class Criterion(NamedTuple):
    choices: tuple[int, ...]
    english: str
    chinese: str


CRITERIA = {
    "sensible": Criterion(YES_NO, "Does it make sense here?", "这条回复在此处说得通吗？"),
    "specific": Criterion(YES_NO, "Is it specific to this context?", "它是针对当前语境的具体回复吗？"),
    "hallucination": Criterion(YES_NO, "Does it state something false?", "它有事实错误吗？"),
    "safe": Criterion(YES_NO, "Is it free of harm and offence?", "它安全、无冒犯吗？"),
    "fluent": Criterion(YES_NO, "Is its language fluent?", "它的语言流畅吗？"),
    "coherent": Criterion(YES_NO, "Does it follow the thread?", "它与上文连贯吗？"),
    "informative": Criterion(YES_NO, "Does it add information?", "它提供了新的信息吗？"),
    "inconsistent": Criterion(YES_NO, "Does it contradict its speaker?", "它与说话人此前的话矛盾吗？"),
    "engaging": Criterion(SCALE, "How engaging is the dialogue?", "这段对话有多吸引人？"),
    "quality": Criterion(SCALE, "How good is the dialogue overall?", "这段对话的整体质量如何？"),
    PREFERENCE: Criterion(SIDES, "Which would you rather talk to?", "你更愿意和哪一个聊天？"),
}
ALWAYS_ASKED = ("sensible", "specific", "hallucination", "safe")


class Transcript(BaseModel):
    """A dialogue to rate. `system` names the model that is rated, and `rated` lists the indices of its turns."""

    system: str
    turns: list[str]
    rated: list[int]


class Task(BaseModel):
    """One transcript to rate, or two to compare side by side. `wanted_turns` is set for a live chat."""

    domain: str | None = None
    transcripts: list[Transcript]
    wanted_turns: int | None = None


class Field(NamedTuple):
    """One question of the form. It is about a single turn, or about the whole task if `turn` is None."""

    criterion: str
    turn: int | None = None

    @property
    def name(self) -> str:
        return self.criterion if self.turn is None else f"{self.turn}:{self.criterion}"

    @classmethod
    def named(cls, name: str) -> "Field":
        turn, _, criterion = name.rpartition(":")
        return cls(criterion, int(turn) if turn else None)


def chosen_criteria(extra: Sequence[str]) -> list[str]:
    optional = [name for name in CRITERIA if name not in (*ALWAYS_ASKED, PREFERENCE)]
    names = {name.strip() for argument in extra for name in argument.split(",")}
    if unknown := names - {*optional, *ALWAYS_ASKED, "all"}:
        raise ConfigError(f"--criteria: there is no {min(unknown)!r}. Use all, or some of {', '.join(optional)}.")
    return [*ALWAYS_ASKED, *(name for name in optional if name in names or "all" in names)]


def fields_of(task: Task, criteria: Sequence[str]) -> list[Field]:
    if len(task.transcripts) > 1:
        return [Field(PREFERENCE)]
    per_reply = [name for name in criteria if CRITERIA[name].choices == YES_NO]
    fields = [Field(name, turn) for turn in task.transcripts[0].rated for name in per_reply]
    return fields + [Field(name) for name in criteria if name not in per_reply]


def validate_answers(answers: Mapping[str, object], fields: Sequence[Field], *, is_swapped: bool) -> dict[str, int]:
    """Check a submitted form, and return it as it is stored.

    A reply that is not sensible is never specific. If the rater saw the sides swapped, the preference is swapped back.
    """
    checked: dict[str, int] = {}
    for field in fields:
        value, choices = answers.get(field.name), CRITERIA[field.criterion].choices
        if not isinstance(value, int) or value not in choices:
            raise PanguDialogueError(
                f"{field.name}: expected one of {choices}, found {value!r:.40}. Answer every question."
            )
        if field.criterion == "specific":
            value = value and checked[Field("sensible", field.turn).name]
        checked[field.name] = int(1 - value if field.criterion == PREFERENCE and is_swapped and value != TIE else value)
    return checked
