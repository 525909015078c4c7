"""Let replies end by themselves, instead of cutting them at the default `max_tokens` of a chat."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.eval.backends.base import Answer, Question

Generate = Callable[[Sequence[Question], DecodingOptions], Iterable[tuple[int, Answer]]]

NO_LIMIT = 2**31 - 1  # The largest valid `max_tokens`.
_DEFAULT_LIMIT = DecodingOptions().max_tokens
_RAISED_LIMIT = 1024


def without_default_limit(decoding: DecodingOptions) -> DecodingOptions:
    return decoding.but(max_tokens=NO_LIMIT) if decoding.max_tokens == _DEFAULT_LIMIT else decoding


def decoding_to_json(decoding: DecodingOptions) -> dict[str, Any]:
    return decoding.model_dump() | ({"max_tokens": None} if decoding.max_tokens == NO_LIMIT else {})


def generate_until_complete(
    generate: Generate, questions: Sequence[Question], decoding: DecodingOptions
) -> Iterator[tuple[int, Answer]]:
    """With NO_LIMIT, generate at the default limit first, and then again at a higher one for replies that were cut.

    Our engine reserves `max_tokens` for each reply, which shortens the history and shrinks the batch. Most replies
    are short, so starting with a high limit would cost both quality and speed.
    """
    limits = (_DEFAULT_LIMIT, _RAISED_LIMIT) if decoding.max_tokens == NO_LIMIT else (decoding.max_tokens,)
    pending = list(range(len(questions)))
    for limit in limits:
        if not pending:
            return
        asked, pending = pending, []
        for position, answer in generate([questions[index] for index in asked], decoding.but(max_tokens=limit)):
            if answer.is_cut and limit != limits[-1]:
                pending.append(asked[position])
            else:
                yield asked[position], answer.without_reasoning()
