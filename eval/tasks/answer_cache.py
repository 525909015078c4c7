"""Save each answer to disk as it arrives, so that an interrupted evaluation can resume."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from pangu_dialogue.console import ProgressBar, notice
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.backends.base import Answer, Backend, Question
from pangu_dialogue.folders import FolderKind, beside, json_digest


class AnswerCache:
    """An answer's key covers the backend, the decoding and the question, so a changed run reuses only valid ones."""

    def __init__(self, file: IO[bytes]) -> None:
        self.has_failures = False
        self.answered_by: dict[Backend, str] = {}
        self._file = file
        self._cached: dict[str, Answer] = {}
        self._fingerprints: dict[Backend, Any] = {}
        file.seek(0)
        for line in file:
            with suppress(ValueError, TypeError):  # The last line is incomplete if the process was killed.
                key, answer = json.loads(line)
                self._cached[key] = Answer(*answer)
        file.write(b"\n")

    def answer(
        self, backend: Backend, questions: Sequence[Question], decoding: DecodingOptions, label: str
    ) -> list[Answer]:
        """Return the answers in the order of the questions, asking the backend only for those not cached."""
        if backend not in self._fingerprints:
            self._fingerprints[backend] = backend.fingerprint()
        setting = json_digest([version("pangu-dialogue"), self._fingerprints[backend], decoding.model_dump()])
        keys = [json_digest([setting, question.to_json()]) for question in questions]
        answers = {index: self._cached[key] for index, key in enumerate(keys) if key in self._cached}
        for answer in answers.values():
            self._check_same_model(backend, answer)
        if answers:
            notice(f"Resuming with {len(answers):,} of {len(keys):,} replies.")
        missing = [index for index in range(len(keys)) if index not in answers]
        with ProgressBar(label, len(keys), "replies", done=len(answers)) as progress:
            new_answers = backend.answer([questions[index] for index in missing], decoding) if missing else ()
            for position, answer in progress.counting(new_answers):
                self._check_same_model(backend, answer)
                answers[index := missing[position]] = answer
                if answer.text is None:
                    self.has_failures = True
                else:
                    self._file.write(json.dumps([keys[index], answer]).encode() + b"\n")
                    self._file.flush()
        return [answers[index] for index in range(len(keys))]

    def _check_same_model(self, backend: Backend, answer: Answer) -> None:
        if answer.model and (first := self.answered_by.setdefault(backend, answer.model)) != answer.model:
            raise ConfigError(
                f"{backend.name}: both {first} and {answer.model} have answered, and a score is that of one model. "
                f"Name a fixed version, or delete {self._file.name} to start again."
            )


@contextmanager
def resumable_output(
    kind: FolderKind, out: Path, inputs: Any, *, overwrite: bool
) -> Iterator[tuple[Path, AnswerCache]]:
    """Yield the staging folder of `out`, and a cache that is deleted once a run ends without failures."""
    path = beside(out.resolve(), "answers")
    with kind.create(out, inputs, overwrite=overwrite) as staging, path.open("a+b") as file:
        try:
            yield staging, (cache := AnswerCache(file))
        finally:
            if not path.read_bytes().strip():
                path.unlink()
    if not cache.has_failures:
        path.unlink(missing_ok=True)
