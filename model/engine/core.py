"""The engine's step loop."""

import threading
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pangu_dialogue.errors import ModelError, first_line
from pangu_dialogue.model.engine.beam_search import BeamSearch
from pangu_dialogue.model.engine.detokenizer import Detokenizer
from pangu_dialogue.model.engine.inputs import Request, ScoringRequest
from pangu_dialogue.model.engine.outputs import RequestOutput
from pangu_dialogue.model.engine.request_state import (
    GenerationState,
    RequestGroup,
    RequestState,
    ScoringState,
    StepLogits,
)
from pangu_dialogue.model.engine.runner import create_runner
from pangu_dialogue.model.engine.scheduler import Scheduler
from pangu_dialogue.model.io.folder import context_tokens_of

MAX_SEQUENCES, MAX_OUTPUT_TOKENS = 128, 4096


class Engine:
    """Runs many requests at once on one network, which it modifies in place. Any thread may call any method.

    The engine has no thread of its own. A caller that waits for a result calls `step`, which advances the requests of
    all callers. `generate` does that for you.
    """

    def __init__(
        self,
        network: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        end_id: int,
        *,
        cache_gib: float | None = None,
        int8: bool = False,
    ) -> None:
        self.runner = create_runner(network.eval(), cache_gib, int8=int8)
        self.context_tokens = min(context_tokens_of(network), self.runner.max_length)
        self.scheduler, self._detokenizer = Scheduler(self.runner.capacity, MAX_SEQUENCES), Detokenizer(tokenizer)
        self._end_id, self._vocab_size = end_id, len(tokenizer)
        self._suppressed_ids = sorted(set(tokenizer.all_special_ids) - {end_id})
        # Only `step` may touch the scheduler, so new requests wait here, each with its `priority`.
        self._submitted = deque[tuple[RequestState, bool]]()
        self._work_arrived, self._step_lock = threading.Event(), threading.Lock()

    @property
    def num_waiting(self) -> int:
        """How many groups have a request that waits to be admitted."""
        submitted = [state for state, _ in self._submitted.copy()]
        return len({state.group for state in (*submitted, *self.scheduler.waiting.copy())})

    @property
    def num_running(self) -> int:
        """How many groups have a request that is prefilling or decoding."""
        return len({state.group for state in self.scheduler.running.copy()})

    def generate(self, requests: Sequence[Request]) -> list[RequestOutput]:
        """Run the requests to their end, and return their outputs in the same order."""
        self.submit(group := RequestGroup(requests))
        try:
            while not group.finished:
                self.step()
        finally:
            group.abort()
        return group.result()

    def submit(self, group: RequestGroup, *, priority: bool = False) -> None:
        """Queue a group's requests. With `priority`, they go before all that are waiting."""
        self._submitted.extend([(self._new_state(group, index), priority) for index in range(len(group.requests))])
        self._work_arrived.set()

    def wait_for_work(self, timeout_s: float) -> bool:
        self._work_arrived.clear()
        has_work = self._submitted or self.scheduler.waiting or self.scheduler.running
        return bool(has_work) or self._work_arrived.wait(timeout_s)

    def step(self) -> None:
        """Run one forward pass, and hand each request's output to its group."""
        with self._step_lock, torch.inference_mode():
            try:
                self._step()
            except BaseException as error:
                # The prefix cache now lists tokens whose keys and values were never computed.
                failure = ModelError(f"The engine was stopped in mid-step ({first_line(error)}).")
                for state in self.scheduler.reset_cache():
                    state.group.fail(failure)
                raise

    def fail_waiting(self, error: BaseException) -> None:
        """Fail every request that has not been admitted, for when no more steps can be run."""
        with self._step_lock:
            self._enqueue_submitted()
            while self.scheduler.waiting:
                self.scheduler.waiting.popleft().group.fail(error)

    def _new_state(self, group: RequestGroup, index: int) -> RequestState:
        if isinstance(request := group.requests[index], ScoringRequest):
            return ScoringState(group, index, request)
        # The output has to fit the context, and all of its beams have to fit an otherwise empty cache.
        beams, prompt_tokens = request.params.num_beams, len(request.prompt_ids)
        room = min(self.context_tokens - prompt_tokens, 1 + (self.runner.capacity - prompt_tokens) // beams)
        max_tokens = min(request.params.max_tokens, room, MAX_OUTPUT_TOKENS)
        if not prompt_tokens or max_tokens < 1:
            raise ModelError(f"A prompt of {prompt_tokens:,} tokens does not fit a context of {self.context_tokens:,}.")
        return GenerationState(group, index, BeamSearch(request, max_tokens, self._detokenizer, self._end_id))

    def _enqueue_submitted(self) -> None:
        while self._submitted:
            state, priority = self._submitted.popleft()
            (self.scheduler.waiting.appendleft if priority else self.scheduler.waiting.append)(state)

    def _step(self) -> None:
        scheduler = self.scheduler
        self._enqueue_submitted()
        for state in [state for state in (*scheduler.running, *scheduler.waiting) if state.group.aborted]:
            scheduler.remove(state)
        if not (batch := scheduler.schedule()):
            return
        step, first_row = self._process_logits(self.runner([span for _, spans in batch for span in spans])), 0
        for state, spans in batch:
            if rows := sum(span.num_logits for span in spans):
                self._update(state, StepLogits(*(values[first_row : first_row + rows] for values in step)))
                first_row += rows

    def _process_logits(self, logits: Tensor) -> StepLogits:
        logits = logits.float()
        raw, logprobs = logits.cpu().numpy(), logits.log_softmax(-1).cpu().numpy()
        logsumexp = raw[:, self._end_id] - logprobs[:, self._end_id]
        logprobs[:, self._suppressed_ids] = -torch.inf
        # A model's embedding table may have more rows than its tokenizer has tokens.
        return StepLogits(raw, logprobs[:, : self._vocab_size], logsumexp)

    def _update(self, state: RequestState, step: StepLogits) -> None:
        try:
            output = state.update(step)
        except Exception as error:  # One request's failure must not end the other groups.
            self.scheduler.remove(state)
            state.group.fail(error)
            return
        if output.finished:
            self.scheduler.remove(state)
        state.group.add_output(state.index, output)
