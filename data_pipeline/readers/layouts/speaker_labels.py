"""Find the speaker labels in a block of text.

A line that starts with `客服：` begins a turn. One that starts with `系统：Win10` looks the same, but may only continue
the turn before it. The block as a whole decides which labels are speakers.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, SYSTEM, USER
from pangu_dialogue.data_pipeline.readers.layouts.roles import PERSON_NAME, ROLES, SYSTEM_NOTICE, role_of

# The lookahead keeps a time such as 下午3:00 from being taken for a label.
_LABEL = re.compile(r"(([^\W\d][\w ]{0,11}?) ?\d*)(?!(?<=\d)[:：]\d\d)( ?[:：]|\t)\s*(?=\S)")
_LETTERS = frozenset("ab甲乙男女")
_NAME_CHARS = 4


class _Line(NamedTuple):
    """`name` is `label` without a trailing number (Q for Q1). Both are empty if the line has no label."""

    whole: str
    name: str = ""
    label: str = ""
    text: str = ""


def _line(text: str) -> _Line:
    match = _LABEL.match(text)
    # Without a colon, a short first turn before a tab would pass for a name.
    if not match or (match[3] == "\t" and not _is_known_label(match[2])):
        return _Line(text)
    return _Line(text, match[2], match[1], text[match.end() :])


def _is_known_label(name: str) -> bool:
    return name.lower() in ROLES or name.lower() in _LETTERS


def labelled_turns(block: Sequence[str]) -> list[tuple[str, str]] | None:
    """(speaker, turn) pairs, or None if the lines have no labels or only words such as 注意 before their colons."""
    lines = [_line(text.strip()) for text in block]
    if len({line.name for line in lines}) == 1 and len({line.label for line in lines}) == 2:
        lines = [line._replace(name=line.label) for line in lines]  # Here the numbers tell the speakers apart.
    speakers = _speakers(lines)
    if lines[0].name not in speakers and role_of(lines[0].name) != SYSTEM:
        return None
    turns: list[tuple[str, str]] = []
    for line in lines:
        is_prompt = role_of(line.name) == SYSTEM and all(role_of(name) == SYSTEM for name, _ in turns)
        if line.name in speakers or is_prompt or (role_of(line.name) == SYSTEM and SYSTEM_NOTICE.search(line.text)):
            turns.append((line.name, line.text))
        else:
            turns[-1] = (turns[-1][0], f"{turns[-1][1]}\n{line.whole}")
    return turns if len(turns) > 1 else None


def _speakers(lines: Sequence[_Line]) -> set[str]:
    with_roles = _labels_with_roles(lines)
    sides = set(map(role_of, with_roles))
    if len(sides) == 2:
        return with_roles
    others = [line.name for line in lines if line.name and role_of(line.name) not in (*sides, SYSTEM)]
    is_two_names = len(sides) + len(set(others)) == 2 and all(line.name for line in lines)
    if is_two_names and (len(lines) > 2 or max(map(len, others)) <= _NAME_CHARS):
        return {line.name for line in lines if role_of(line.name) != SYSTEM}
    letters = {name for name in others if name.lower() in _LETTERS}
    people = set(filter(PERSON_NAME.fullmatch, others))
    if not sides or (lines[0].name in people and len(people) > 1):
        return letters
    # Only one side has a known role. The other is labelled with a name, or as the system.
    recurring = {name for name, count in Counter(others).items() if count > 1}
    systems = {line.name for line in lines if role_of(line.name) == SYSTEM and sides == {USER}}
    return {line.name for line in lines if role_of(line.name) in sides} | (letters or people or recurring or systems)


def _labels_with_roles(lines: Sequence[_Line]) -> set[str]:
    """The labels that stand for the user or the assistant.

    A second label for one side counts only where it answers the other side. So 人工客服 taking over from a bot is a
    speaker, and a line such as `客服电话：…` inside an answer is not.
    """
    names: set[str] = set()
    side, before = None, ""
    for line in lines:
        role = role_of(line.name)
        if role in (USER, ASSISTANT):
            is_listed = before.endswith((":", "：")) and role in map(role_of, names)
            if line.name in names or (role != side and not is_listed):
                names.add(line.name)
                side = role
        before = line.whole
    return names
