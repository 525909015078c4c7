"""Map speaker labels such as `human` or `客服` to roles. All layouts use this, so a label always means the same."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, SYSTEM, USER, Conversation, Fact
from pangu_dialogue.data_pipeline.readers.bad_records import SkippedRecord
from pangu_dialogue.data_pipeline.readers.layouts.base import turns_of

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
# A role joined to a name, as in 客服小王 or 人工客服. Users get no such pattern, since 客户经理 is not a customer.
_NAMED_ASSISTANT = re.compile(r"(客服|坐席|座席).*|.*(客服|坐席|座席|助手|机器人)")
PERSON_NAME = re.compile(
    "(?:客服|坐席)?(?:[小老]?[王李张刘陈杨黄赵吴周徐孙马朱胡郭何林罗郑梁宋唐许韩冯邓曹彭曾肖田董袁潘蒋蔡余杜叶程苏魏吕丁沈姚卢钱]\\w{0,2}|小\\w)"
    "|(?:客服|坐席)\\w{1,3}"
)
# Notices that help desk software writes into a log, such as 会话已结束.
SYSTEM_NOTICE = re.compile("会话|接入|转接|排队|超时|已(加入|进入|离开|结束|关闭)")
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
    **metadata: Any,
) -> Conversation:
    """Build a conversation from turns and their speakers' labels. System messages are moved to the system prompt."""
    roles = list(map(role_of, labels))
    if TOOL in roles:
        # A tool's call and result only make sense together, and neither is a turn.
        raise SkippedRecord("tool_use")
    if labels[0].lower() == "sys" and any(role_of(label) == ASSISTANT for label in labels if label != labels[0]):
        roles[0] = SYSTEM  # `sys` usually means the assistant, but here the assistant has another label.
    if set(roles) == {USER, SYSTEM}:
        # Task-oriented corpora call the assistant "system".
        for index in range(roles.index(USER), len(roles)):
            if (
                roles[index] == SYSTEM
                and labels[index].lower() != "developer"
                and not SYSTEM_NOTICE.search(turns[index])
            ):
                roles[index] = ASSISTANT
    if len(set(roles) - {SYSTEM}) == 1 and len({label for label in labels if label[-1:].isdecimal()}) > 1:
        # Labels that differ only in their number, such as user1 and user2, are two equal speakers.
        roles = [SYSTEM if role == SYSTEM else label for label, role in zip(labels, roles, strict=True)]
    if SYSTEM in roles:
        prompts = [turn for turn, role in zip(turns, roles, strict=True) if role == SYSTEM]
        system = "\n".join(filter(None, [system, *prompts]))
        kept = [index for index, role in enumerate(roles) if role != SYSTEM]
        turns, roles = turns_of([turns[index] for index in kept]), [roles[index] for index in kept]
        new_index: dict[int | None, int] = {old: new for new, old in enumerate(kept)}
        knowledge = [replace(fact, turn=new_index.get(fact.turn)) for fact in knowledge or ()]
    return Conversation.from_turns(turns, roles, system=system or None, knowledge=knowledge or None, **metadata)
