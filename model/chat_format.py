"""Turns in, token ids and a loss mask out. Training, evaluation and serving all come through here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from transformers import PreTrainedTokenizerBase

from pangu_dialogue.data_pipeline.records import ASSISTANT, Dialogue, Record
from pangu_dialogue.model.separators import Separators, separators_of, text_encoder

# Part of the key of cached tokenised data. Raise it when the same record would give other examples.
FORMAT_REVISION = 1

LossTurns = Literal["all", "assistant", "last"]


@dataclass
class Example:
    """`supervised[i]` says whether predicting `ids[i]` carries loss."""

    ids: list[int]
    supervised: list[bool]

    def extend(self, ids: Sequence[int], *, supervised: bool) -> None:
        self.ids += ids
        self.supervised += [supervised] * len(ids)


class Prompt(NamedTuple):
    ids: list[int]
    dropped_turns: int
    is_truncated: bool
    kept_facts: int = 0


class ChatFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, context_tokens: int) -> None:
        self.tokenizer, self.context_tokens = tokenizer, context_tokens
        self.separators: Separators = separators_of(tokenizer)
        self.encode, self._system_tokens = text_encoder(tokenizer), context_tokens // 4

    @property
    def end_id(self) -> int:
        """The token that ends a reply."""
        return self.separators.after_reply[0]

    def prompt(
        self, turns: Sequence[str], system: str | None = None, facts: Sequence[str] = (), *, reply_tokens: int = 0
    ) -> Prompt:
        """Ids to continue from. The oldest turns go first, to leave the reply up to half of the context.

        Facts close the last turn. There they leave the cache of the history intact, and fit into any chat template.
        """
        opening = self._opening(system)
        room = self.context_tokens - len(opening) - min(reply_tokens, self.context_tokens // 2)
        encoded = [self.encode(turn) for turn in turns]
        kept_facts, fact_ids = self._facts(facts, room * 3 // 4)
        encoded[-1] = encoded[-1] + fact_ids
        start, context = self._context(encoded, len(encoded), room)
        is_cut = len(context) < len(self._turns(encoded, start, len(encoded)))
        is_cut |= bool(system) and len(self.encode(system or "")) > self._system_tokens
        is_cut |= len(fact_ids) < sum(len(self.separators.before_fact) + len(self.encode(fact)) for fact in facts)
        return Prompt(opening + context, start, is_cut or start > 0, kept_facts)

    def reply_examples(
        self,
        turns: Sequence[str],
        reply: str,
        system: str | None = None,
        facts: Sequence[str] = (),
        *,
        reply_tokens: int = 0,
    ) -> list[Example]:
        """The prompt for `turns`, then `reply` and its end token as the only supervised tokens.

        A reply that outgrows the context goes on in further windows, so that every token of it is scored.
        """
        answer = [*self.encode(reply), self.end_id]
        history = self.prompt(turns, system, facts, reply_tokens=max(len(answer), reply_tokens)).ids
        examples = []
        while answer:
            room = self.context_tokens - len(history)
            examples.append(example := Example(history, [False] * len(history)))
            example.extend(answer[:room], supervised=True)
            history, answer = example.ids[-(self.context_tokens // 2) :], answer[room:]
        return examples

    def rating_history(self, turns: Sequence[str], system: str | None = None) -> list[int]:
        return self.prompt(turns, system, reply_tokens=self.context_tokens).ids

    def bad_reply_example(self, history: Sequence[int], replies: Sequence[str]) -> Example:
        """The history, then as many of the replies as fit, each behind the mark of a bad one.

        A model that has learned these rates a reply by how much likelier it is without the mark than with it.
        """
        example, mark = Example(list(history), [False] * len(history)), self.separators.before_bad_reply
        for reply in replies:
            answer, room = [*self.encode(reply), self.end_id], self.context_tokens - len(example.ids) - len(mark)
            if len(answer) > room and any(example.supervised):
                break
            example.extend(mark[: self.context_tokens - len(example.ids) - 1], supervised=False)
            example.extend(answer[: max(room, 1)], supervised=True)
        return example

    def examples(self, record: Record, loss_turns: LossTurns = "all") -> Iterator[Example]:
        """Training examples that fit the context, and supervise each chosen turn exactly once."""
        if not isinstance(record, Dialogue):
            yield from self._document_windows(record.text)
            return
        opening, encoded = self._opening(record.system), [self.encode(turn) for turn in record.turns]
        replies, stride = supervised_turns(record, loss_turns), self.separators.reply_stride
        for first in range(1, 1 + stride):
            yield from self._dialogue_windows(opening, encoded, [at for at in replies if (at - first) % stride == 0])

    def decode_reply(self, ids: Sequence[int]) -> str:
        """A reply can stop, or stray, inside a character that is spelled in bytes. Those bytes are left out."""
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True)).replace("\ufffd", "")

    def _opening(self, system: str | None) -> list[int]:
        if not system:
            return list(self.separators.opening)
        text = self.encode(system)[: self._system_tokens]
        return [*self.separators.before_system, *text, *self.separators.after_system]

    def _facts(self, facts: Sequence[str], room: int) -> tuple[int, list[int]]:
        """How many of them fit, and their ids. Only the first is ever cut."""
        kept, ids = 0, list[int]()
        for fact in facts:
            own = [*self.separators.before_fact, *self.encode(fact)]
            if kept and len(ids) + len(own) > room:
                break
            kept, ids = kept + 1, ids + own[:room]
        return kept, ids

    def _closing(self, turns_before_reply: int) -> Sequence[int]:
        return self.separators.after_query if turns_before_reply % 2 else self.separators.after_reply

    def _speaker(self, index: int) -> Sequence[int]:
        """The token that says whose turn this is, if the tokenizer marks that."""
        return self.separators.speakers[index % 2 : index % 2 + 1]

    def _turns(self, encoded: Sequence[list[int]], start: int, reply: int) -> list[int]:
        """All that stands from the turn at `start` up to the first token of `reply`."""
        ids: list[int] = []
        for index in range(start, reply):
            ids += (*self._speaker(index), *encoded[index], *self._closing(reply - index))
        return [*ids, *self._speaker(reply)]

    def _context(self, encoded: Sequence[list[int]], reply: int, room: int) -> tuple[int, list[int]]:
        """The newest turns before `reply` that fit, and the first one's index. A lone long turn keeps its end."""
        start, size = reply - 1, len(self._speaker(reply))
        for index in reversed(range(reply)):
            size += len(self._speaker(index)) + len(encoded[index]) + len(self._closing(reply - index))
            if size > room:
                break
            if (reply - 1 - index) % self.separators.reply_stride == 0:
                start = index
        ids = self._turns(encoded, start, reply)
        if start == 1 and self.separators.reply_stride == 2:
            # A template opens with the user, so a first turn of the assistant's follows an empty one of theirs.
            first = [*self.separators.after_query, *encoded[0], *self.separators.after_reply]
            if len(first) + len(ids) <= room:
                return 0, first + ids
        return start, ids[-max(room, 1) :]

    def _dialogue_windows(self, opening: list[int], encoded: list[list[int]], replies: list[int]) -> Iterator[Example]:
        room, example, previous = self.context_tokens - len(opening), None, 0
        for reply in replies:
            answer = [*encoded[reply], self.end_id]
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


def supervised_turns(dialogue: Dialogue, loss_turns: LossTurns) -> list[int]:
    """The turns that carry loss. Where no role is the assistant's, the second speaker counts as that."""
    every = range(1, len(dialogue.turns))
    if loss_turns == "all":
        return list(every)
    roles = dialogue.roles if dialogue.roles and ASSISTANT in dialogue.roles else None
    if loss_turns == "last":
        return [index for index in every if not roles or roles[index] == ASSISTANT][-1:]
    return [index for index in every if (roles[index] == ASSISTANT if roles else index % 2)]
