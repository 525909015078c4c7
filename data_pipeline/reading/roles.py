"""The labels that data gives its speakers. Every layout reads them here, since only the assistant is learned from."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, SYSTEM, USER, Conversation, Fact
from pangu_dialogue.data_pipeline.reading.layouts import Unwanted, turns_of

TOOL = "tool"
_USERS = (
    "user usr human q question customer client visitor buyer patient seeker prompter "
    "用户 问 问题 客户 顾客 访客 买家 患者 病人 来访者 求助者 用戶 問 客戶 顧客 訪客 買家"
)
_ASSISTANTS = (
    "assistant gpt chatgpt bot chatbot model ai bing bard answer agent operator staff support seller doctor "
    "counselor counsellor therapist supporter sys "
    "助手 答 回答 客服 坐席 座席 机器人 卖家 商家 店员 医生 咨询师 心理咨询师 支持者 機器人 賣家 醫生"
)
ROLES = {
    **dict.fromkeys(_USERS.split(), USER),
    **dict.fromkeys(_ASSISTANTS.split(), ASSISTANT),
    **dict.fromkeys(("system", "developer", "系统", "系統"), SYSTEM),
}
_TOOLS = frozenset(("tool", "function", "function_call", "tool_call", "tool_response", "observation", "ipython"))
# A role beside a name or a number: 客服小王, 人工客服, agent_07, 访客8812. But 客户经理 is no customer.
_NAMED_ASSISTANT = re.compile(r"(客服|坐席|座席).*|.*(客服|坐席|座席|助手|机器人)")
_NUMBER_OR_NOTE = re.compile(r"[\s_#-]*(\d+|\(.*\))$")


@lru_cache(maxsize=4096)
def role_of(label: str) -> str:
    """`user`, `assistant`, `system` or `tool`; or the label itself, if it is only somebody's name."""
    word = _NUMBER_OR_NOTE.sub("", unicodedata.normalize("NFKC", label).lower().strip(" .:[]【】<|>"))
    if word in _TOOLS:
        return TOOL
    return ROLES.get(word) or (ASSISTANT if _NAMED_ASSISTANT.fullmatch(word) else label)


def labelled_conversation(
    turns: Sequence[str],
    labels: Sequence[str],
    *,
    system: str | None = None,
    knowledge: list[Fact] | None = None,
    **about: Any,
) -> Conversation:
    """System messages leave the turns, and join the system prompt."""
    roles = list(map(role_of, labels))
    if TOOL in roles:
        # A tool's call and result only make sense together, and neither is a turn.
        raise Unwanted("tool_use")
    if labels[0].lower() == "sys" and any(role_of(label) == ASSISTANT for label in labels if label != labels[0]):
        roles[0] = SYSTEM  # Where another label is the assistant's, it is short for the system prompt.
    if SYSTEM in roles and roles[0] == USER and ASSISTANT not in roles:
        # Task-oriented corpora call the assistant "system".
        names_no_one = set(roles) == {USER, SYSTEM}
        said = zip(labels, roles, strict=True)
        roles = [ASSISTANT if names_no_one and label.lower() == SYSTEM else role for label, role in said]
    if SYSTEM in roles:
        prompts = [turn for turn, role in zip(turns, roles, strict=True) if role == SYSTEM]
        system = "\n".join(filter(None, [system, *prompts]))
        kept = [index for index, role in enumerate(roles) if role != SYSTEM]
        turns, roles = turns_of([turns[index] for index in kept]), [roles[index] for index in kept]
        new_index: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
        knowledge = [replace(fact, turn=new_index.get(fact.turn)) for fact in knowledge or ()]
    return Conversation.from_turns(turns, roles, system=system or None, knowledge=knowledge or None, **about)
