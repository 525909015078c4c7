"""The candidates that need no decoding: replies from a corpus, and a fact's bare value."""

from collections.abc import Iterator, Sequence

from pangu_dialogue.data_pipeline.conversation import Fact
from pangu_dialogue.model.chat.bank import ReplyBank, Retrieved
from pangu_dialogue.model.chat.knowledge import KnowledgeBase, fact_text, is_asked_for
from pangu_dialogue.model.chat.ranking import Candidate
from pangu_dialogue.model.engine.search import Prompted
from pangu_dialogue.model.tokenization.chat_format import ChatFormat


def _as_sentence(value: str) -> str:
    words = value.rstrip("。，,、；;：: ")
    return words if words.endswith(tuple("！!？?….")) else f"{words}。"


def offered_replies(
    turns: Sequence[str], facts: Sequence[Fact], bank: ReplyBank | None, knowledge: KnowledgeBase | None, count: int
) -> Iterator[Retrieved]:
    """`knowledge` is where the facts were looked up, if they were."""
    if facts and is_asked_for(facts[0], turns[-1]):
        yield Retrieved(_as_sentence(facts[0].value), 0.0, facts[:1])
    if bank and not facts:
        yield from (each._replace(facts=()) for each in bank.retrieve(turns, count))
    elif bank and knowledge:
        yield from bank.true_to(knowledge, turns)


def within_limits(offers: Iterator[Retrieved], prompted: Prompted, chat_format: ChatFormat) -> Iterator[Candidate]:
    """Only what the request would have let the model say. Of a reply that has been begun, they hold the rest."""
    options = prompted.options
    longest = min(options.max_tokens, chat_format.context_tokens - len(prompted.ids))
    for whole, similarity, facts in offers:
        if not whole.startswith(prompted.begun):
            continue
        text = whole.removeprefix(prompted.begun)
        tokens = [*chat_format.encode(text), chat_format.end_id]
        if options.min_tokens < len(tokens) <= longest and not any(stop in text for stop in prompted.stop):
            yield Candidate(text, "retrieved", tokens, similarity=similarity, facts=list(map(fact_text, facts)))
