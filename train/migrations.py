"""Everything that is needed to resume the runs, and read the configs, of earlier releases.

Each of MIGRATIONS brings run.json up one version. It must give `identity` the keys that the next version has, and list
in `old_defaults` every default that has changed, so that the run goes on under the old one.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import xxhash

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, USER, Conversation, LossTurns, Message
from pangu_dialogue.folders import Manifest

# Runs that began with this removed setting keep it, in the identity in their run.json.
SPEAKER_TOKENS = "tokenizer.speaker_tokens"
# Old commands and the config.yaml of old runs still have these keys. Each is ignored, with this advice if it is set.
REMOVED_KEYS = {
    SPEAKER_TOKENS: "Runs and models that already have speaker tokens keep them.",
    "data.cache_dir": "Set the environment variable HF_DATASETS_CACHE instead.",
    "collectives.table_dir": "Set the environment variable XDG_CACHE_HOME instead.",
}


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
    text = ", ".join(f"{name}={value!a}" for name, value in zip(names, separators, strict=True))
    return xxhash.xxh3_128_hexdigest(f"({sorted(vocabulary.items())!a}, Separators({text}))".encode())


def version_1_ratings_hash(rated: Iterable[tuple[list[str], str, bool]]) -> str:
    text = (f"RatedReply(context={context!a}, reply={reply!a}, is_good={good})" for context, reply, good in rated)
    return xxhash.xxh3_128_hexdigest(f"[{', '.join(text)}]".encode())


def as_version_1_learned(conversation: Conversation, loss_turns: LossTurns) -> Conversation:
    """Version 1 merged no messages, and let the speakers alternate from the first one whatever their roles.

    In the result, every message has a speaker of its own, and those that carried loss are the assistant's.
    """
    messages, replies = conversation.messages, range(1, len(conversation.messages))
    if loss_turns != "all" and ASSISTANT in (conversation.labels or ()):
        chosen = [index for index in replies if messages[index].role == ASSISTANT]
    else:
        chosen = [index for index in replies if index % 2 or loss_turns != "assistant"]
    learned = set(chosen[-1:] if loss_turns == "last" else chosen)
    retagged = [
        Message(ASSISTANT if index in learned else USER, message.content, str(index))
        for index, message in enumerate(messages)
    ]
    return replace(conversation, messages=retagged, equal_speakers=True)
