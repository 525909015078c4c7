"""One reply in the making: draw candidates, drop the unsafe and the repeated, score the rest, and choose."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Literal, NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.similarity import match_key, repeats_any
from pangu_dialogue.model.chat.knowledge import share_stated
from pangu_dialogue.model.chat.ranking import Candidate, Source, best_of
from pangu_dialogue.model.chat.safety import SafetyCheck
from pangu_dialogue.model.engine.chain import Chain
from pangu_dialogue.model.engine.core import Engine
from pangu_dialogue.model.engine.hypotheses import Hypothesis
from pangu_dialogue.model.engine.jobs import Generation, Job, Scoring
from pangu_dialogue.model.engine.search import Prompted
from pangu_dialogue.model.tokenization.chat_format import ChatFormat

FinishReason = Literal["stop", "length", "content_filter"]
_SECOND_DRAW: dict[str, Any] = {"temperature": 1.0, "top_p": 0.95, "top_k": None, "num_beams": 1, "candidates": 8}
_DRAWS_A_CHOICE = 256


@dataclass(frozen=True)
class Reply:
    """`facts` are those that the model was given, or that were put into a retrieved reply."""

    text: str
    source: Source
    finish_reason: FinishReason
    facts: tuple[str, ...] = ()


class Request(NamedTuple):
    """All that is settled before the model runs. With `ready`, it does not run at all.

    `context` has the merged turns that are in the prompt. The two counts are of the caller's own messages.
    """

    prompted: Prompted
    context: Conversation
    history: Sequence[str] = ()
    dropped_turns: int = 0
    filtered_turns: int = 0
    is_truncated: bool = False
    rating_history: Sequence[int] = ()
    facts: Sequence[str] = ()
    first_value: str = ""
    retrieved: Sequence[Candidate] = ()
    ready: Candidate | None = None

    def in_cache_scope(self, scope: str) -> "Request":
        return self._replace(prompted=self.prompted._replace(cache_scope=scope))


def rating_job(chat_format: ChatFormat, history: Sequence[int], reply: str, cache_scope: str = "") -> Scoring:
    """The rating is the reply's likelihood less the one that this finds, behind the mark of a bad reply."""
    example = chat_format.bad_reply_example(history, [reply])
    start = example.supervised.index(True)
    return Scoring(example.ids[:start], example.ids[start:], cache_scope)


class Replying(Chain):
    """Where the reply has been begun, a candidate holds only the rest, and is judged together with that start."""

    def __init__(
        self, request: Request, choice: int, engine: Engine, chat_format: ChatFormat, safety: SafetyCheck | None
    ) -> None:
        super().__init__()
        self.request, self._engine, self._chat_format, self._choice = request, engine, chat_format, choice
        self._safety = safety if safety and safety.config.check_replies else None
        self.candidates: Sequence[Candidate] = ()
        self.chosen: Candidate | None = request.ready
        self._draws = [] if request.ready else self._generations(request.prompted, 0)
        self._begun, self._clear_chars = request.prompted.begun, 0

    @property
    def cached_tokens(self) -> int:
        return self._draws[0].cached_tokens if self._draws else 0

    @property
    def reply(self) -> Reply:
        assert self.chosen
        if self.chosen.source == "fallback":
            return Reply(self.chosen.text, "fallback", "content_filter")
        return Reply(
            self.chosen.text, self.chosen.source, "length" if self.chosen.is_cut else "stop", tuple(self.chosen.facts)
        )

    def early_text(self) -> str:
        """What may be shown so far: nothing if another candidate may win, and nothing that may be blocked."""
        options = self.request.prompted.options
        if not self._draws or options.candidates > 1 or options.drop_repeats or self.request.retrieved:
            return ""
        text = self._begun + self._draws[0].settled_text
        self._clear_chars = self._safety.clear_length(text, self._clear_chars) if self._safety else len(text)
        return text[len(self._begun) : self._clear_chars]

    def early_steps(self) -> list[Hypothesis]:
        """The tokens of that text. Only for the engine's thread."""
        shown = len(self.early_text())
        steps = self._draws[0].search.settled_steps() if shown else []
        return [step for step in steps if len(step.text) + bool(step.unfinished) <= shown]

    def stages(self) -> Iterator[Sequence[Job]]:
        if self.chosen:
            return
        options = (prompted := self.request.prompted).options
        drawn = [*(yield from self._drawn(self._draws)), *map(replace, self.request.retrieved)]
        fresh = self._fresh(safe := self._safe(drawn))
        if safe and not fresh:
            seed = options.seed if options.samples else options.seed or 0  # A search stays repeatable.
            again = self._generations(
                prompted._replace(options=options.but(**_SECOND_DRAW, seed=seed)), options.candidates
            )
            fresh = self._fresh(self._safe((yield from self._drawn(again))))
        if not safe:
            self.chosen = Candidate(str(self._fallback_for(drawn[0])), "fallback")
            return
        self.candidates = [each for each in fresh if not each.is_cut] or fresh or safe
        if len(self.candidates) > 1:
            yield from self._scored(self.candidates)
        self.chosen = best_of(self.candidates, options)

    def _generations(self, prompted: Prompted, first: int) -> list[Generation]:
        """They share their prompt's cache. A search would find the same every time, so its beams are the candidates."""
        draws = range(first, first + (prompted.options.candidates if prompted.options.samples else 1))
        return [self._engine.generation(prompted._replace(choice=self._choice + _DRAWS_A_CHOICE * at)) for at in draws]

    def _drawn(self, jobs: Sequence[Generation]) -> Generator[Sequence[Job], None, list[Candidate]]:
        yield jobs
        options, candidates = self.request.prompted.options, []
        for job in jobs:
            for last in job.search.finished[: 1 if options.samples else options.candidates]:
                steps = last.path()
                likelihood = fmean(step.log_probability for step in steps)
                tokens = [step.token for step in steps]
                drawn = Candidate(last.text, "generated", tokens, steps, not last.has_ended, likelihood)
                candidates.append(replace(drawn, facts=self.request.facts))
        return candidates

    def _fallback_for(self, candidate: Candidate) -> str | None:
        return self._safety.fallback_for(self._begun + candidate.text) if self._safety else None

    def _safe(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        return [each for each in candidates if not self._fallback_for(each)]

    def _fresh(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        drops, history = self.request.prompted.options.drop_repeats, self.request.history
        return [each for each in candidates if not (drops and repeats_any(self._begun + each.text, history))]

    def _scored(self, candidates: Sequence[Candidate]) -> Iterator[Sequence[Job]]:
        request, options = self.request, self.request.prompted.options
        reads, scope = options.likelihood_weight or options.rating_weight, request.prompted.cache_scope
        as_good = {each.text: Scoring(request.prompted.ids, each.tokens, scope) for each in request.retrieved if reads}
        rated = dict.fromkeys(each.text for each in candidates if options.rating_weight)
        as_bad = {
            text: rating_job(self._chat_format, request.rating_history, self._begun + text, scope) for text in rated
        }
        yield [*as_good.values(), *as_bad.values()]
        for each in candidates:
            if request.first_value:
                each.grounding = share_stated(request.first_value, match_key(self._begun + each.text))
            if each.source == "retrieved" and as_good:
                each.likelihood = fmean(as_good[each.text].log_probabilities)
            if as_bad:
                scored = as_bad[each.text].log_probabilities
                each.rating = each.likelihood - fmean(scored[-len(each.tokens) :] if self._begun else scored)
