"""The rating page's routes. No response names a model, so the rating is blind."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, StringConstraints
from starlette.exceptions import HTTPException

from pangu_dialogue.console import warn
from pangu_dialogue.data_pipeline.cleaning.normalizers.masking import mask_personal_data
from pangu_dialogue.data_pipeline.conversation import ASSISTANT, USER, Conversation
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.eval.backends.base import Backend, Question
from pangu_dialogue.eval.data.items import seeded_hash
from pangu_dialogue.eval.data.openers import MOST_TURNS, Opener
from pangu_dialogue.eval.rating.form import CRITERIA, Task, Transcript, fields_of, validate_answers
from pangu_dialogue.eval.rating.store import PERSON, Rating, Store, StoreError
from pangu_dialogue.serve.access import AccessRules
from pangu_dialogue.serve.http_errors import error_response
from pangu_dialogue.serve.pages.site import new_site


class Rater(BaseModel):
    rater: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=64)]


class ChatMessage(Rater):
    task: int = Field(ge=1, lt=2**63)
    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]


class SubmittedForm(Rater):
    """`turns` is the number of turns that the rater saw, which reveals a chat that has continued elsewhere."""

    task: int = Field(ge=1, lt=2**63)
    turns: int
    answers: dict[str, Any]


@dataclass(frozen=True)
class LiveChats:
    """The models that raters chat with. Every model gets every opener, alone or side by side with another."""

    backends: Sequence[Backend]
    openers: Sequence[Opener]
    decoding: Mapping[str, DecodingOptions]  # By backend name.
    side_by_side: bool

    def planned(self) -> Iterator[tuple[str, Opener, Sequence[Backend]]]:
        """Yield each chat's key, opener and backends. They are shuffled, so that raters cannot learn their order."""
        for opener in self.openers:
            shuffled = sorted(self.backends, key=lambda backend: seeded_hash(0, opener.text, backend.name))
            together = sorted(self.backends, key=lambda backend: backend.name)
            for backends in [together] if self.side_by_side and together else [[backend] for backend in shuffled]:
                key = seeded_hash(0, opener.text, *(backend.name for backend in backends))
                yield f"{key:016x}", opener, backends

    def start(self, opener: Opener, backends: Sequence[Backend]) -> Task:
        empty = [Transcript(system=backend.name, turns=[], rated=[]) for backend in backends]
        return self.reply(Task(domain=opener.domain, transcripts=empty, wanted_turns=opener.turns), opener.text)

    def can_continue(self, task: Task) -> bool:
        names = {backend.name for backend in self.backends}
        return all(transcript.system in names and len(transcript.turns) < MOST_TURNS for transcript in task.transcripts)

    def reply(self, task: Task, message: str) -> Task:
        """Return the task with the rater's message and each backend's reply appended."""
        task, backends = task.model_copy(deep=True), {backend.name: backend for backend in self.backends}
        for transcript in task.transcripts:
            turns = [*transcript.turns, message]
            roles = [ASSISTANT if index in transcript.rated else USER for index in range(len(turns))]
            question = Question(Conversation.from_turns(turns, roles), seed=seeded_hash(0, *turns) % 2**31)
            try:
                ((_, answer),) = backends[transcript.system].answer([question], self.decoding[transcript.system])
                if answer.text is None:
                    raise PanguDialogueError(answer.error)
            except PanguDialogueError as error:
                # An endpoint's error may quote what the rater has written.
                warn(f"{transcript.system} has not replied: {mask_personal_data(str(error))}")
                raise HTTPException(502, "The model has not replied. Try again.") from None
            transcript.turns, transcript.rated = [*turns, answer.text], [*transcript.rated, len(turns)]
        return task


def create_rating_app(
    store: Store, live: LiveChats, criteria: Sequence[str], raters_per_task: int, rules: AccessRules
) -> FastAPI:
    app, started = new_site("/api", rules, "rate.html", criteria=CRITERIA), store.keys()
    unstarted = deque(chat for chat in live.planned() if chat[0] not in started)

    @app.exception_handler(StoreError)
    def not_stored(_: Request, error: StoreError) -> JSONResponse:
        warn(str(error))
        return error_response(503, "The server cannot use its disk. Your marks are kept in this page: try again.")

    def view(number: int, rater: str) -> dict[str, Any]:
        task, is_open = store.task(number, rater)
        shown = task.transcripts[:: -1 if store.is_swapped(number, rater) else 1]
        return {
            "id": number,
            "domain": task.domain,
            "transcripts": [transcript.model_dump(exclude={"system"}) for transcript in shown],
            "wanted_turns": task.wanted_turns if is_open and live.can_continue(task) else None,
            "fields": [{"name": field.name, **field._asdict()} for field in fields_of(task, criteria)],
        }

    def start_chat(rater: str) -> int | None:
        try:
            key, opener, backends = unstarted.popleft()
        except IndexError:
            return None
        try:
            return store.start_chat(key, live.start(opener, backends), rater)
        except (HTTPException, StoreError):
            unstarted.append((key, opener, backends))  # At the back, since an endpoint may always refuse this one.
            raise

    @app.post("/api/next")
    def next_task(body: Rater) -> dict[str, Any]:
        number = store.next_task(body.rater, raters_per_task) or start_chat(body.rater)
        return {"task": number and view(number, body.rater), "rated": len(store.rated_by(PERSON, body.rater))}

    @app.post("/api/say")
    def say(body: ChatMessage) -> dict[str, Any]:
        task, is_open = store.task(body.task, body.rater)
        if not (is_open and live.can_continue(task)):
            raise HTTPException(409, "This chat cannot go on. Rate it as it is.")
        store.extend_chat(body.task, task, live.reply(task, body.text))
        return view(body.task, body.rater)

    @app.post("/api/rate")
    def rate(body: SubmittedForm) -> dict[str, bool]:
        task, _ = store.task(body.task, body.rater)
        if body.turns != sum(len(transcript.turns) for transcript in task.transcripts):
            raise HTTPException(409, "This chat has gone on in another window. Reload the page.")
        is_swapped = store.is_swapped(body.task, body.rater)
        answers = validate_answers(body.answers, fields_of(task, criteria), is_swapped=is_swapped)
        store.add_rating(Rating(body.task, PERSON, body.rater, answers))
        return {"stored": True}

    return app
