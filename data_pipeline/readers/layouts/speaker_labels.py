"""Which lines of a block start a turn. `客服：` does, but a turn may go on with lines such as `系统：Win10`."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, SYSTEM, USER
from pangu_dialogue.data_pipeline.readers.layouts.roles import NOTICE, PERSON, ROLES, role_of

# The colon of 下午3:00 ends no label.
_LABEL = re.compile(r"(([^\W\d][\w ]{0,11}?) ?\d*)(?!(?<=\d)[:：]\d\d)( ?[:：]|\t)\s*(?=\S)")
_LETTERS = frozenset("ab甲乙男女")
_NAME_CHARS = 4


class _Line(NamedTuple):
    """`name` is the label without its number, which may count turns. Both are empty if the line has no label."""

    whole: str
    name: str = ""
    label: str = ""
    text: str = ""


def _line(text: str) -> _Line:
    match = _LABEL.match(text)
    # Without a colon, a short first turn before a tab would pass for a name.
    if not match or (match[3] == "\t" and not _is_certain(match[2])):
        return _Line(text)
    return _Line(text, match[2], match[1], text[match.end() :])


def _is_certain(name: str) -> bool:
    return name.lower() in ROLES or name.lower() in _LETTERS


def labelled_turns(block: Sequence[str]) -> list[tuple[str, str]] | None:
    """Each speaker and turn, if the lines start with speakers' names and not with words such as 注意."""
    lines = [_line(text.strip()) for text in block]
    if len({line.name for line in lines}) == 1 and len({line.label for line in lines}) == 2:
        lines = [line._replace(name=line.label) for line in lines]  # Here the numbers tell the speakers apart.
    speakers = _speakers(lines)
    if lines[0].name not in speakers and role_of(lines[0].name) != SYSTEM:
        return None
    said: list[tuple[str, str]] = []
    for line in lines:
        is_prompt = role_of(line.name) == SYSTEM and all(role_of(name) == SYSTEM for name, _ in said)
        if line.name in speakers or is_prompt or (role_of(line.name) == SYSTEM and NOTICE.search(line.text)):
            said.append((line.name, line.text))
        else:
            said[-1] = (said[-1][0], f"{said[-1][1]}\n{line.whole}")
    return said if len(said) > 1 else None


def _speakers(lines: Sequence[_Line]) -> set[str]:
    with_roles = _with_roles(lines)
    sides = set(map(role_of, with_roles))
    if len(sides) == 2:
        return with_roles
    others = [line.name for line in lines if line.name and role_of(line.name) not in (*sides, SYSTEM)]
    is_two_names = len(sides) + len(set(others)) == 2 and all(line.name for line in lines)
    if is_two_names and (len(lines) > 2 or max(map(len, others)) <= _NAME_CHARS):
        return {line.name for line in lines if role_of(line.name) != SYSTEM}
    letters = {name for name in others if name.lower() in _LETTERS}
    people = set(filter(PERSON.fullmatch, others))
    if not sides or (lines[0].name in people and len(people) > 1):
        return letters
    # One side has a role, so the other goes by a name, or is called the system.
    recurring = {name for name, count in Counter(others).items() if count > 1}
    systems = {line.name for line in lines if role_of(line.name) == SYSTEM and sides == {USER}}
    return {line.name for line in lines if role_of(line.name) in sides} | (letters or people or recurring or systems)


def _with_roles(lines: Sequence[_Line]) -> set[str]:
    """A side's second name counts if it answers the other side, as 人工客服 does after a bot, and 客服电话 does not."""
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
