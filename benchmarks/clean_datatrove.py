"""The datatrove side of clean.py: python clean_datatrove.py CORPUS OUT RULES WORKERS

datatrove has no rules for dialogues, so one pipeline step calls our normalizers and filters on each document. Reading,
exact deduplication, writing and the worker processes are datatrove's own.
"""

import re
import sys
from collections.abc import Iterator

from datatrove.data import Document
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup.exact_dedup import (
    ExactDedupConfig,
    ExactDedupFilter,
    ExactDedupSignature,
    ExactFindDedups,
)
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter

from pangu_dialogue.data_pipeline.cleaning.counts import RuleCounts
from pangu_dialogue.data_pipeline.cleaning.normalizers.registry import NormalizerChain, enabled_normalizers
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import RecordCleaner
from pangu_dialogue.data_pipeline.cleaning.rule_sets import load_rules
from pangu_dialogue.data_pipeline.conversation import Conversation

# A document's text is its turns with tabs between them. Deduplication ignores spaces and sentence punctuation.
_IGNORED = re.compile(r"[ \n，。！？、；：…⋯·～〜\ufe0f,.!?;:~]+")


def dedup_key(text: str) -> str:
    return _IGNORED.sub("", text)


def _content(document: Document) -> bytes:
    return dedup_key(document.text).encode()


def _from_turns(_: object, record: dict[str, list[str]], path: str, number: int) -> dict[str, str]:
    return {"text": "\t".join(record["turns"]), "id": f"{path}/{number}"}


def apply_rules(documents: Iterator[Document], rules_file: str) -> Iterator[Document]:
    rules, counts = load_rules(rules_file), RuleCounts()
    cleaner, normalizers = RecordCleaner(rules), enabled_normalizers(rules)
    # Most turns are clean. One search spares them every normalizer except `repeat`, which has no trigger characters.
    (repeat,) = (step.apply for step in normalizers if step.name == "repeat")
    is_triggered = re.compile(
        f"[{''.join(step.trigger_chars for step in normalizers if step.name != 'repeat')}]"
    ).search
    normalize = NormalizerChain(normalizers)
    for document in documents:
        turns = [
            normalize(turn, document.id, counts) if is_triggered(turn) or repeat(turn) != turn else turn
            for turn in document.text.split("\t")
        ]
        for piece in cleaner.filter(Conversation.from_turns(turns), cleaner.filters, document.id, counts).pieces:
            yield Document("\t".join(piece.texts), document.id)


def main() -> None:
    corpus, out, rules_file, workers = sys.argv[1:]
    dedup = ExactDedupConfig(_content)
    stages = [
        [
            JsonlReader(corpus, adapter=_from_turns, add_file_path=False),
            lambda documents, *_: apply_rules(documents, rules_file),
            JsonlWriter(f"{out}/filtered", compression=None),
            ExactDedupSignature(f"{out}/signatures", dedup, finder_workers=int(workers)),
        ],
        [ExactFindDedups(f"{out}/signatures", f"{out}/duplicates", dedup, lines_to_buffer=10_000)],
        [
            JsonlReader(f"{out}/filtered", add_file_path=False),
            ExactDedupFilter(f"{out}/duplicates", dedup),
            JsonlWriter(f"{out}/train", compression=None),
        ],
    ]
    for number, steps in enumerate(stages):
        # Forked workers start with their imports done, as ours do.
        LocalPipelineExecutor(steps, tasks=int(workers), logging_dir=f"{out}/logs/{number}", start_method="fork").run()


if __name__ == "__main__":
    main()
