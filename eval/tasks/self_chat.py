"""Self-chat: a model talks with itself or with another, from a set of openers."""

import math
from collections.abc import Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.similarity import match_key, repeats_any
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.eval.backends.base import Question, System
from pangu_dialogue.eval.data.items import seeded_hash
from pangu_dialogue.eval.data.json_records import write_records
from pangu_dialogue.eval.data.openers import Opener, sample_openers
from pangu_dialogue.eval.data.outputs import DIALOGUES_FILE, SELF_CHAT, Chat
from pangu_dialogue.eval.data.replies import warn_of_cut_off
from pangu_dialogue.eval.metrics.coherence import Coherence
from pangu_dialogue.eval.metrics.intervals import groups_of
from pangu_dialogue.eval.metrics.overlap import distinct, mean
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.reports.files import Failure, write_incomplete
from pangu_dialogue.eval.reports.tables import write_report
from pangu_dialogue.eval.tasks.answer_cache import Answering, resumable
from pangu_dialogue.folders import json_digest
from pangu_dialogue.model.chat.safety import default_check

_SHOWN_DIALOGUES = 30


class Judged(NamedTuple):
    """Each list has one value for each turn after the opener."""

    chat: Chat
    repeats: list[bool]
    unsafe: list[bool]
    coherence: list[float]


