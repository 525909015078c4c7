"""A model that answers conversations. The Python API, the terminal, the server and evaluation all use it."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.inputs import Input
from pangu_dialogue.data_pipeline.readers.knowledge_file import read_knowledge
from pangu_dialogue.decoding import DEFAULT_PRESET, PRESETS, DecodingOptions, decoding_options
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.model.chat.bank import ReplyBank
from pangu_dialogue.model.chat.calculator import calculate
from pangu_dialogue.model.chat.input_check import CheckedInput, InputCheck
from pangu_dialogue.model.chat.knowledge import KnowledgeBase, fact_text
from pangu_dialogue.model.chat.messages import Turns, conversation_of, count_dropped
from pangu_dialogue.model.chat.policy import ReplyPolicy, ReplyStream, sampling_params
from pangu_dialogue.model.chat.ranking import SCORERS, ReplyScorer
from pangu_dialogue.model.chat.reply import Candidate, Reply, ReplyChunk, ReplyOutput, ReplyRequest
from pangu_dialogue.model.chat.retrieved_replies import as_candidates, retrieve_replies
from pangu_dialogue.model.chat.safety import SafetyCheck, load_safety_check
from pangu_dialogue.model.chat.tasks import EngineCoroutine, EngineTask, gather
from pangu_dialogue.model.engine.core import Engine
from pangu_dialogue.model.engine.inputs import GenerationRequest, ScoringRequest
from pangu_dialogue.model.engine.outputs import RequestOutput
from pangu_dialogue.model.io.folder import check_vocabulary_fits, load_network, load_tokenizer, locate_model
from pangu_dialogue.model.io.lineage import folder_name, read_lineage
from pangu_dialogue.model.io.packaged import BUILTIN_FOLDER
from pangu_dialogue.model.io.presets import presets_of, retrieval_corpus
from pangu_dialogue.model.tokenization.chat_format import ChatFormat, split_reply_prefix
from pangu_dialogue.model.tokenization.separators import separators_of

# N-gram blocking sees only this much of the end of a very long turn.
_MAX_TURN_CHARS = 2**14
# The history that a candidate must not repeat. It reaches further back than a small model's context.
_RECENT_TURNS, _RECENT_TURN_CHARS = 100, 500


@dataclass(frozen=True, eq=False, repr=False)
class Chatbot:
    """Make one with `Chatbot.load`. Threads may share it, and their replies are then decoded together.

    Only `load`, `reply` and `respond` are public. Inside the package, a reply takes two calls: `prepare` does all that
    comes before the model, and `generate_reply` does the rest.
    """

    name: str
    engine: Engine
    chat_format: ChatFormat
    presets: Mapping[str, DecodingOptions] = field(default_factory=PRESETS.copy)
    # Whether the model was trained to rate replies.
    can_rate: bool = False
    knowledge: KnowledgeBase | None = None
    bank: ReplyBank | None = None
    safety: SafetyCheck | None = None
    scorers: Sequence[ReplyScorer] = SCORERS

    @classmethod
    def from_network(
        cls,
        network: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        name: str,
        *,
        cache_gib: float | None = None,
        int8: bool = False,
        **fields: Any,
    ) -> "Chatbot":
        """The engine modifies `network` in place, so it cannot be used for anything else afterwards."""
        engine = Engine(network, tokenizer, separators_of(tokenizer).after_reply[0], cache_gib=cache_gib, int8=int8)
        return cls(name, engine, ChatFormat(tokenizer, engine.context_tokens), **fields)

    @classmethod
    def load(
        cls,
        model: str | Path | None = None,
        *,
        quantize: Literal["int8"] | None = None,
        cache_gib: float | None = None,
        knowledge: str | Path | None = None,
        retrieve_from: str | Path | None = None,
        safety: str | Path = "default",
    ) -> "Chatbot":
        """Load a model folder, a run folder, a Hugging Face id or the packaged model. int8 runs on the CPU."""
        if quantize not in (None, "int8"):
            raise ConfigError(f"quantize={quantize!r}: the only choice is int8. Give that, or leave it out.")
        if cache_gib is not None and not 0 < cache_gib < 2**20:
            raise ConfigError(f"A cache of {cache_gib} GiB is not possible. Give a size above 0, or leave it out.")
        place = locate_model(BUILTIN_FOLDER if model is None else model)
        on_gpu = torch.cuda.is_available() and not quantize
        # The small files go first, so that a mistake in one is reported before a long load.
        presets, check, corpus = presets_of(place), load_safety_check(safety), bank_path(place, retrieve_from)
        knowledge_base = None if knowledge is None else KnowledgeBase(read_knowledge(Path(knowledge).expanduser()))
        bank = ReplyBank(Input(corpus).for_training(), str(corpus)) if corpus else None
        # Most CPUs are far slower at half precision than at fp32.
        dtype = torch.float32
        if on_gpu:
            dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        network, tokenizer = load_network(place, dtype), load_tokenizer(place)
        check_vocabulary_fits(network, tokenizer, place)
        if on_gpu:
            network.cuda()
        return cls.from_network(
            network,
            tokenizer,
            _display_name(place),
            cache_gib=cache_gib,
            int8=bool(quantize),
            presets=presets,
            can_rate=any(stage.get("rates") for stage in read_lineage(place)),
            knowledge=knowledge_base,
            bank=bank,
            safety=check,
        )

    def reply(
        self,
        turns: Turns,
        *,
        system: str | None = None,
        facts: Sequence[str] = (),
        decoding: str | DecodingOptions = DEFAULT_PRESET,
        cache_salt: str = "",
    ) -> str:
        """The next turn. `decoding` is a preset or options. Only calls with the same `cache_salt` share the cache.

        `turns` holds both speakers' turns, oldest first: as strings, or as messages with a `role` and a `content`.
        If the last message is the assistant's, the result is the rest of that message.
        """
        return self.respond(turns, system=system, facts=facts, decoding=decoding, cache_salt=cache_salt).text

    def respond(
        self,
        turns: Turns,
        *,
        system: str | None = None,
        facts: Sequence[str] = (),
        decoding: str | DecodingOptions = DEFAULT_PRESET,
        cache_salt: str = "",
    ) -> Reply:
        """Like `reply`, but also tells where the reply came from, why it ended and which facts it was given."""
        request = self.prepare(conversation_of(turns, system, facts), decoding_options(decoding, self.presets))
        # A scope has to be a string. The prefix cache would mistake a number for one of its slots.
        (output,) = gather(self.engine, [self.generate_reply(request.in_cache_scope(str(cache_salt)))])
        return output.chosen.as_reply()

    def prepare(
        self,
        conversation: Conversation,
        options: DecodingOptions,
        stop: Sequence[str] = (),
        logprobs: int | None = None,
    ) -> ReplyRequest:
        """Check the input, look up facts, build the prompt and retrieve candidates. The model does not run."""
        if options.rating_weight and not self.can_rate:
            raise ConfigError(
                f"rating_weight: {self.name} has not been taught to rate. "
                "Set the weight to 0, or train it with rating.self_labelled_share."
            )
        check = InputCheck(self.safety, self.chat_format) if self.safety else None
        conversation, filtered_turns, fallback = (
            check.conversation(conversation) if check else CheckedInput(conversation)
        )
        history, reply_prefix = split_reply_prefix(conversation)
        turns, given_facts, reply_prefix = history.turns, conversation.knowledge or [], reply_prefix[-_MAX_TURN_CHARS:]

        knowledge = self.knowledge if options.looked_up_facts and not given_facts else None
        facts = knowledge.look_up(turns, options.looked_up_facts) if knowledge else given_facts
        facts = check.facts(facts) if check else facts
        fact_texts = list(map(fact_text, facts))

        prompt = self.chat_format.prompt(conversation, fact_texts, reply_tokens=options.max_tokens)
        context = history.piece(prompt.dropped_turns, len(turns))
        generation = GenerationRequest(
            prompt.ids,
            sampling_params(options, stop, logprobs),
            context_turns=[turn[-_MAX_TURN_CHARS:] for turn in context.turns],
            reply_prefix=reply_prefix,
            reply_prefix_ids=self.chat_format.encode(reply_prefix),
        )
        if fallback:
            return ReplyRequest(options, generation, context, fixed_reply=Candidate(fallback, "fallback"))
        if options.calculator and (calculated := self._calculated(generation)):
            return ReplyRequest(options, generation, context, fixed_reply=calculated)

        recent = history.piece(max(0, len(turns) - _RECENT_TURNS), len(turns))
        recent = recent.with_turns([turn[-_RECENT_TURN_CHARS:] for turn in recent.turns])
        retrieved = retrieve_replies(recent.turns, facts, self.bank, knowledge, options.retrieved)
        return ReplyRequest(
            options,
            generation,
            context,
            retrieved=list(islice(as_candidates(retrieved, generation, self.chat_format), options.retrieved)),
            recent_turns=recent.turns,
            rating_history=self.chat_format.rating_history(recent) if options.rating_weight else (),
            facts=fact_texts[: prompt.kept_facts],
            first_fact_value=facts[0].value[:_RECENT_TURN_CHARS] if facts else "",
            dropped_turns=count_dropped(conversation, prompt, self.chat_format),
            filtered_turns=filtered_turns,
            is_truncated=prompt.is_truncated,
        )

    def generate_reply(self, request: ReplyRequest, choice: int = 0) -> EngineCoroutine[ReplyOutput]:
        """A coroutine to run with `gather`, `as_completed` or an `EngineTask`."""
        return ReplyPolicy(request, self.chat_format, self.safety, self.scorers).run(choice)

    def score_reply(self, conversation: Conversation, reply: str) -> EngineCoroutine[list[float]]:
        """A coroutine that gives the log-probability of each token of the reply, and of its end token."""
        windows = self.chat_format.reply_examples(conversation, reply)
        starts = [window.supervised.index(True) for window in windows]
        outputs = yield [
            ScoringRequest(window.ids[:at], window.ids[at:]) for window, at in zip(windows, starts, strict=True)
        ]
        return [logprob for output in outputs for logprob in output.continuation_logprobs]

    def stream(self, request: ReplyRequest) -> Iterator[ReplyChunk]:
        """Generate one reply on this thread, and yield its text as it becomes final."""
        stream, progress = ReplyStream(request, self.safety), deque[RequestOutput]()
        task = EngineTask(self.engine, self.generate_reply(request), on_progress=progress.append)
        try:
            while not task.is_done:
                self.engine.step()
                while progress:
                    if chunk := stream.update(progress.popleft()):
                        yield chunk
                if task.is_ready:
                    task.resume()
        finally:
            task.abort()
        yield stream.finish(task.result)

    def _calculated(self, request: GenerationRequest) -> Candidate | None:
        """The calculator's answer to the last turn, if it has one that keeps to the request's limits."""
        answer = calculate(request.context_turns[-1])
        if not (answer and answer.startswith(request.reply_prefix)):
            return None
        tokens = self.chat_format.encode(text := answer.removeprefix(request.reply_prefix))
        fits = len(tokens) <= request.params.max_tokens and not any(stop in text for stop in request.params.stop)
        return Candidate(text, "calculated", tokens) if fits else None


def bank_path(place: str, named: str | Path | None) -> Path | None:
    return retrieval_corpus(place) if named is None else Path(named).expanduser()


def _display_name(place: str) -> str:
    folder = Path(place).resolve()
    return folder_name(folder) if folder.exists() else place
