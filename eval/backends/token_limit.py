"""Replies that are fit to score: not cut off at a limit that nobody chose, and without reasoning."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.eval.backends.base import Answer, Question
from pangu_dialogue.eval.data.reasoning import ONLY_REASONING, without_reasoning

Ask = Callable[[Sequence[Question], DecodingOptions], Iterable[tuple[int, Answer]]]

# The largest `max_tokens` that there is. It stands for "let the reply end by itself".
NO_LIMIT = 2**31 - 1
_DEFAULT_LIMIT, _RAISED_LIMIT = DecodingOptions().max_tokens, 1024
RAISE_THE_LIMIT = "--set max_tokens=N gives it more room"


def without_default_limit(options: DecodingOptions) -> DecodingOptions:
    return options.but(max_tokens=NO_LIMIT) if options.max_tokens == _DEFAULT_LIMIT else options


def reported(options: DecodingOptions) -> dict[str, Any]:
    return options.model_dump() | ({"max_tokens": None} if options.max_tokens == NO_LIMIT else {})


def whole_answers(ask: Ask, questions: Sequence[Question], options: DecodingOptions) -> Iterator[tuple[int, Answer]]:
    """For our own engine. Without a limit, only the replies that outgrow the default one are made again with more room.

    The engine takes a reply's room from the history and from the batch, so short replies are best made with little.
    """
    limits = (_DEFAULT_LIMIT, _RAISED_LIMIT) if options.max_tokens == NO_LIMIT else (options.max_tokens,)
    pending = list(range(len(questions)))
    for limit in limits:
        if not pending:
            return
        asked, pending = pending, []
        for at, answer in ask([questions[index] for index in asked], options.but(max_tokens=limit)):
            if answer.is_cut and limit != limits[-1]:
                pending.append(asked[at])
            else:
                yield asked[at], reply_only(answer)


def reply_only(answer: Answer) -> Answer:
    if answer.text is None:
        return answer
    if (text := without_reasoning(answer.text)) is None:
        return answer.failing(f"{ONLY_REASONING}; {RAISE_THE_LIMIT}" if answer.is_cut else ONLY_REASONING)
    return answer._replace(text=text)