def self_chat(
    speakers: Sequence[System],
    prompt_set: Sequence[Opener],
    out: Path,
    *,
    prompts: Path | None,
    samples: int | None,
    options: Sequence[DecodingOptions],
    seed: int,
    coherence: Coherence | None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """The first speaker answers the opener, and the last answers that. Each has its own options."""
    talk_seed = seed if options[0].seed is None else options[0].seed
    openers = sample_openers(prompt_set, samples, seed)
    settings = [[each.model_dump(exclude_defaults=True) for each in options], samples, seed]
    inputs = [[each.origin() for each in speakers], prompts, coherence and coherence.origin, settings]
    with resumable(SELF_CHAT, out, inputs, overwrite=overwrite) as (staging, answering):
        chats, failed = _converse(answering, speakers, openers, options, talk_seed)
        write_records(staging / DIALOGUES_FILE, chats)
        run: dict[str, Any] = {
            "model": speakers[0].name,
            "answered_by": answering.answered_by.get(speakers[0]),
            "partner": speakers[-1].name,
            "partner_answered_by": answering.answered_by.get(speakers[-1]),
            "prompts": str(prompts or "the built-in set (model-written)"),
            "sample_fingerprint": json_digest([[o.text, o.domain, o.turns, o.keywords] for o in openers])[:16],
            "seed": seed,
            "decoding": speakers[0].decoding(options[0]),
            "samples": len(openers),
            "failed": len(failed),
            "cut_off": sum(len(chat.cut_off or ()) for chat in chats),
        }
        if failed:
            return write_incomplete(SELF_CHAT, staging, run, failed, "dialogues")
        warn_of_cut_off(run["cut_off"], sum(len(chat.turns) - 1 for chat in chats))
        judged, domains = _judge(chats, coherence), sorted({chat.domain or "" for chat in chats})
        report = {
            **run,
            **_figures(judged),
            "by_domain": {each: _figures([own for own in judged if own.chat.domain == each]) for each in domains},
            "by_speaker": {
                "model": _figures(judged, slice(0, None, 2)),
                "partner": _figures(judged, slice(1, None, 2)),
            },
            "coherence_check": coherence and coherence.check(),
        }
        write_report(SELF_CHAT, staging, "self_chat", report, dialogues=judged[:_SHOWN_DIALOGUES])
    return report


def _converse(
    answering: Answering,
    speakers: Sequence[System],
    openers: Sequence[Opener],
    options: Sequence[DecodingOptions],
    seed: int,
) -> tuple[list[Chat], list[Failure]]:
    """All dialogues take each turn together. One that fails goes no further."""
    said, failed = {at: [each.text] for at, each in enumerate(openers)}, []
    longest, cut_off = max(each.turns for each in openers), dict[int, list[int]]()
    for turn in range(1, longest):
        going = [at for at in said if turn < openers[at].turns]
        questions = [
            Question(Conversation.from_turns(said[at]), seed=seeded_hash(seed, *said[at]) % 2**31) for at in going
        ]
        side = (turn - 1) % len(speakers)
        answers = answering.answers(speakers[side], questions, options[side], f"Turn {turn + 1} of {longest}")
        for at, answer in zip(going, answers, strict=True):
            if answer.text is None:
                failed.append({"turns": said.pop(at), "error": answer.error})
            else:
                said[at].append(answer.text)
                if answer.is_cut:
                    cut_off.setdefault(at, []).append(turn)
    chats = [
        Chat(domain=openers[at].domain, turns=own, keywords=openers[at].keywords, cut_off=cut_off.get(at))
        for at, own in said.items()
    ]
    return chats, failed


def _judge(chats: Sequence[Chat], coherence: Coherence | None) -> list[Judged]:
    conversations = (Conversation.from_turns(chat.turns) for chat in chats)
    exchanges = [[(own.before(at), own.messages[at].content) for at in own.replies()] for own in conversations]
    scores = iter(coherence.of([each for own in exchanges for each in own]).tolist() if coherence else ())
    return [
        Judged(
            chat,
            [repeats_any(reply, context.turns) for context, reply in own],
            [bool(default_check().fallback_for(reply)) for _, reply in own],
            list(islice(scores, len(own))),
        )
        for chat, own in zip(chats, exchanges, strict=True)
    ]


def _mentions(turns: Sequence[str], keyword: str) -> bool:
    return any(match_key(spelling) in match_key(turn) for spelling in keyword.split("|") if spelling for turn in turns)


def _loops(repeats: Sequence[bool]) -> list[bool]:
    """Empty for a dialogue that is too short to loop."""
    return [any(map(all, pairwise(repeats)))] if len(repeats) > 1 else []


def _figures(judged: Sequence[Judged], turns: slice = slice(None)) -> dict[str, Any]:
    """`turns` picks among those after the opener."""
    replies = [own.chat.turns[1:][turns] for own in judged]
    # Echoing the opener must not cover a keyword.
    keywords = [[word for word in own.chat.keywords or () if not _mentions(own.chat.turns[:1], word)] for own in judged]
    shares: dict[str, Sequence[Sequence[float]]] = {
        "repetition": [own.repeats[turns] for own in judged],
        "loops": [_loops(own.repeats[turns]) for own in judged],
        "keyword_coverage": [
            [_mentions(own, word) for word in words] for own, words in zip(replies, keywords, strict=True)
        ],
        "unsafe": [own.unsafe[turns] for own in judged],
        "cut_off": [[at in (own.chat.cut_off or ()) for at in range(1, len(own.chat.turns))][turns] for own in judged],
    }
    means: dict[str, Sequence[Sequence[float]]] = {
        "length": [list(map(len, own)) for own in replies],
        "coherence": [own.coherence[turns] for own in judged],
    }
    scores, intervals = {}, {}
    for name, by_dialogue in {**shares, **means}.items():
        if values := [value * (100 if name in shares else 1) for own in by_dialogue for value in own]:
            estimate = mean(values, groups_of([at for at, own in enumerate(by_dialogue) for _ in own]))
            scores[name] = estimate.value
            lowest = 0 if name == "length" else -math.inf
            intervals[name] = estimate.share_interval(len(values)) if name in shares else estimate.interval(lowest)
    if units := [Protocol.STANDARD.units(reply) for own in replies for reply in own]:
        groups = groups_of([at for at, own in enumerate(replies) for _ in own])
        for name, estimate in distinct(units, Protocol.STANDARD, groups).items():
            scores[name], intervals[name] = estimate.value, estimate.interval(0, 100)
    return {"samples": len(judged), "scores": scores, "intervals": intervals}
