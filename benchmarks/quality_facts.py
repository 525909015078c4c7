"""How often a reply states the price, address, phone number or opening hours that it was asked for."""

import random
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.readers.knowledge_file import read_knowledge
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.eval.backends.base import Question
from pangu_dialogue.eval.backends.local import Aids, LocalModel

QUESTIONS = {
    "门票": "{}的门票多少钱？",
    "地址": "{}在什么地方？",
    "电话": "{}的电话是多少？",
    "开放时间": "{}几点开门？",
}
PLACES_EACH = 50


def states(reply: str, value: str) -> bool:
    """Its whole first clause, digit for digit. Many values go on to list further prices or numbers."""
    wanted = match_key(next(filter(str.strip, re.split("[,，;；。]", value)), value))
    return bool(re.search(r"(?<!\d)" * wanted[0].isdigit() + re.escape(wanted), match_key(reply)))


def percent(hits: Sequence[bool]) -> float:
    return round(100 * sum(hits) / len(hits), 1)


def in_dialogues(test: Path, replies: Mapping[str, list[dict[str, Any]]]) -> dict[str, float]:
    """The turns that follow a question and are annotated with such a value. The annotation only marks the reply."""
    values: dict[tuple[str, ...], list[str]] = {}
    for dialogue in Input(test).for_evaluation():
        for fact in dialogue.knowledge or ():
            if fact.turn and fact.relation in QUESTIONS and dialogue.turns[fact.turn - 1].endswith(("？", "?")):
                values.setdefault(tuple(dialogue.turns[: fact.turn]), []).append(fact.value)

    def hits(rows: list[dict[str, Any]], key: str) -> list[bool]:
        asked = ((row[key], values.get(tuple(row["context"]))) for row in rows)
        return [any(states(reply, value) for value in wanted) for reply, wanted in asked if wanted]

    people = hits(replies["with"], "reference")
    return {"asked": len(people), "true_replies": percent(people)} | {
        name: percent(hits(rows, "hypothesis")) for name, rows in replies.items()
    }


def asked_outright(model: Path, knowledge: Path) -> dict[str, float]:
    """One question about a random place, as a conversation's first turn."""
    facts, rng = read_knowledge(knowledge), random.Random(0)
    asked = [fact for name in QUESTIONS for fact in rng.sample([f for f in facts if f.relation == name], PLACES_EACH)]
    texts = [QUESTIONS[fact.relation].format(fact.subject) for fact in asked]
    questions = [Question(Conversation.from_turns([text]), seed=at) for at, text in enumerate(texts)]
    system = LocalModel(str(model), aids=Aids(str(knowledge)))
    hits = [states(answer.text, asked[at].value) for at, answer in system.answer(questions, system.presets["ranked"])]
    return {"asked": len(hits), "with": percent(hits)}


def stated_values(
    model: Path, test: Path, knowledge: Path, replies: Mapping[str, list[dict[str, Any]]]
) -> dict[str, Any]:
    return {"in_dialogues": in_dialogues(test, replies), "asked_outright": asked_outright(model, knowledge)}
