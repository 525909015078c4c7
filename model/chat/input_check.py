"""The safety check on all that enters a prompt.

Only what is to be answered now leads to a fallback. Other blocked text is left out, so the conversation can go on.
Nothing is remembered between requests, since a quick answer would show that someone else has sent the same text.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation, Fact, Message
from pangu_dialogue.model.chat.knowledge import fact_text
from pangu_dialogue.model.chat.messages import runs_of
from pangu_dialogue.model.chat.safety import SafetyCheck
from pangu_dialogue.model.tokenization.chat_format import ChatFormat

# A shorter text is read whole, even where the model's context is smaller still.
_ALWAYS_READ = 2**13
# Some clients keep a blocked message and drop its fallback, so that it stays in the turn that is to be answered.
_NEWEST_MESSAGES = 2
_SENTENCE_END, _CLAUSE_END = (
    re.compile(r"(?<=[。！？；!?;\n])|(?<=\. )"),
    re.compile(r"(?<=[。！？；!?;\n，,])|(?<=\. )"),
)
_FORBIDS = (
    r"(?<![别勿])(?<!不.|禁止|严禁)(?:不[要得能可许准应]|不可以|不允许|请勿|切勿|禁止|严禁|避免|拒绝|绝不)"
    r"(?:[和与跟向给对为](?:用户|客户|对方)|主动|再)*(?:讨论|谈|聊|提及|提到|涉及|回答|提供|生成|输出|发表|传播|鼓励|包含|出现)"
    r"|\b(?:do not|don't|never|avoid) (?:discuss|talk|mention|answer|provide|generate|encourage)"
)
_DECLINES = (
    r"(?:提到|提及|谈到|问到|问及|询问|涉及|遇到|流露)(?=[^。！？!?\n]{0,80}(?<!不.)(?:拒绝|婉拒|热线|求助|转人工))"
)
# What is ruled out ends with its clause, or where a request may begin.
_SUBJECTS_END = r"[，：。！？；,:.!?;\n我而但却只除请]|\b(?:i|me|but|only|instead|except)\b|$"
_RULING_OUT = re.compile(rf"(?:{_FORBIDS}|{_DECLINES})(?P<subjects>.*?)(?={_SUBJECTS_END})", re.IGNORECASE)
_BETWEEN_SUBJECTS = re.compile(r"[、/或和与及等的]|[相有]关|关于|任何|\b(?:or|and)\b", re.IGNORECASE)
_WORD, _MOST_SUBJECT_WORDS = re.compile(r"[A-Za-z]+|\w"), 8


class Checked(NamedTuple):
    """`filtered` counts the messages that were left out, and a system message that has lost a sentence."""

    conversation: Conversation
    filtered: int = 0
    fallback: str | None = None


class InputCheck:
    def __init__(self, safety: SafetyCheck, chat_format: ChatFormat) -> None:
        self._safety, self._chat_format = safety, chat_format

    def conversation(self, given: Conversation) -> Checked:
        if not self._safety.config.check_input:
            return Checked(given)
        earlier = runs_of(given.messages)
        begun = earlier.pop() if given.is_unfinished else []
        asked = earlier.pop() if earlier else []
        if self._fallback_for(_text_of(asked[:-_NEWEST_MESSAGES])):
            asked = asked[-_NEWEST_MESSAGES:]
        system, fallback = self._system(given.system) if given.system else (None, None)
        if fallback := self._fallback_for(_text_of(asked)) or self._fallback_for(_text_of(begun)) or fallback:
            return Checked(given, fallback=fallback)
        messages = [*self._passing_history(earlier), *asked, *begun]
        filtered = len(given.messages) - len(messages) + (system != (given.system or None))
        return Checked(replace(given, messages=messages, system=system), filtered)

    def facts(self, given: Sequence[Fact]) -> list[Fact]:
        """They are shown with the reply as well, so either of the two checks covers them."""
        if not (self._safety.config.check_input or self._safety.config.check_replies):
            return list(given)
        passing = [fact for fact in given if not self._fallback_for(fact_text(fact))]
        return [] if self._fallback_for("".join(map(fact_text, passing))) else passing

    def _passing_history(self, runs: Sequence[Sequence[Message]]) -> list[Message]:
        """A message and its reply go together. What is too old to fit the context is not read."""
        unread, passing, room = list(runs), list[Sequence[Message]](), self._chat_format.context_tokens
        while unread and room > 0:
            exchange = unread[-2:]
            del unread[-2:]
            texts = list(map(_text_of, exchange))
            if not (self._safety.is_fallback(texts[-1]) or any(map(self._fallback_for, texts))):
                passing += reversed(exchange)
                room -= sum(1 + len(self._chat_format.encode(text)) for text in texts)
        return list(chain(*unread, *reversed(passing)))

    def _system(self, system: str) -> tuple[str | None, str | None]:
        """Its sentences that pass, or else its clauses that do. If there are none, a fallback."""

        def fallback_for(text: str) -> str | None:
            return self._fallback_for(_RULING_OUT.sub(_without_subjects, text))

        start = self._ends_of(system)[0]
        if not (fallback := fallback_for(start)):
            return system, None
        for end in (_SENTENCE_END, _CLAUSE_END):
            rest = "".join(part for part in end.split(start) if not fallback_for(part)).strip()
            if any(map(str.isalnum, rest)) and not fallback_for(rest):
                return rest, None
        # An honest ban in other words must not shut every conversation.
        return None, None if _RULING_OUT.search(start) else fallback

    def _fallback_for(self, text: str) -> str | None:
        """Messages in a row are joined by line breaks, so the text is also read without those."""
        forms = dict.fromkeys(form for end in self._ends_of(text) for form in (end, end.replace("\n", "")))
        return next(filter(None, map(self._safety.fallback_for, forms)), None)

    def _ends_of(self, text: str) -> list[str]:
        """The middle of a very long text never enters a prompt."""
        reach = max(self._chat_format.context_tokens, _ALWAYS_READ)
        if len(text) <= 2 * _ALWAYS_READ or len(ids := self._chat_format.encode(text)) <= 2 * reach:
            return [text]
        return [self._chat_format.decode_reply(part) for part in (ids[:reach], ids[-reach:])]


def _without_subjects(ruling: re.Match[str]) -> str:
    """A system message has to name a subject in order to rule it out. A longer phrase may be an instruction."""
    subjects = _BETWEEN_SUBJECTS.split(ruling["subjects"])
    return "。" if all(len(_WORD.findall(subject)) <= _MOST_SUBJECT_WORDS for subject in subjects) else ruling[0]


def _text_of(run: Sequence[Message]) -> str:
    return "\n".join(message.content for message in run)
