"""Response selection (R10@1): how often a model ranks the true reply first among ten candidates."""

import random
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.eval.data.items import Item
from pangu_dialogue.eval.metrics.intervals import groups_of, mean
from pangu_dialogue.model.chat.chatbot import Chatbot
from pangu_dialogue.model.chat.ranking import bad_reply_request
from pangu_dialogue.model.chat.tasks import gather

_DISTRACTORS = 9


def selection_accuracy(chatbot: Chatbot, items: Sequence[Item], seed: int) -> dict[str, Any] | None:
    """Rank by likelihood, and by the learned rating if the model has one. Chance is 10%.

    The distractors are true replies from other dialogues. Returns None if there are too few of them.
    """
    rng, hits = random.Random(seed), dict[str, list[float]]()
    keyed = [(item, match_key(item.reference)) for item in items]
    with ProgressBar("Picking one reply in ten", len(items), "contexts") as progress:
        for item, key in progress.counting(keyed):
            others = [
                other.reference for other, other_key in keyed if other.dialogue != item.dialogue and other_key != key
            ]
            if len(others) < _DISTRACTORS:
                return None
            candidates = [item.reference, *rng.sample(others, _DISTRACTORS)]
            for name, (true_score, *distractor_scores) in _scores(chatbot, item, candidates).items():
                hits.setdefault(name, []).append(100 * (true_score > max(distractor_scores)))
    groups = groups_of([item.dialogue for item in items])
    accuracies = {name: mean(values, groups) for name, values in hits.items()}
    return {
        name: {"accuracy": accuracy.value, "interval": accuracy.wilson_interval(len(items))}
        for name, accuracy in accuracies.items()
    }


def _scores(chatbot: Chatbot, item: Item, replies: Sequence[str]) -> dict[str, list[float]]:
    likelihood = list(map(fmean, gather(chatbot.engine, (chatbot.score_reply(item.context, text) for text in replies))))
    history = chatbot.chat_format.rating_history(item.context)
    requests = [bad_reply_request(chatbot.chat_format, history, text) for text in replies if chatbot.can_rate]
    as_bad = chatbot.engine.generate(requests)
    rating = [good - fmean(bad.continuation_logprobs) for good, bad in zip(likelihood, as_bad, strict=False)]
    return {"likelihood": likelihood} | ({"rating": rating} if rating else {})
