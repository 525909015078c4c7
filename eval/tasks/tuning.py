"""Choose a model's `ranked` preset on validation data. All weightings are tried on the same candidates."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.console import ProgressBar, warn
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.records import content_hash
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ConfigError, CorpusError
from pangu_dialogue.eval.data.items import Item, items_of, sample_fingerprint, sample_items
from pangu_dialogue.eval.data.training_data import validation_dialogues
from pangu_dialogue.eval.metrics.overlap import score
from pangu_dialogue.eval.metrics.protocols import Protocol
from pangu_dialogue.eval.metrics.selection import one_in_ten
from pangu_dialogue.model.chat.bank import ReplyBank
from pangu_dialogue.model.chat.chatbot import Chatbot
from pangu_dialogue.model.chat.own_preset import save_preset
from pangu_dialogue.model.chat.ranking import SIGNALS, signals
from pangu_dialogue.model.chat.reply import Candidate
from pangu_dialogue.model.chat.tasks import as_completed
from pangu_dialogue.model.io.folder import locate_model
from pangu_dialogue.model.io.lineage import MODEL_FOLDER
from pangu_dialogue.model.io.packaged import BUILTIN_FOLDER

_LEAST_ITEMS = 20
# Only their ratios matter, so consensus stays put. Weights below 0 could win here, and would make no sense in a chat.
_WEIGHTS: dict[str, Sequence[float]] = {
    "likelihood": (0, 0.1, 0.3, 1, 2),
    "consensus": (10,),
    "rating": (0, 0.3, 1, 2),
    "similarity": (0, 1, 2, 4, 6, 9, 14),
}


class Pool(NamedTuple):
    """One context's candidates. signals: [candidates, signals]."""

    candidates: Sequence[Candidate]
    signals: NDArray[np.float64]


def tune_ranking(
    model: str,
    inputs: Sequence[Path],
    retrieve_from: Path | None,
    start: DecodingOptions,
    pinned: Collection[str],
    *,
    samples: int,
    seed: int,
    protocol: Protocol,
    variety: float,
) -> dict[str, Any]:
    """The best F1 plus twice BLEU-4, among weightings that keep `variety` of the true replies' Distinct-4.

    `pinned` names options that stay as `start` has them.
    """
    folder = Path(locate_model(model))
    if not MODEL_FOLDER.read_manifest(folder):
        raise ConfigError(f"{model}: the preset is kept in a model folder that `train` or `convert` wrote. Give one.")
    if folder.resolve() == BUILTIN_FOLDER:
        raise ConfigError(f"{model}: the packaged model is not changed in place. Copy {folder}, and tune the copy.")
    MODEL_FOLDER.check_writable(folder)
    dialogues = _dialogues(str(folder), inputs)
    if len(items := sample_items(items_of(dialogues), samples, seed)) < _LEAST_ITEMS:
        raise CorpusError(
            f"There are {len(items)} replies to tune on. Give validation data with {_LEAST_ITEMS} or more."
        )
    corpus = Input(retrieve_from).for_training() if retrieve_from else None
    bank = ReplyBank(corpus, str(retrieve_from)) if corpus else None
    chatbot, held = Chatbot.load(folder, safety="none"), set(map(content_hash, dialogues))
    # A dialogue that is tuned on must not find its own replies.
    others = (each for each in bank.dialogues if content_hash(each) not in held) if bank else ()
    chatbot = replace(chatbot, bank=bank and ReplyBank(others, f"{retrieve_from}, apart from the validation data"))
    pools = draw_pools(chatbot, items, start, seed)
    unknowable = {"grounding", *["rating"] * (not chatbot.can_rate), *["similarity"] * (not bank)}
    fixed = {
        name: [getattr(start, f"{name}_weight")] for name in SIGNALS if name in unknowable or f"{name}_weight" in pinned
    }
    trials = list(_trials(pools, items, protocol, {**_WEIGHTS, **fixed}))
    floor = variety * score([(item.reference, item.reference) for item in items], protocol)["distinct_4"]
    if not (varied := [each for each in trials if each["scores"]["distinct_4"] >= floor]):
        warn(f"No weighting reaches a Distinct-4 of {floor:.1f}, so the most varied is taken. --variety sets that bar.")
        varied = [max(trials, key=lambda each: each["scores"]["distinct_4"])]
    best = max(varied, key=lambda each: each["scores"]["f1"] + 2 * each["scores"]["bleu_4"])
    report = {
        "samples": len(items),
        "sample_fingerprint": sample_fingerprint(items),
        "protocol": protocol.value,
        "least_distinct_4": floor,
        **best,
        "one_in_ten": one_in_ten(chatbot, items, seed),
    }
    save_preset(folder, start.but(**best["weights"]), corpus, report)
    return report


def _dialogues(place: str, inputs: Sequence[Path]) -> list[Conversation]:
    records = (
        chain(*(Input(path).for_validation() for path in inputs)) if inputs else validation_dialogues(place, "INPUT")
    )
    return [record for record in records if isinstance(record, Conversation)]


def draw_pools(chatbot: Chatbot, items: Sequence[Item], options: DecodingOptions, seed: int) -> list[Pool]:
    measured = options.but(likelihood_weight=1, rating_weight=options.rating_weight or int(chatbot.can_rate))
    with ProgressBar("Drawing candidates", len(items), "contexts") as progress:
        requests = [chatbot.prepare(item.context, measured.but(seed=item.rank(seed))) for item in items]
        # Prompts with a common prefix run one after another, so that they find it in the cache.
        order = sorted(range(len(items)), key=lambda index: list(requests[index].generation.prompt_ids))
        finished = as_completed(chatbot.engine, (chatbot.generate_reply(requests[index]) for index in order))
        candidates = {order[position]: output.candidates for position, output in progress.counting(finished)}
    return [Pool(candidates[index], signals(candidates[index])) for index in range(len(items))]


def _trials(
    pools: Sequence[Pool], items: Sequence[Item], protocol: Protocol, weights: Mapping[str, Sequence[float]]
) -> Iterator[dict[str, Any]]:
    choices = [weights[name] for name in SIGNALS]
    weightings = list(product(*choices))
    with ProgressBar("Trying weights", len(weightings), "weightings") as progress:
        for tried in progress.counting(weightings):
            chosen = [pool.candidates[int((pool.signals @ tried).argmax())] for pool in pools]
            yield {
                "weights": {f"{name}_weight": weight for name, weight in zip(SIGNALS, tried, strict=True)},
                "scores": score(
                    [(item.reference, own.text) for item, own in zip(items, chosen, strict=True)], protocol
                ),
                "retrieved": 100 * sum(own.source == "retrieved" for own in chosen) / len(chosen),
            }
