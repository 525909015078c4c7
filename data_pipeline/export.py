"""Write a corpus in OpenAI's `messages` layout, which most other trainers read."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import orjson
import yaml

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.conversation import SYSTEM, Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input, Selection, check_output_apart
from pangu_dialogue.data_pipeline.records import EXPORT_MANIFEST, SPLITS, to_json
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.folders import FolderKind, write_text

EXPORT = FolderKind("exported corpus", EXPORT_MANIFEST)
_FEATURES: list[dict[str, Any]] = [
    {"name": "messages", "list": [{"name": name, "dtype": "string"} for name in ("role", "content")]},
    *({"name": name, "dtype": "string"} for name in ("id", "domain")),
    {"name": "train_only", "dtype": "bool"},
    {
        "name": "knowledge",
        "list": [
            *({"name": name, "dtype": "string"} for name in ("subject", "relation", "value")),
            {"name": "turn", "dtype": "int64"},
        ],
    },
]
_KEPT_KEYS = frozenset(feature["name"] for feature in _FEATURES)


def as_messages(dialogue: Conversation) -> dict[str, Any]:
    messages = [(SYSTEM, dialogue.system)] if dialogue.system else []
    messages += [(message.role, message.content) for message in dialogue.messages]
    metadata = {key: value for key, value in to_json(dialogue).items() if key in _KEPT_KEYS}
    return {"messages": [{"role": role, "content": content} for role, content in messages], **metadata}


def _dataset_card(splits: Iterable[str]) -> str:
    """A README that declares all fields. Otherwise `datasets` infers them from the first records, and fails later."""
    files = [{"split": split, "path": f"{split}.jsonl"} for split in splits]
    header = {"configs": [{"config_name": "default", "data_files": files}], "dataset_info": {"features": _FEATURES}}
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\nDialogues exported with PanGu-Dialogue.\n"


def export_messages(inputs: Sequence[Input], out: Path, *, overwrite: bool = False) -> tuple[Counter[str], int]:
    """Returns the number of dialogues written to each split, and the number of plain texts that were left out."""
    paths = [source.path for source in inputs]
    check_output_apart(out, paths)
    written: Counter[str] = Counter()
    documents = 0
    with (
        EXPORT.create(out, paths, overwrite=overwrite) as staging,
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
        write_text(staging / "README.md", _dataset_card(written))
        EXPORT.write_manifest(staging, {"layout": "messages", "written": written})
    return written, documents
