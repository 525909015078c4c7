"""How a run that an earlier release began is resumed as it began. All of the run format's history is here.

Each migration brings run.json up one version. It must give `identity` the keys that the next version has, and list
in `old_defaults` every default that has changed, so that the run goes on under the old one.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import xxhash

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, USER, Conversation, LossTurns, Message
from pangu_dialogue.folders import Manifest


def _from_version_1(manifest: Manifest) -> Manifest:
    if "identity" not in manifest:  # A run in stages. Each stage is migrated by itself.
        return manifest
    began = {"began_in_version": 1, "old_defaults": {"data.loss_turns": "all"}}
    identity = manifest["identity"] | {"train.optimizer": "adamw"}
    return manifest | began | {"identity": identity, "has_version_1_hashes": True}


MIGRATIONS = [_from_version_1]


def version_1_tokenizer_hash(vocabulary: dict[str, int], separators: Iterable[Any]) -> str:
    names = ["opening", "before_system", "after_system", "after_query", "after_reply", "document_end"]
    names += ["speakers", "document_start", "before_fact", "before_bad_reply"]
    spelled = ", ".join(f"{name}={value!a}" for name, value in zip(names, separators, strict=True))
    return xxhash.xxh3_128_hexdigest(f"({sorted(vocabulary.items())!a}, Separators({spelled}))".encode())


def version_1_ratings_hash(rated: Iterable[tuple[list[str], str, bool]]) -> str:
    spelled = (f"RatedReply(context={context!a}, reply={reply!a}, is_good={good})" for context, reply, good in rated)
    return xxhash.xxh3_128_hexdigest(f"[{', '.join(spelled)}]".encode())


def as_version_1_learned(conversation: Conversation, loss_turns: LossTurns) -> Conversation:
    """Version 1 merged no messages, and let the speakers alternate from the first one whatever their roles.

    In the result, every message has a speaker of its own, and those that carried loss are the assistant's.
    """
    messages, every = conversation.messages, range(1, len(conversation.messages))
    if loss_turns != "all" and ASSISTANT in (conversation.labels or ()):
        chosen = [at for at in every if messages[at].role == ASSISTANT]
    else:
        chosen = [at for at in every if at % 2 or loss_turns != "assistant"]
    learned = set(chosen[-1:] if loss_turns == "last" else chosen)
    retagged = [Message(ASSISTANT if at in learned else USER, own.content, str(at)) for at, own in enumerate(messages)]
    return replace(conversation, messages=retagged, equal_speakers=True)
