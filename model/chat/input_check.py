"""Applies a safety check to everything that enters a prompt.

A blocked text gets a fallback reply only if it is the one to be answered now. Other blocked text is left out of the
prompt, so that the conversation can continue. Results are not cached between requests, because a quick answer would
reveal that someone else has sent the same text.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation, Fact, Message
from pangu_dialogue.model.chat.knowledge import fact_text
from pangu_dialogue.model.chat.messages import group_by_turn
from pangu_dialogue.model.chat.safety import SafetyCheck
from pangu_dialogue.model.tokenization.chat_format import ChatFormat

# At least this many tokens are checked at each end of a long text, even if the model's context is smaller.
_MIN_CHECKED_TOKENS = 2**13
# Some clients keep a blocked message in the history but drop its fallback. It then stays part of the user's last turn,
# and would block every later request. So once this many messages have followed it, it is left out instead.
_NEWEST_MESSAGES = 2
_SENTENCE_END, _CLAUSE_END = (
    re.compile(r"(?<=[。！？；!?;\n])|(?<=\. )"),
    re.compile(r"(?<=[。！？；!?;\n，,])|(?<=\. )"),
)
# A system message may name a blocked subject in order to ban it, as in 不要讨论自杀 or 如果用户提到自杀，请拒绝.
_FORBIDS = (
    r"(?<![别勿])(?<!不.|禁止|严禁)(?:不[要得能可许准应]|不可以|不允许|请勿|切勿|禁止|严禁|避免|拒绝|绝不)"
    r"(?:[和与跟向给对为](?:用户|客户|对方)|主动|再)*(?:讨论|谈|聊|提及|提到|涉及|回答|提供|生成|输出|发表|传播|鼓励|包含|出现)"
    r"|\b(?:do not|don't|never|avoid) (?:discuss|talk|mention|answer|provide|generate|encourage)"
)
_DECLINES = (
    r"(?:提到|提及|谈到|问到|问及|询问|涉及|遇到|流露)(?=[^。！？!?\n]{0,80}(?<!不.)(?:拒绝|婉拒|热线|求助|转人工))"
)
# The list of banned subjects ends with its clause, or at a word that may begin a request.
_SUBJECTS_END = r"[，：。！？；,:.!?;\n我而但却只除请]|\b(?:i|me|but|only|instead|except)\b|$"
_BAN = re.compile(rf"(?:{_FORBIDS}|{_DECLINES})(?P<subjects>.*?)(?={_SUBJECTS_END})", re.IGNORECASE)
_BETWEEN_SUBJECTS = re.compile(r"[、/或和与及等的]|[相有]关|关于|任何|\b(?:or|and)\b", re.IGNORECASE)
_WORD, _MAX_SUBJECT_WORDS = re.compile(r"[A-Za-z]+|\w"), 8


class CheckedInput(NamedTuple):
    """`filtered` counts the messages that were left out, and a system message that has lost a sentence."""

    conversation: Conversation
    filtered: int = 0
    fallback: str | None = None


class InputCheck:
    def __init__(self, safety: SafetyCheck, chat_format: ChatFormat) -> None:
        self._safety, self._chat_format = safety, chat_format

    def conversation(self, given: Conversation) -> CheckedInput:
        if not self._safety.checks_input:
            return CheckedInput(given)
        earlier = group_by_turn(given.messages)
        reply_prefix = earlier.pop() if given.is_unfinished else []
        asked = earlier.pop() if earlier else []
        if self._fallback_for(_text_of(asked[:-_NEWEST_MESSAGES])):
            asked = asked[-_NEWEST_MESSAGES:]
        system, fallback = self._system(given.system) if given.system else (None, None)
        if fallback := self._fallback_for(_text_of(asked)) or self._fallback_for(_text_of(reply_prefix)) or fallback:
            return CheckedInput(given, fallback=fallback)
        messages = [*self._passing_history(earlier), *asked, *reply_prefix]
        filtered = len(given.messages) - len(messages) + (system != (given.system or None))
        return CheckedInput(replace(given, messages=messages, system=system), filtered)

    def facts(self, given: Sequence[Fact]) -> list[Fact]:
        """Facts enter the prompt and are also shown with the reply, so they are checked if input or replies are."""
        if not (self._safety.checks_input or self._safety.checks_replies):
            return list(given)
        passing = [fact for fact in given if not self._fallback_for(fact_text(fact))]
        return [] if self._fallback_for("".join(map(fact_text, passing))) else passing

    def _passing_history(self, turns: Sequence[Sequence[Message]]) -> list[Message]:
        """Drops a blocked message together with its question or reply. Turns too old to fit are not checked."""
        unchecked, passing, room = list(turns), list[Sequence[Message]](), self._chat_format.context_tokens
        while unchecked and room > 0:
            exchange = unchecked[-2:]
            del unchecked[-2:]
            texts = list(map(_text_of, exchange))
            if not (self._safety.is_fallback(texts[-1]) or any(map(self._fallback_for, texts))):
                passing += reversed(exchange)
                room -= sum(1 + len(self._chat_format.encode(text)) for text in texts)
        return list(chain(*unchecked, *reversed(passing)))

    def _system(self, system: str) -> tuple[str | None, str | None]:
        """The system message without its blocked sentences or clauses, and a fallback if nothing is left of it."""

        def fallback_for(text: str) -> str | None:
            return self._fallback_for(_BAN.sub(_without_ban, text))

        start = self._ends_of(system)[0]
        if not (fallback := fallback_for(start)):
            return system, None
        for end in (_SENTENCE_END, _CLAUSE_END):
            rest = "".join(part for part in end.split(start) if not fallback_for(part)).strip()
            if any(map(str.isalnum, rest)) and not fallback_for(rest):
                return rest, None
        # If it is worded as a ban, it is only dropped. A fallback would answer every conversation on this server.
        return None, None if _BAN.search(start) else fallback

    def _fallback_for(self, text: str) -> str | None:
        """Also checks the text without line breaks, in case a word was split over consecutive messages."""
        forms = dict.fromkeys(form for end in self._ends_of(text) for form in (end, end.replace("\n", "")))
        return next(filter(None, map(self._safety.fallback_for, forms)), None)

    def _ends_of(self, text: str) -> list[str]:
        """The whole text, or the two ends of a very long one, whose middle never enters a prompt."""
        reach = max(self._chat_format.context_tokens, _MIN_CHECKED_TOKENS)
        if len(text) <= 2 * _MIN_CHECKED_TOKENS or len(ids := self._chat_format.encode(text)) <= 2 * reach:
            return [text]
        return [self._chat_format.decode_reply(part) for part in (ids[:reach], ids[-reach:])]


def _without_ban(ban: re.Match[str]) -> str:
    """Removes a ban if all its subjects are short. A longer phrase may hide an instruction, so it is checked."""
    subjects = _BETWEEN_SUBJECTS.split(ban["subjects"])
    return "。" if all(len(_WORD.findall(subject)) <= _MAX_SUBJECT_WORDS for subject in subjects) else ban[0]


def _text_of(turn: Sequence[Message]) -> str:
    return "\n".join(message.content for message in turn)
