"""`eval tune`: grid-search the weights of a model's `ranked` preset on validation data.

Candidates are generated once, and every combination of weights ranks the same ones.
"""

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
from pangu_dialogue.eval.metrics.selection import selection_accuracy
from pangu_dialogue.model.chat.bank import ReplyBank
from pangu_dialogue.model.chat.chatbot import Chatbot
from pangu_dialogue.model.chat.ranking import SIGNALS, signals
from pangu_dialogue.model.chat.reply import Candidate
from pangu_dialogue.model.chat.tasks import as_completed
from pangu_dialogue.model.io.folder import locate_model
from pangu_dialogue.model.io.lineage import MODEL_FOLDER, read_lineage
from pangu_dialogue.model.io.packaged import BUILTIN_FOLDER
from pangu_dialogue.model.io.presets import save_preset

_MIN_ITEMS = 20
# Only the ratios matter, so consensus is fixed. Negative weights might score well, but would make a chat worse.
_WEIGHTS: dict[str, Sequence[float]] = {
    "likelihood": (0, 0.1, 0.3, 1, 2),
    "consensus": (10,),
    "rating": (0, 0.3, 1, 2),
    "similarity": (0, 1, 2, 4, 6, 9, 14),
}


class CandidateSet(NamedTuple):
    """The candidate replies to one context. `signals` has the shape [candidates, signals]."""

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
    """Save the weights with the highest F1 + 2 × BLEU-4, and return a report.

    Only weights that keep `variety` times the references' Distinct-4 qualify. The options named in `pinned` keep
    their values from `start`.
    """
    folder = Path(locate_model(model))
    if not MODEL_FOLDER.read_manifest(folder):
        raise ConfigError(f"{model}: the preset is kept in a model folder that `train` or `convert` wrote. Give one.")
    if folder.resolve() == BUILTIN_FOLDER:
        raise ConfigError(f"{model}: the packaged model is not changed in place. Copy {folder}, and tune the copy.")
    MODEL_FOLDER.check_writable(folder)
    dialogues = _dialogues(str(folder), inputs)
    if len(items := sample_items(items_of(dialogues), samples, seed)) < _MIN_ITEMS:
        raise CorpusError(f"There are {len(items)} replies to tune on. Give validation data with {_MIN_ITEMS} or more.")
    corpus = Input(retrieve_from).for_training() if retrieve_from else None
    bank = ReplyBank(corpus, str(retrieve_from)) if corpus else None
    chatbot, tuned_on = Chatbot.load(folder, safety="none"), set(map(content_hash, dialogues))
    # Otherwise retrieval would find the true replies.
    others = (dialogue for dialogue in bank.dialogues if content_hash(dialogue) not in tuned_on) if bank else ()
    chatbot = replace(chatbot, bank=bank and ReplyBank(others, f"{retrieve_from}, apart from the validation data"))
    candidate_sets = generate_candidates(chatbot, items, start, seed)
    unavailable = {"grounding", *["rating"] * (not chatbot.can_rate), *["similarity"] * (not bank)}
    fixed = {
        name: [getattr(start, f"{name}_weight")]
        for name in SIGNALS
        if name in unavailable or f"{name}_weight" in pinned
    }
    trials = list(_trials(candidate_sets, items, protocol, {**_WEIGHTS, **fixed}))
    floor = variety * score([(item.reference, item.reference) for item in items], protocol)["distinct_4"]
    if not (varied := [trial for trial in trials if trial["scores"]["distinct_4"] >= floor]):
        warn(f"No weighting reaches a Distinct-4 of {floor:.1f}, so the most varied is taken. --variety sets that bar.")
        varied = [max(trials, key=lambda trial: trial["scores"]["distinct_4"])]
    best = max(varied, key=lambda trial: trial["scores"]["f1"] + 2 * trial["scores"]["bleu_4"])
    report = {
        "samples": len(items),
        "sample_fingerprint": sample_fingerprint(items),
        "protocol": protocol.value,
        "least_distinct_4": floor,
        **best,
        "one_in_ten": selection_accuracy(chatbot, items, seed),
    }
    save_preset(folder, start.but(**best["weights"]), corpus, report)
    return report


def _dialogues(model_folder: str, inputs: Sequence[Path]) -> list[Conversation]:
    if not inputs:
        return list(validation_dialogues(read_lineage(model_folder), "INPUT"))
    records = chain(*(Input(path).for_validation() for path in inputs))
    return [record for record in records if isinstance(record, Conversation)]


def generate_candidates(
    chatbot: Chatbot, items: Sequence[Item], options: DecodingOptions, seed: int
) -> list[CandidateSet]:
    measured = options.but(likelihood_weight=1, rating_weight=options.rating_weight or int(chatbot.can_rate))
    with ProgressBar("Drawing candidates", len(items), "contexts") as progress:
        requests = [chatbot.prepare(item.context, measured.but(seed=item.hash(seed))) for item in items]
        # Prompts with a common prefix run one after another, so that they find it in the cache.
        order = sorted(range(len(items)), key=lambda index: list(requests[index].generation.prompt_ids))
        finished = as_completed(chatbot.engine, (chatbot.generate_reply(requests[index]) for index in order))
        candidates = {order[position]: output.candidates for position, output in progress.counting(finished)}
    return [CandidateSet(candidates[index], signals(candidates[index])) for index in range(len(items))]


def _trials(
    candidate_sets: Sequence[CandidateSet],
    items: Sequence[Item],
    protocol: Protocol,
    weights: Mapping[str, Sequence[float]],
) -> Iterator[dict[str, Any]]:
    choices = [weights[name] for name in SIGNALS]
    weightings = list(product(*choices))
    with ProgressBar("Trying weights", len(weightings), "weightings") as progress:
        for tried in progress.counting(weightings):
            chosen = [candidates[int((values @ tried).argmax())] for candidates, values in candidate_sets]
            pairs = [(item.reference, candidate.text) for item, candidate in zip(items, chosen, strict=True)]
            yield {
                "weights": {f"{name}_weight": weight for name, weight in zip(SIGNALS, tried, strict=True)},
                "scores": score(pairs, protocol),
                "retrieved": 100 * sum(candidate.source == "retrieved" for candidate in chosen) / len(chosen),
            }
