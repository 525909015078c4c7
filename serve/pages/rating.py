"""The rating page's routes. No response names a system, so raters stay blind."""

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
from pangu_dialogue.eval.backends.base import Question, System
from pangu_dialogue.eval.data.items import seeded_hash
from pangu_dialogue.eval.data.openers import MOST_TURNS, Opener
from pangu_dialogue.eval.rating.form import CRITERIA, Task, Transcript, checked_answers, fields_of
from pangu_dialogue.eval.rating.store import PERSON, Rating, Store, StoreError
from pangu_dialogue.serve.access import AccessRules
from pangu_dialogue.serve.http_errors import error_response
from pangu_dialogue.serve.pages.site import new_site


class Rater(BaseModel):
    rater: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=64)]


class Said(Rater):
    task: int = Field(ge=1, lt=2**63)
    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]


class Answers(Rater):
    """`turns` is how many the rater has seen."""

    task: int = Field(ge=1, lt=2**63)
    turns: int
    answers: dict[str, Any]


@dataclass(frozen=True)
class LiveChats:
    """Every system gets every opener: in one task side by side, or else in a task of its own."""

    systems: Sequence[System]
    openers: Sequence[Opener]
    options: Mapping[str, DecodingOptions]
    side_by_side: bool

    def wanted(self) -> Iterator[tuple[str, Opener, Sequence[System]]]:
        """Each chat with a key of its own. The systems come in no order that a rater could learn."""
        for opener in self.openers:
            shuffled = sorted(self.systems, key=lambda system: seeded_hash(0, opener.text, system.name))
            together = sorted(self.systems, key=lambda system: system.name)
            for systems in [together] if self.side_by_side and together else [[each] for each in shuffled]:
                yield f"{seeded_hash(0, opener.text, *(each.name for each in systems)):016x}", opener, systems

    def start(self, opener: Opener, systems: Sequence[System]) -> Task:
        empty = [Transcript(system=system.name, turns=[], rated=[]) for system in systems]
        return self.after(Task(domain=opener.domain, transcripts=empty, wanted_turns=opener.turns), opener.text)

    def can_go_on(self, task: Task) -> bool:
        names = {system.name for system in self.systems}
        return all(each.system in names and len(each.turns) < MOST_TURNS for each in task.transcripts)

    def after(self, task: Task, said: str) -> Task:
        task, systems = task.model_copy(deep=True), {system.name: system for system in self.systems}
        for transcript in task.transcripts:
            turns = [*transcript.turns, said]
            roles = [ASSISTANT if at in transcript.rated else USER for at in range(len(turns))]
            question = Question(Conversation.from_turns(turns, roles), seed=seeded_hash(0, *turns) % 2**31)
            try:
                ((_, answer),) = systems[transcript.system].answer([question], self.options[transcript.system])
                if answer.text is None:
                    raise PanguDialogueError(answer.error)
            except PanguDialogueError as error:
                # An endpoint's error may quote what the rater has written.
                warn(f"{transcript.system} has not replied: {mask_personal_data(str(error))}")
                raise HTTPException(502, "The model has not replied. Try again.") from None
            transcript.turns, transcript.rated = [*turns, answer.text], [*transcript.rated, len(turns)]
        return task


def create_rating_app(
    store: Store, live: LiveChats, criteria: Sequence[str], raters_each: int, rules: AccessRules
) -> FastAPI:
    app, started = new_site("/api", rules, "rate.html", criteria=CRITERIA), store.keys()
    unstarted = deque(chat for chat in live.wanted() if chat[0] not in started)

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
            "transcripts": [each.model_dump(exclude={"system"}) for each in shown],
            "wanted_turns": task.wanted_turns if is_open and live.can_go_on(task) else None,
            "fields": [{"name": field.name, **field._asdict()} for field in fields_of(task, criteria)],
        }

    def start_chat(rater: str) -> int | None:
        try:
            key, opener, systems = unstarted.popleft()
        except IndexError:
            return None
        try:
            return store.start_chat(key, live.start(opener, systems), rater)
        except (HTTPException, StoreError):
            unstarted.append((key, opener, systems))  # Last, since an endpoint may refuse this opener for good.
            raise

    @app.post("/api/next")
    def next_task(body: Rater) -> dict[str, Any]:
        number = store.next_task(body.rater, raters_each) or start_chat(body.rater)
        return {"task": number and view(number, body.rater), "rated": len(store.rated_by(PERSON, body.rater))}

    @app.post("/api/say")
    def say(body: Said) -> dict[str, Any]:
        task, is_open = store.task(body.task, body.rater)
        if not (is_open and live.can_go_on(task)):
            raise HTTPException(409, "This chat cannot go on. Rate it as it is.")
        store.extend_chat(body.task, task, live.after(task, body.text))
        return view(body.task, body.rater)

    @app.post("/api/rate")
    def rate(body: Answers) -> dict[str, bool]:
        task, _ = store.task(body.task, body.rater)
        if body.turns != sum(len(each.turns) for each in task.transcripts):
            raise HTTPException(409, "This chat has gone on in another window. Reload the page.")
        is_swapped = store.is_swapped(body.task, body.rater)
        answers = checked_answers(body.answers, fields_of(task, criteria), is_swapped=is_swapped)
        store.add_rating(Rating(body.task, PERSON, body.rater, answers))
        return {"stored": True}

    return app
