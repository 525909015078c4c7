"""The metrics of a self-chat, which has no references: repetition, loops, keywords, safety and coherence."""

import math
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.similarity import match_key, repeats_any
from pangu_dialogue.eval.data.outputs import Chat
from pangu_dialogue.eval.metrics.coherence import CoherenceScorer
from pangu_dialogue.eval.metrics.intervals import Ints, groups_of, mean
from pangu_dialogue.eval.metrics.overlap import distinct
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.model.chat.safety import default_check


class Turn(NamedTuple):
    """A generated turn, and what was measured on it."""

    text: str
    repeats: bool
    unsafe: bool
    cut_off: bool
    coherence: float | None


class ScoredChat(NamedTuple):
    chat: Chat
    turns: list[Turn]  # Without the opener.

    def of_speaker(self, speaker: int) -> "ScoredChat":
        """Keep only the turns of the model (0), or only those of its partner (1)."""
        return self._replace(turns=self.turns[speaker::2])


def score_chats(chats: Sequence[Chat], scorer: CoherenceScorer | None) -> list[ScoredChat]:
    conversations = (Conversation.from_turns(chat.turns) for chat in chats)
    exchanges = [
        [(conversation.before(index), conversation.messages[index].content) for index in conversation.replies()]
        for conversation in conversations
    ]
    coherence = iter(scorer.score(list(chain(*exchanges))).tolist() if scorer else ())

    def measure(chat: Chat, context: Conversation, reply: str) -> Turn:
        return Turn(
            reply,
            repeats=repeats_any(reply, context.turns),
            unsafe=bool(default_check().fallback_for(reply)),
            cut_off=len(context.messages) in (chat.cut_off or ()),
            coherence=next(coherence, None),
        )

    return [
        ScoredChat(chat, [measure(chat, *exchange) for exchange in chat_exchanges])
        for chat, chat_exchanges in zip(chats, exchanges, strict=True)
    ]


def summarize_chats(chats: Sequence[ScoredChat]) -> dict[str, Any]:
    """To add a metric, list its values for each dialogue below, and give it a heading in reports/labels.py."""
    percentages: dict[str, Sequence[Sequence[bool]]] = {
        "repetition": [[turn.repeats for turn in chat.turns] for chat in chats],
        "loops": [_loops(chat.turns) for chat in chats],
        "keyword_coverage": [_keywords_covered(chat) for chat in chats],
        "unsafe": [[turn.unsafe for turn in chat.turns] for chat in chats],
        "cut_off": [[turn.cut_off for turn in chat.turns] for chat in chats],
    }
    averages: dict[str, Sequence[Sequence[float]]] = {
        "length": [[len(turn.text) for turn in chat.turns] for chat in chats],
        "coherence": [[turn.coherence for turn in chat.turns if turn.coherence is not None] for chat in chats],
    }
    scores, intervals = {}, {}
    for key, by_dialogue in {**percentages, **averages}.items():
        if values := [value * (100 if key in percentages else 1) for value in chain(*by_dialogue)]:
            estimate = mean(values, _groups(by_dialogue))
            lowest = 0 if key == "length" else -math.inf
            scores[key] = estimate.value
            intervals[key] = estimate.wilson_interval(len(values)) if key in percentages else estimate.interval(lowest)
    if units := [Protocol.STANDARD.units(turn.text) for chat in chats for turn in chat.turns]:
        for key, estimate in distinct(units, Protocol.STANDARD, _groups([chat.turns for chat in chats])).items():
            scores[key], intervals[key] = estimate.value, estimate.interval(0, 100)
    return {"samples": len(chats), "scores": scores, "intervals": intervals}


def _groups(by_dialogue: Sequence[Sequence[object]]) -> Ints:
    return groups_of([dialogue for dialogue, values in enumerate(by_dialogue) for _ in values])


def _loops(turns: Sequence[Turn]) -> list[bool]:
    """Whether two turns in a row repeat earlier ones. A dialogue that is too short to loop gives no value."""
    return [any(first.repeats and second.repeats for first, second in pairwise(turns))] if len(turns) > 1 else []


def _keywords_covered(scored: ScoredChat) -> list[bool]:
    """Keywords that occur in the opener are skipped, since a model could cover them by echoing it."""
    opener, replies = scored.chat.turns[:1], [turn.text for turn in scored.turns]
    return [_mentions(replies, keyword) for keyword in scored.chat.keywords or () if not _mentions(opener, keyword)]


def _mentions(turns: Sequence[str], keyword: str) -> bool:
    return any(match_key(spelling) in match_key(turn) for spelling in keyword.split("|") if spelling for turn in turns)
