"""How often a reply states the price, address, phone number or opening hours that it was asked for.

quality.py calls this with the model that it trains. Run alone, it asks any model the direct questions.
"""

import argparse
import json
import random
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from varied_corpus import add_common_arguments

from pangu_dialogue import Chatbot
from pangu_dialogue.data_pipeline.conversation import Fact
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.readers.knowledge_file import read_knowledge
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.model.chat.knowledge import is_asked_for

# The lookup recognises a question by a list of cue phrases. Questions that use those phrases are its best case, and
# questions written to avoid all of them are its worst. Both sets are model-written.
QUESTIONS = {
    "with_cues": {
        "门票": ["{}的门票多少钱？"],
        "地址": ["{}在什么地方？"],
        "电话": ["{}的电话是多少？"],
        "开放时间": ["{}几点开门？"],
    },
    "without_cues": {
        "门票": ["进{}得掏多少？", "{}的入场券怎么卖？", "{}一张票几元？"],
        "地址": ["{}在何处？", "{}是在什么路上？", "去{}的话导航该输什么？"],
        "电话": ["想打给{}，该拨什么号？", "{}的座机是多少？", "怎么跟{}的工作人员通上话？"],
        "开放时间": ["{}早上多早能进？", "{}什么时候下班？", "{}晚上还让进吗？"],
    },
}
RELATIONS = tuple(QUESTIONS["with_cues"])
PLACES_PER_RELATION = 50


def states(reply: str, value: str) -> bool:
    """Whether the reply has the value's first clause, digit for digit. Many values go on to list further prices."""
    wanted = match_key(next(filter(str.strip, re.split("[,，;；。]", value)), value))
    return bool(re.search(r"(?<!\d)" * wanted[0].isdigit() + re.escape(wanted), match_key(reply)))


def percent(hits: Sequence[bool]) -> float:
    return round(100 * sum(hits) / len(hits), 1)


def in_dialogues(test: Path, replies: Mapping[str, list[dict[str, Any]]]) -> dict[str, float]:
    """Score the test turns that answer a question with such a value. These questions are in people's own words.

    KdConv's annotation only selects the turns and gives the expected value. The model never sees it.
    """
    values: dict[tuple[str, ...], list[str]] = {}
    for dialogue in Input(test).for_evaluation():
        for fact in dialogue.knowledge or ():
            if fact.turn and fact.relation in RELATIONS and dialogue.turns[fact.turn - 1].endswith(("？", "?")):
                values.setdefault(tuple(dialogue.turns[: fact.turn]), []).append(fact.value)

    def hits(rows: list[dict[str, Any]], key: str) -> list[bool]:
        asked = ((row[key], values.get(tuple(row["context"]))) for row in rows)
        return [any(states(reply, value) for value in wanted) for reply, wanted in asked if wanted]

    people = hits(replies["with"], "reference")
    return {"asked": len(people), "true_replies": percent(people)} | {
        name: percent(hits(rows, "hypothesis")) for name, rows in replies.items()
    }


def asked_directly(model: str | Path, knowledge: Path, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Ask about the same random places in each wording, as the first turn of a conversation."""
    facts, rng = read_knowledge(knowledge), random.Random(0)
    asked: list[Fact] = []
    for relation in RELATIONS:
        asked += rng.sample([fact for fact in facts if fact.relation == relation], PLACES_PER_RELATION)
    chatbot = Chatbot.load(model, knowledge=str(knowledge), safety="none")
    ranked = chatbot.presets["ranked"].with_overrides(overrides)

    def answer(question: str, seed: int) -> str:
        return chatbot.reply([question], decoding=ranked.but(seed=seed))

    result: dict[str, Any] = {"asked": len(asked)}
    for wording, templates in QUESTIONS.items():
        questions = [rng.choice(templates[fact.relation]).format(fact.subject) for fact in asked]
        with ThreadPoolExecutor(16) as threads:  # The engine batches the requests of all threads.
            replies = list(threads.map(answer, questions, range(len(questions))))
        result[wording] = {
            "matches_a_cue": percent(list(map(is_asked_for, asked, questions))),
            "right_value": percent([states(reply, fact.value) for reply, fact in zip(replies, asked, strict=True)]),
        }
    return result


def stated_values(
    model: Path, test: Path, knowledge: Path, replies: Mapping[str, list[dict[str, Any]]]
) -> dict[str, Any]:
    return {"in_dialogues": in_dialogues(test, replies), "asked_directly": asked_directly(model, knowledge)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_common_arguments(parser)
    parser.add_argument("--model", default="builtin")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="changes the preset `ranked`")
    arguments = parser.parse_args()
    result = asked_directly(arguments.model, arguments.data / "corpora/kdconv/travel/kb_travel.json", arguments.set)
    print(json.dumps(result, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
