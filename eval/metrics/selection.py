"""How often a model picks a context's true reply from ten, by its learned rating and by likelihood."""

import random
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.eval.data.items import Item
from pangu_dialogue.eval.metrics.intervals import groups_of
from pangu_dialogue.eval.metrics.overlap import mean
from pangu_dialogue.model.chat.chatbot import Chatbot
from pangu_dialogue.model.chat.ranking import bad_reply_request
from pangu_dialogue.model.chat.tasks import gather

WRONG_REPLIES = 9


def one_in_ten(chatbot: Chatbot, items: Sequence[Item], seed: int) -> dict[str, Any] | None:
    """The nine are true replies of other dialogues. Chance is 10. None if there are too few of them."""
    rng, hits = random.Random(seed), dict[str, list[float]]()
    bare = [match_key(item.reference) for item in items]
    with ProgressBar("Picking one reply in ten", len(items), "contexts") as progress:
        for item, own in progress.counting(zip(items, bare, strict=True)):
            others = [
                o.reference for o, text in zip(items, bare, strict=True) if o.dialogue != item.dialogue and text != own
            ]
            if len(others) < WRONG_REPLIES:
                return None
            for name, (true, *wrong) in _scores(
                chatbot, item, [item.reference, *rng.sample(others, WRONG_REPLIES)]
            ).items():
                hits.setdefault(name, []).append(100 * (true > max(wrong)))
    found = {name: mean(own, groups_of([item.dialogue for item in items])) for name, own in hits.items()}
    return {name: {"accuracy": own.value, "interval": own.share_interval(len(items))} for name, own in found.items()}


def _scores(chatbot: Chatbot, item: Item, replies: Sequence[str]) -> dict[str, list[float]]:
    likelihood = list(map(fmean, gather(chatbot.engine, (chatbot.score_reply(item.context, text) for text in replies))))
    history = chatbot.chat_format.rating_history(item.context)
    requests = [bad_reply_request(chatbot.chat_format, history, text) for text in replies if chatbot.can_rate]
    as_bad = chatbot.engine.generate(requests)
    rating = [good - fmean(bad.continuation_logprobs) for good, bad in zip(likelihood, as_bad, strict=False)]
    return {"likelihood": likelihood} | ({"rating": rating} if rating else {})
