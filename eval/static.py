"""Static evaluation: answer test contexts in batches, and score the replies beside simple baselines."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.reading.inputs import Input
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.eval.items import Item, items_of, sample_items
from pangu_dialogue.eval.metrics import Protocol, score
from pangu_dialogue.eval.replies import REPLIES_FILE, ScoredReply, score_replies, write_replies
from pangu_dialogue.eval.report import write_html
from pangu_dialogue.folders import FolderKind
from pangu_dialogue.model.chatbot import Chatbot, Conversation
from pangu_dialogue.model.loss import token_nats
from pangu_dialogue.model.options import DecodingOptions

STATIC_EVALUATION = FolderKind("static evaluation", "report.json", version=1, entries=(REPLIES_FILE, "report.html"))
DEFAULT_BATCH_SIZE = 16


def evaluate_static(
    model: str | Path,
    inputs: Sequence[Path],
    out: Path,
    *,
    options: DecodingOptions,
    protocol: Protocol = Protocol.STANDARD,
    samples: int | None = None,
    seed: int = 0,
    batch_size: int = DEFAULT_BATCH_SIZE,
) -> dict[str, Any]:
    """Write the replies and the reports to `out`, and return what report.json holds."""
    STATIC_EVALUATION.check_writable(out)
    selections = [Input(path).for_evaluation() for path in inputs]
    items = sample_items(items_of(chain(*selections)), samples, seed)
    if not items:
        raise CorpusError(f"{selections[0]}: there is no reply to score. Give dialogues of two turns or more.")
    chatbot = Chatbot.load(model)
    with STATIC_EVALUATION.create(out) as staging:
        replies = _answer_all(chatbot, items, options, seed, batch_size)
        report = {
            "model": str(model),
            "data": [str(selection) for selection in selections],
            "samples": len(items),
            "seed": seed,
            "protocol": protocol.value,
            "decoding": options.model_dump(),
            "scores": score_replies(replies, protocol),
            "baselines": _baselines(items, protocol),
        }
        write_replies(staging / REPLIES_FILE, replies)
        write_html(staging / "report.html", report, replies)
        STATIC_EVALUATION.write_manifest(staging, report)
    return report


def _answer_all(
    chatbot: Chatbot, items: Sequence[Item], options: DecodingOptions, seed: int, batch_size: int
) -> list[ScoredReply]:
    # Contexts of like length share a batch, so that little of it is padding.
    order = sorted(range(len(items)), key=lambda index: sum(map(len, items[index].context)))
    replies: dict[int, ScoredReply] = {}
    first_seed = seed if options.seed is None else options.seed
    with ProgressBar("Answering", len(items), "contexts") as progress:
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            answered = _answer(
                chatbot, [items[index] for index in batch], options.but(seed=(first_seed + start) % 2**63)
            )
            replies.update(zip(batch, answered, strict=True))
            progress.advance(len(batch))
    return [replies[index] for index in range(len(items))]


def _answer(chatbot: Chatbot, items: Sequence[Item], options: DecodingOptions) -> Iterator[ScoredReply]:
    replies = chatbot.answer([Conversation(item.context, item.system) for item in items], options)
    windows = [chatbot.chat_format.reply_examples(item.context, item.reference, item.system) for item in items]
    rows = list(chain(*windows))
    with torch.inference_mode():
        batches = (rows[start : start + len(items)] for start in range(0, len(rows), len(items)))
        nats = torch.cat([token_nats(chatbot.model, batch) for batch in batches])
    nats_by_item = nats.split([sum(sum(example.supervised) for example in own) for own in windows])
    for item, reply, own_nats in zip(items, replies, nats_by_item, strict=True):
        yield ScoredReply(
            context=item.context,
            reference=item.reference,
            hypothesis=reply.text,
            reference_nats=own_nats.sum().item(),
            reference_tokens=len(own_nats),
        )


def _baselines(items: Sequence[Item], protocol: Protocol) -> dict[str, dict[str, float]]:
    references = [item.reference for item in items]
    # The items are in hash order, so each one's neighbour is a random other item.
    others = [*references[1:], references[0]]
    human = score(zip(references, references, strict=True), protocol)
    return {
        "echo": score(((item.reference, item.context[-1]) for item in items), protocol),
        "random": score(zip(references, others, strict=True), protocol),
        "human": {name: value for name, value in human.items() if name.startswith("distinct")},
    }
