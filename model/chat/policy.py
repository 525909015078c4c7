"""How a reply is chosen, and how much of it a stream may show before then."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import takewhile

from pangu_dialogue.data_pipeline.similarity import repeats_any
from pangu_dialogue.decoding import DecodingOptions
from pangu_dialogue.model.chat.ranking import ReplyScorer, best_of, score_candidates
from pangu_dialogue.model.chat.reply import Candidate, ReplyChunk, ReplyOutput, ReplyRequest
from pangu_dialogue.model.chat.safety import SafetyCheck
from pangu_dialogue.model.chat.tasks import EngineCoroutine
from pangu_dialogue.model.engine.inputs import GenerationRequest, SamplingParams
from pangu_dialogue.model.engine.outputs import RequestOutput
from pangu_dialogue.model.tokenization.chat_format import ChatFormat

_SAMPLING_FIELDS = {field.name for field in fields(SamplingParams)}
_RESAMPLED_CANDIDATES = 8
# Keeps the random numbers of one choice's candidates apart from those of the other choices.
_SAMPLE_INDEX_STRIDE = 256


def sampling_params(options: DecodingOptions, stop: Sequence[str] = (), logprobs: int | None = None) -> SamplingParams:
    """The part of the options that concerns the engine."""
    values = options.model_dump(include=_SAMPLING_FIELDS)
    if not options.samples:
        # A search gives the same result every time, so its beams serve as the candidates.
        values |= {"temperature": 0.0, "num_return_sequences": options.candidates}
    return SamplingParams(**values, stop=stop, logprobs=logprobs)


@dataclass(frozen=True)
class ReplyPolicy:
    """Generates candidates, drops the unsafe and the repeated ones, scores the rest, and takes the best."""

    request: ReplyRequest
    chat_format: ChatFormat
    safety: SafetyCheck | None
    scorers: Sequence[ReplyScorer]

    def run(self, choice: int) -> EngineCoroutine[ReplyOutput]:
        """`choice` numbers the replies to one request, so that they differ although they have one seed."""
        request, options, params = self.request, self.request.options, self.request.generation.params
        if request.fixed_reply:
            return ReplyOutput(request.fixed_reply, [request.fixed_reply])
        outputs = yield self._generation_requests(params, choice, range(options.candidates if options.samples else 1))
        candidates, cached_tokens = [*self._candidates(outputs), *request.retrieved], outputs[0].num_cached_tokens
        if not (safe := self._without_unsafe(candidates)):
            fallback = Candidate(str(self._fallback_for(candidates[0])), "fallback")
            return ReplyOutput(fallback, [fallback], cached_tokens)
        if not (novel := self._without_repeats(safe)):
            draws = range(options.candidates, options.candidates + _RESAMPLED_CANDIDATES)
            outputs = yield self._generation_requests(_for_resampling(params), choice, draws)
            novel = self._without_repeats(self._without_unsafe(self._candidates(outputs)))
        finalists: Sequence[Candidate] = (
            [candidate for candidate in novel if not candidate.is_truncated] or novel or safe
        )
        if len(finalists) == 1:
            return ReplyOutput(finalists[0], finalists, cached_tokens)
        finalists = yield from score_candidates(request, finalists, self.scorers, self.chat_format)
        return ReplyOutput(best_of(finalists, options, self.scorers), finalists, cached_tokens)

    def _generation_requests(self, params: SamplingParams, choice: int, draws: range) -> list[GenerationRequest]:
        indices = (choice + _SAMPLE_INDEX_STRIDE * draw for draw in draws)
        return [replace(self.request.generation, params=replace(params, sample_index=index)) for index in indices]

    def _candidates(self, outputs: Sequence[RequestOutput]) -> list[Candidate]:
        return [
            Candidate(
                sequence.text,
                "generated",
                sequence.token_ids,
                self.request.facts,
                mean_logprob=sequence.cumulative_logprob / len(sequence.token_ids),
                logprobs=sequence.logprobs,
                is_truncated=sequence.finish_reason == "length",
            )
            for output in outputs
            for sequence in output.outputs
        ]

    def _whole_text(self, candidate: Candidate) -> str:
        return self.request.generation.reply_prefix + candidate.text

    def _fallback_for(self, candidate: Candidate) -> str | None:
        safety = self.safety
        return safety.fallback_for(self._whole_text(candidate)) if safety and safety.checks_replies else None

    def _without_unsafe(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        return [candidate for candidate in candidates if not self._fallback_for(candidate)]

    def _without_repeats(self, candidates: list[Candidate]) -> list[Candidate]:
        if not self.request.options.drop_repeats:
            return candidates
        turns = self.request.recent_turns
        return [candidate for candidate in candidates if not repeats_any(self._whole_text(candidate), turns)]


def _for_resampling(params: SamplingParams) -> SamplingParams:
    """Wider sampling, for when every candidate was a repeat. A search gets a seed, so that it stays repeatable."""
    seed = params.seed if params.temperature else params.seed or 0
    return replace(params, temperature=1.0, top_p=0.95, top_k=None, num_beams=1, seed=seed)


class ReplyStream:
    """Cuts one reply into chunks. It holds back text that the safety check may block or another candidate replace."""

    def __init__(self, request: ReplyRequest, safety: SafetyCheck | None) -> None:
        options = request.options
        self._has_one_candidate = options.candidates == 1 and not options.drop_repeats and not request.retrieved
        self._prefix, self._safety = (
            request.generation.reply_prefix,
            safety if safety and safety.checks_replies else None,
        )
        self._safe_chars = self._sent_chars = self._sent_logprobs = 0

    def update(self, output: RequestOutput) -> ReplyChunk | None:
        """The next chunk after a step of the reply's first request, if there is anything new to show."""
        if output.finished or not self._has_one_candidate:
            return None
        sequence = output.outputs[0]
        whole = self._prefix + sequence.text
        self._safe_chars = self._safety.safe_prefix_length(whole, self._safe_chars) if self._safety else len(whole)
        shown = whole[len(self._prefix) : self._safe_chars]
        unsent = sequence.logprobs[self._sent_logprobs :] if shown else ()
        logprobs = list(takewhile(lambda token: token.text_end <= len(shown), unsent))
        text, self._sent_chars = shown[self._sent_chars :], len(shown)
        self._sent_logprobs += len(logprobs)
        return ReplyChunk(text, logprobs) if text or logprobs else None

    def finish(self, output: ReplyOutput) -> ReplyChunk:
        chosen = output.chosen
        if chosen.source == "fallback" and self._sent_chars:
            # The harmless start of a blocked reply cannot be taken back, so the fallback follows it on a new line.
            return ReplyChunk(f"\n{chosen.text}", output=output)
        return ReplyChunk(chosen.text[self._sent_chars :], chosen.logprobs[self._sent_logprobs :], output)
