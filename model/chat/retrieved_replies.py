"""The candidates that need no decoding: replies from a corpus, and the bare value of a fact."""

from collections.abc import Iterable, Iterator, Sequence

from pangu_dialogue.data_pipeline.conversation import Fact
from pangu_dialogue.model.chat.bank import ReplyBank, Retrieved
from pangu_dialogue.model.chat.knowledge import KnowledgeBase, fact_text, is_asked_for
from pangu_dialogue.model.chat.reply import Candidate
from pangu_dialogue.model.engine.inputs import GenerationRequest
from pangu_dialogue.model.tokenization.chat_format import ChatFormat


def retrieve_replies(
    turns: Sequence[str], facts: Sequence[Fact], bank: ReplyBank | None, knowledge: KnowledgeBase | None, count: int
) -> Iterator[Retrieved]:
    """`knowledge` is where the facts were looked up. It is None if the caller gave them."""
    if facts and is_asked_for(facts[0], turns[-1]):
        yield Retrieved(_as_sentence(facts[0].value), 0.0, facts[:1])
    if bank and not facts:
        yield from (reply._replace(facts=()) for reply in bank.retrieve(turns, count))
    elif bank and knowledge:
        yield from bank.retrieve_with_facts(knowledge, turns)


def as_candidates(
    replies: Iterable[Retrieved], request: GenerationRequest, chat_format: ChatFormat
) -> Iterator[Candidate]:
    """Keeps the replies that the model could have generated: within the length limits, and without a stop string."""
    params = request.params
    max_tokens = min(params.max_tokens, chat_format.context_tokens - len(request.prompt_ids))
    for whole, similarity, facts in replies:
        if not whole.startswith(request.reply_prefix):
            continue
        text = whole.removeprefix(request.reply_prefix)
        tokens = [*chat_format.encode(text), chat_format.end_id]
        if params.min_tokens < len(tokens) <= max_tokens and not any(stop in text for stop in params.stop):
            yield Candidate(text, "retrieved", tokens, list(map(fact_text, facts)), similarity=similarity)


def _as_sentence(value: str) -> str:
    words = value.rstrip("。，,、；;：: ")
    return words if words.endswith(tuple("！!？?….")) else f"{words}。"
