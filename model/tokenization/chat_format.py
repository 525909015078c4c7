"""Conversations in, token ids and a loss mask out. Training, evaluation and serving all come through here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, USER, Conversation, LossTurns, Message
from pangu_dialogue.data_pipeline.records import Record
from pangu_dialogue.model.tokenization.separators import Separators, separators_of, text_encoder

# Part of the key of cached tokenised data. Raise it when the same record would give other examples.
FORMAT_REVISION = 3


@dataclass
class Example:
    """A tokenized training example.

    `supervised` is the loss mask: whether predicting `ids[i]` counts. `is_cut` says that the whole conversation did
    not fit into the context.
    """

    ids: list[int]
    supervised: list[bool]
    is_cut: bool = field(default=False, compare=False)

    def extend(self, ids: Sequence[int], *, supervised: bool) -> None:
        self.ids += ids
        self.supervised += [supervised] * len(ids)


class Prompt(NamedTuple):
    ids: list[int]
    dropped_turns: int
    is_truncated: bool
    kept_facts: int = 0


class _Encoded(NamedTuple):
    """The ids of turns that alternate, and which of the two speaker tokens the first one gets."""

    turns: list[list[int]]
    first_speaker: int


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, context_tokens: int) -> None:
        self.tokenizer, self.context_tokens = tokenizer, context_tokens
        self.separators: Separators = separators_of(tokenizer)
        self.encode, self._system_tokens = text_encoder(tokenizer), context_tokens // 4

    @property
    def end_id(self) -> int:
        """The token that ends a reply."""
        return self.separators.after_reply[0]

    def prompt(self, conversation: Conversation, facts: Sequence[str] = (), *, reply_tokens: int = 0) -> Prompt:
        """The ids that the model continues to produce a reply.

        The oldest turns are dropped to make room for `reply_tokens`, up to half of the context. Facts are appended to
        the last turn, which works with any chat template and keeps the earlier turns in the prefix cache. If the
        conversation ends with an unfinished assistant message, the reply continues that message.
        """
        history, reply_prefix = split_reply_prefix(conversation)
        opening, encoded, system = self._opening(history.system), self._encoded(history), history.system
        room = self.context_tokens - len(opening) - min(reply_tokens, self.context_tokens // 2)
        prefix_ids = self.encode(reply_prefix)
        kept_prefix = prefix_ids[-max(room * 3 // 4, 1) :]
        room, turns = room - len(kept_prefix), encoded.turns
        kept_facts, fact_ids = self._facts(facts, room * 3 // 4)
        turns[-1] = turns[-1] + fact_ids
        start, context = self._context(encoded, len(turns), room)
        is_cut = len(context) < len(self._turns(encoded, start, len(turns))) or kept_prefix != prefix_ids
        is_cut |= bool(system) and len(self.encode(system or "")) > self._system_tokens
        is_cut |= len(fact_ids) < sum(len(self.separators.before_fact) + len(self.encode(fact)) for fact in facts)
        return Prompt(opening + context + kept_prefix, start, is_cut or start > 0, kept_facts)

    def reply_examples(
        self, context: Conversation, reply: str, facts: Sequence[str] = (), *, reply_tokens: int = 0
    ) -> list[Example]:
        """The prompt for `context`, then `reply` and its end token as the only supervised tokens.

        A reply that does not fit continues in further examples, so that every one of its tokens is scored.
        """
        answer = [*self.encode(reply), self.end_id]
        history = self.prompt(_as_complete(context), facts, reply_tokens=max(len(answer), reply_tokens)).ids
        examples = []
        while answer:
            room = self.context_tokens - len(history)
            examples.append(example := Example(history, [False] * len(history)))
            example.extend(answer[:room], supervised=True)
            history, answer = example.ids[-(self.context_tokens // 2) :], answer[room:]
        return examples

    def rating_history(self, context: Conversation) -> list[int]:
        """The prompt under which replies are rated. It leaves half of the context for them."""
        return self.prompt(_as_complete(context), reply_tokens=self.context_tokens).ids

    def bad_reply_example(self, history: Sequence[int], replies: Sequence[str]) -> Example:
        """The history, followed by as many of the replies as fit, each after the bad-reply marker.

        A model trained on such examples can rate a reply: a good one is likelier without the marker than with it.
        """
        example, marker = Example(list(history), [False] * len(history)), self.separators.before_bad_reply
        for reply in replies:
            answer, room = [*self.encode(reply), self.end_id], self.context_tokens - len(example.ids) - len(marker)
            if len(answer) > room and any(example.supervised):
                break
            example.extend(marker[: self.context_tokens - len(example.ids) - 1], supervised=False)
            example.extend(answer[: max(room, 1)], supervised=True)
        return example

    def examples(self, record: Record, loss_turns: LossTurns = "auto") -> Iterator[Example]:
        """Training examples that fit the context, and supervise each chosen turn exactly once."""
        if not isinstance(record, Conversation):
            yield from self._document_windows(record.text)
            return
        record = record.merged()
        opening, encoded = self._opening(record.system), self._encoded(record)
        replies, stride = record.replies(loss_turns), self.separators.reply_stride
        end = max(replies, default=0)
        is_cut = len(opening + self._turns(encoded, 0, end) + encoded.turns[end]) >= self.context_tokens
        for first in range(1, 1 + stride):
            windows = self._dialogue_windows(
                opening, encoded, [turn for turn in replies if (turn - first) % stride == 0]
            )
            for number, window in enumerate(windows):
                if loss_turns == "whole" and (first, number) == (1, 0):
                    start = max(1, len(opening))
                    window.supervised[start:] = [True] * (len(window.ids) - start)
                window.is_cut = is_cut
                yield window

    def decode_reply(self, ids: Sequence[int]) -> str:
        """Byte tokens that do not form a whole character are dropped, as when a reply stops in the middle of one."""
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True)).replace("\ufffd", "")

    def _encoded(self, merged: Conversation) -> _Encoded:
        return _Encoded([self.encode(turn) for turn in merged.turns], int(merged.messages[0].role == ASSISTANT))

    def _opening(self, system: str | None) -> list[int]:
        if not system:
            return list(self.separators.opening)
        text = self.encode(system)[: self._system_tokens]
        return [*self.separators.before_system, *text, *self.separators.after_system]

    def _facts(self, facts: Sequence[str], room: int) -> tuple[int, list[int]]:
        """The number of facts that fit, and their ids. The first is truncated if needed; the others never are."""
        kept, ids = 0, list[int]()
        for fact in facts:
            fact_ids = [*self.separators.before_fact, *self.encode(fact)]
            if kept and len(ids) + len(fact_ids) > room:
                break
            kept, ids = kept + 1, ids + fact_ids[:room]
        return kept, ids

    def _turn_end(self, turns_before_reply: int) -> Sequence[int]:
        return self.separators.after_query if turns_before_reply % 2 else self.separators.after_reply

    def _speaker(self, encoded: _Encoded, index: int) -> Sequence[int]:
        """The token that says whose turn this is, if the tokenizer marks that."""
        side = (encoded.first_speaker + index) % 2
        return self.separators.speakers[side : side + 1]

    def _turns(self, encoded: _Encoded, start: int, reply: int) -> list[int]:
        """The ids of the turns from index `start` up to, but not including, `reply`, with their separators."""
        ids: list[int] = []
        for index in range(start, reply):
            ids += (*self._speaker(encoded, index), *encoded.turns[index], *self._turn_end(reply - index))
        return [*ids, *self._speaker(encoded, reply)]

    def _context(self, encoded: _Encoded, reply: int, room: int) -> tuple[int, list[int]]:
        """The index of the oldest turn that fits, and the ids from it on. One overlong turn is cut from the left."""
        start, size = reply - 1, len(self._speaker(encoded, reply))
        for index in reversed(range(reply)):
            size += len(self._speaker(encoded, index)) + len(encoded.turns[index]) + len(self._turn_end(reply - index))
            if size > room:
                break
            if (reply - 1 - index) % self.separators.reply_stride == 0:
                start = index
        ids = self._turns(encoded, start, reply)
        if start == 1 and self.separators.reply_stride == 2:
            # Chat templates start with the user. If the assistant speaks first, an empty user turn is inserted.
            first = [*self.separators.after_query, *encoded.turns[0], *self.separators.after_reply]
            if len(first) + len(ids) <= room:
                return 0, first + ids
        return start, ids[-max(room, 1) :]

    def _dialogue_windows(self, opening: list[int], encoded: _Encoded, replies: list[int]) -> Iterator[Example]:
        room, example, previous = self.context_tokens - len(opening), None, 0
        for reply in replies:
            answer = [*encoded.turns[reply], self.end_id]
            between = [*self.separators.after_reply[1:], *self._turns(encoded, previous + 1, reply)]
            if example and len(example.ids) + len(between) + len(answer) <= self.context_tokens:
                example.extend(between, supervised=False)
            else:
                if example:
                    yield example
                # A later window repeats up to half a context, unsupervised, so that its first reply has a history.
                history_room = max(min(room // 2 if example else room, room - len(answer)), room // 4)
                ids = opening + self._context(encoded, reply, history_room)[1]
                example = Example(ids, [False] * len(ids))
            example.extend(answer[: self.context_tokens - len(example.ids)], supervised=True)
            previous = reply
        if example:
            yield example

    def _document_windows(self, text: str) -> Iterator[Example]:
        ids = [*self.separators.document_start, *self.encode(text), self.separators.document_end]
        # Windows share one token, because a window's first token is never predicted.
        for start in range(0, len(ids) - 1, self.context_tokens - 1):
            window = ids[start : start + self.context_tokens]
            yield Example(window, [False] + [True] * (len(window) - 1))


def split_reply_prefix(conversation: Conversation) -> tuple[Conversation, str]:
    """The history, and the unfinished assistant message that the reply continues. That is usually empty."""
    merged = conversation.merged()
    if not merged.is_unfinished:
        return merged, ""
    *history, reply_prefix = merged.messages
    return replace(merged, messages=history or [Message(USER, "")]), reply_prefix.content


def _as_complete(context: Conversation) -> Conversation:
    """Treat the last message as complete, so that a reply starts a new turn even after an assistant message."""
    merged = context.merged()
    return Conversation.from_turns(merged.turns, first_role=merged.messages[0].role, system=merged.system)
