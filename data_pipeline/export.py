"""Write a corpus in OpenAI's `messages` layout, which most other trainers read."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import orjson

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.reading.inputs import Input, Selection
from pangu_dialogue.data_pipeline.records import ASSISTANT, EXPORT_MANIFEST, SPLITS, SYSTEM, USER, Dialogue
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.folders import FolderKind

EXPORT = FolderKind("exported corpus", EXPORT_MANIFEST, version=1, entries=[f"{split}.jsonl" for split in SPLITS])


def as_messages(dialogue: Dialogue) -> dict[str, Any]:
    """Without roles of those names, the first speaker is the user."""
    roles = dialogue.roles or [(USER, ASSISTANT)[index % 2] for index in range(len(dialogue.turns))]
    if ASSISTANT in roles:
        roles = [ASSISTANT if role == ASSISTANT else USER for role in roles]
    else:
        user = USER if USER in roles else roles[0]
        roles = [USER if role == user else ASSISTANT for role in roles]
    said = [*([(SYSTEM, dialogue.system)] if dialogue.system else []), *zip(roles, dialogue.turns, strict=True)]
    return {"messages": [{"role": role, "content": content} for role, content in said]}


def export_messages(inputs: Sequence[Input], out: Path) -> tuple[Counter[str], int]:
    """Returns the dialogues written to each split, and the number of plain texts, which have no such form."""
    written: Counter[str] = Counter()
    documents = 0
    with EXPORT.create(out) as staging, ExitStack() as stack, ProgressBar("Exporting", None, "dialogues") as progress:
        files: dict[str, IO[bytes]] = {}
        for split in SPLITS:
            for record in (record for source in inputs for record in Selection(source, split)):
                if not isinstance(record, Dialogue):
                    documents += 1
                    continue
                if split not in files:
                    files[split] = stack.enter_context((staging / f"{split}.jsonl").open("wb"))
                files[split].write(orjson.dumps(as_messages(record), option=orjson.OPT_APPEND_NEWLINE))
                written[split] += 1
                progress.advance()
        if not written:
            raise CorpusError(f"{inputs[0].path}: it holds no dialogues. Plain text cannot be exported as messages.")
        EXPORT.write_manifest(staging, {"layout": "messages", "written": written})
    return written, documents
