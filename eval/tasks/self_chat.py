"""`eval self-chat`: a model talks with itself or with a partner, starting from a set of openers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.eval.backends.base import Backend, Question
from pangu_dialogue.eval.data.items import seeded_hash
from pangu_dialogue.eval.data.json_records import write_records
from pangu_dialogue.eval.data.openers import Opener, sample_openers
from pangu_dialogue.eval.data.outputs import DIALOGUES_FILE, SELF_CHAT, Chat
from pangu_dialogue.eval.data.replies import warn_of_cut_off
from pangu_dialogue.eval.metrics.coherence import CoherenceScorer
from pangu_dialogue.eval.metrics.self_chat import score_chats, summarize_chats
from pangu_dialogue.eval.reports.files import Failure, write_incomplete_report, write_report
from pangu_dialogue.eval.tasks.answer_cache import AnswerCache, resumable_output
from pangu_dialogue.folders import json_digest

_SHOWN_DIALOGUES = 30


class Speaker(NamedTuple):
    backend: Backend
    decoding: DecodingOptions


def evaluate_self_chat(
    speakers: Sequence[Speaker],
    prompt_set: Sequence[Opener],
    out: Path,
    *,
    prompts: Path | None,
    samples: int | None,
    seed: int,
    scorer: CoherenceScorer | None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """`speakers` holds the model, which answers the opener, and then its partner if it has one."""
    (model, decoding), partner = speakers[0], speakers[-1].backend
    openers = sample_openers(prompt_set, samples, seed)
    settings = [[speaker.decoding.model_dump(exclude_defaults=True) for speaker in speakers], samples, seed]
    inputs = [[speaker.backend.origin() for speaker in speakers], prompts, scorer and scorer.origin, settings]
    with resumable_output(SELF_CHAT, out, inputs, overwrite=overwrite) as (staging, cache):
        chats, failed = _generate_chats(cache, speakers, openers, seed if decoding.seed is None else decoding.seed)
        write_records(staging / DIALOGUES_FILE, chats)
        report: dict[str, Any] = {
            "model": model.name,
            "answered_by": cache.answered_by.get(model),
            "partner": partner.name,
            "partner_answered_by": cache.answered_by.get(partner),
            "prompts": str(prompts or "the built-in set (model-written)"),
            "sample_fingerprint": json_digest(list(map(list, openers)))[:16],
            "seed": seed,
            "decoding": model.applied_decoding(decoding),
            "samples": len(openers),
            "failed": len(failed),
            "cut_off": sum(len(chat.cut_off or ()) for chat in chats),
        }
        if failed:
            return write_incomplete_report(SELF_CHAT, staging, report, failed, "dialogues")
        warn_of_cut_off(report["cut_off"], sum(len(chat.turns) - 1 for chat in chats))
        scored = score_chats(chats, scorer)
        report |= summarize_chats(scored) | {
            "by_domain": {
                domain: summarize_chats([dialogue for dialogue in scored if dialogue.chat.domain == domain])
                for domain in sorted({chat.domain or "" for chat in chats})
            },
            "by_speaker": {
                name: summarize_chats([dialogue.of_speaker(speaker) for dialogue in scored])
                for speaker, name in enumerate(("model", "partner"))
            },
            "coherence_check": scorer and scorer.check(),
        }
        write_report(SELF_CHAT, staging, "self_chat", report, dialogues=scored[:_SHOWN_DIALOGUES])
    return report


def _generate_chats(
    cache: AnswerCache, speakers: Sequence[Speaker], openers: Sequence[Opener], seed: int
) -> tuple[list[Chat], list[Failure]]:
    """Generate one turn of all dialogues at a time, as a batch. A dialogue stops at its first failure."""
    histories = {index: [opener.text] for index, opener in enumerate(openers)}
    cut_off_turns: dict[int, list[int]] = {}
    failed: list[Failure] = []
    longest = max(opener.turns for opener in openers)
    for turn in range(1, longest):
        active = {index: turns for index, turns in histories.items() if turn < openers[index].turns}
        questions = [
            Question(Conversation.from_turns(turns), seed=seeded_hash(seed, *turns) % 2**31)
            for turns in active.values()
        ]
        backend, decoding = speakers[(turn - 1) % len(speakers)]
        answers = cache.answer(backend, questions, decoding, f"Turn {turn + 1} of {longest}")
        for index, answer in zip(active, answers, strict=True):
            if answer.text is None:
                failed.append({"turns": histories.pop(index), "error": answer.error})
            else:
                histories[index].append(answer.text)
                if answer.is_cut:
                    cut_off_turns.setdefault(index, []).append(turn)
    chats = [
        Chat(domain=opener.domain, turns=histories[index], keywords=opener.keywords, cut_off=cut_off_turns.get(index))
        for index, opener in enumerate(openers)
        if index in histories
    ]
    return chats, failed
