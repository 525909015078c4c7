"""Write a corpus in OpenAI's `messages` layout, which most other trainers read."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import orjson

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.conversation import SYSTEM, Conversation
from pangu_dialogue.data_pipeline.reading.inputs import Input, Selection
from pangu_dialogue.data_pipeline.records import EXPORT_MANIFEST, SPLITS
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.folders import FolderKind

EXPORT = FolderKind("exported corpus", EXPORT_MANIFEST)


def as_messages(dialogue: Conversation) -> dict[str, Any]:
    said = [(SYSTEM, dialogue.system)] if dialogue.system else []
    said += [(message.role, message.content) for message in dialogue.messages]
    return {"messages": [{"role": role, "content": content} for role, content in said]}


def export_messages(inputs: Sequence[Input], out: Path, *, overwrite: bool = False) -> tuple[Counter[str], int]:
    """Returns the dialogues written to each split, and the number of plain texts, which have no such form."""
    written: Counter[str] = Counter()
    documents = 0
    with (
        EXPORT.create(out, [source.path for source in inputs], overwrite=overwrite) as staging,
        ExitStack() as stack,
        ProgressBar("Exporting", None, "dialogues") as progress,
    ):
        files: dict[str, IO[bytes]] = {}
        for split in SPLITS:
            for record in (record for source in inputs for record in Selection(source, split)):
                if not isinstance(record, Conversation):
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
