"""A caller's messages, from Python or over HTTP, and how they relate to the turns of a prompt."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, SYSTEM, USER, Conversation, Fact, Message
from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.model.tokenization.chat_format import ChatFormat, Prompt

Turns = Sequence[str] | Sequence[Mapping[str, str]]
_SYSTEM_ROLES = (SYSTEM, "developer")


def conversation_of(turns: Turns, system: str | None = None, facts: Sequence[str] = ()) -> Conversation:
    """`turns` holds either the texts of two speakers in alternation, or messages with a role and a content."""
    if isinstance(turns, str | Mapping) or not turns:
        raise PanguDialogueError(f'Expected a list of turns such as ["你好"], found {turns!r:.80}.')
    if isinstance(facts, str) or not all(isinstance(fact, str) for fact in facts):
        raise PanguDialogueError(f'Expected a list of facts such as ["故宫 门票：60元"], found {facts!r:.80}.')
    if len(texts := [turn for turn in turns if isinstance(turn, str)]) == len(turns):
        conversation = Conversation.from_turns(texts, system=system)
    else:
        conversation = _with_roles(list(map(_checked_message, turns)), system)
    try:
        "".join([*conversation.turns, conversation.system or "", *facts]).encode()
    except UnicodeEncodeError:
        raise PanguDialogueError("The conversation holds a lone surrogate. Send valid Unicode text.") from None
    return replace(conversation, knowledge=[Fact(fact) for fact in facts if fact])


def _checked_message(given: object) -> Message:
    if not (isinstance(given, Mapping) and isinstance(given.get("content"), str)):
        raise PanguDialogueError(
            'Expected a list of turns that are all strings, or all like {"role": "user", "content": "你好"}. '
            f"Found {given!r:.80}."
        )
    if (role := given.get("role")) not in (USER, ASSISTANT, *_SYSTEM_ROLES):
        raise PanguDialogueError(f"A message has the role {role!r:.80}. Use system, user or assistant.")
    return Message(role, given["content"])


def _with_roles(messages: Sequence[Message], system: str | None) -> Conversation:
    instructions = [system, *(message.content for message in messages if message.role in _SYSTEM_ROLES)]
    if not (spoken := [message for message in messages if message.role not in _SYSTEM_ROLES]):
        raise PanguDialogueError("There is nothing to reply to. Add a user message.")
    return Conversation(spoken, system="\n".join(filter(None, instructions)) or None)


def group_by_turn(messages: Iterable[Message]) -> list[list[Message]]:
    """Consecutive messages of one role make up one turn of a prompt."""
    return [list(turn) for _, turn in groupby(messages, lambda message: message.role)]


def count_dropped(conversation: Conversation, prompt: Prompt, chat_format: ChatFormat) -> int:
    """How many of the oldest messages are not in the prompt. `prompt.dropped_turns` counts merged turns instead."""
    turns = group_by_turn(conversation.messages)[: -1 if conversation.is_unfinished else None]
    dropped, kept = sum(map(len, turns[: prompt.dropped_turns])), turns[prompt.dropped_turns :]
    if len(kept) > 1 or not kept or len(kept[0]) == 1 or not prompt.is_truncated:
        return dropped
    # If the only turn left is itself too long, its start is cut off, and that may remove whole messages too.
    sizes = accumulate(len(chat_format.encode(f"\n{message.content}")) for message in reversed(kept[0][1:]))
    return dropped + sum(size >= len(prompt.ids) for size in sizes)
