"""Get a system's answers, and keep each on disk as it comes, so that a killed run resumes."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

from pangu_dialogue.console import ProgressBar, notice
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.eval.backends.base import Answer, Question, System
from pangu_dialogue.folders import FolderKind, beside, json_digest


class Answering:
    """An answer is filed under all that it depends on, so a changed run takes up only what still holds."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._known, self.has_failures = file, dict[str, Answer](), False
        self._fingerprints: dict[System, Any] = {}
        self.answered_by: dict[System, str] = {}
        file.seek(0)
        for line in file:
            with suppress(ValueError, TypeError):  # A kill can cut a line short.
                key, answer = json.loads(line)
                self._known[key] = Answer(*answer)
        file.write(b"\n")

    def answers(
        self, system: System, questions: Sequence[Question], options: DecodingOptions, label: str
    ) -> list[Answer]:
        if system not in self._fingerprints:
            self._fingerprints[system] = system.fingerprint()
        setting = json_digest([version("pangu-dialogue"), self._fingerprints[system], options.model_dump()])
        keys = [json_digest([setting, question.to_json()]) for question in questions]
        answers = {index: self._known[key] for index, key in enumerate(keys) if key in self._known}
        for answer in answers.values():
            self._note_model(system, answer)
        if answers:
            notice(f"Resuming with {len(answers):,} of {len(keys):,} replies.")
        missing = [index for index in range(len(keys)) if index not in answers]
        with ProgressBar(label, len(keys), "replies", done=len(answers)) as progress:
            asked = system.answer([questions[index] for index in missing], options) if missing else ()
            for at, answer in progress.counting(asked):
                self._note_model(system, answer)
                answers[missing[at]] = answer
                self.has_failures |= answer.text is None
                if answer.text is not None:
                    self._file.write(json.dumps([keys[missing[at]], answer]).encode() + b"\n")
                    self._file.flush()
        return [answers[index] for index in range(len(keys))]

    def _note_model(self, system: System, answer: Answer) -> None:
        if answer.model and (first := self.answered_by.setdefault(system, answer.model)) != answer.model:
            raise ConfigError(
                f"{system.name}: both {first} and {answer.model} have answered, and a score is that of one model. "
                f"Name a fixed version, or delete {self._file.name} to start again."
            )


@contextmanager
def resumable(kind: FolderKind, out: Path, inputs: Any, *, overwrite: bool) -> Iterator[tuple[Path, Answering]]:
    """Also yields the staging folder. The answers are kept until a run has got them all."""
    path = beside(out.resolve(), "answers")
    with kind.create(out, inputs, overwrite=overwrite) as staging, path.open("a+b") as file:
        try:
            yield staging, (answering := Answering(file))
        finally:
            if not path.read_bytes().strip():
                path.unlink()
    if not answering.has_failures:
        path.unlink(missing_ok=True)
