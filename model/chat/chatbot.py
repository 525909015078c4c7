"""A model that answers conversations. Python users, the terminal, HTTP and evaluation all talk to this."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.knowledge_file import read_knowledge
from pangu_dialogue.decoding import DEFAULT_PRESET, PRESETS, DecodingOptions, decoding_options
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.model.chat.bank import ReplyBank
from pangu_dialogue.model.chat.calculator import calculate
from pangu_dialogue.model.chat.input_check import Checked, InputCheck
from pangu_dialogue.model.chat.knowledge import KnowledgeBase, fact_text
from pangu_dialogue.model.chat.messages import Turns, conversation_of, count_dropped
from pangu_dialogue.model.chat.offers import offered_replies, within_limits
from pangu_dialogue.model.chat.own_preset import bank_in, own_corpus, presets_of
from pangu_dialogue.model.chat.ranking import Candidate
from pangu_dialogue.model.chat.replying import Reply, Replying, Request
from pangu_dialogue.model.chat.safety import SafetyCheck
from pangu_dialogue.model.engine.core import Engine
from pangu_dialogue.model.engine.jobs import Scoring
from pangu_dialogue.model.engine.search import Prompted
from pangu_dialogue.model.io.folder import check_vocabulary_fits, load_network, load_tokenizer, locate_model
from pangu_dialogue.model.io.lineage import folder_name, read_lineage
from pangu_dialogue.model.io.packaged import BUILTIN_FOLDER
from pangu_dialogue.model.tokenization.chat_format import ChatFormat, split_off_begun_reply
from pangu_dialogue.model.tokenization.separators import separators_of

# Of a turn that outgrows the context, no-repeat too sees only the end.
_MOST_TURN_CHARS = 2**14
# What a candidate must not repeat. It reaches past a small model's context.
_REMEMBERED_TURNS, _REMEMBERED_CHARS = 100, 500


class Chatbot:
    """Make one with `Chatbot.load`. Threads may share it, and their replies are then decoded together.

    Only `load`, `reply` and `respond` are public.
    """

    def __init__(
        self,
        network: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        name: str,
        *,
        cache_gib: float | None = None,
        int8: bool = False,
    ) -> None:
        end_id, self.name = separators_of(tokenizer).after_reply[0], name
        self.engine = Engine(network, tokenizer, end_id, cache_gib=cache_gib, int8=int8)
        self.chat_format = ChatFormat(tokenizer, self.engine.context_tokens)
        self.presets, self.can_rate = PRESETS, False
        self.knowledge: KnowledgeBase | None = None
        self.bank: ReplyBank | None = None
        self.safety: SafetyCheck | None = None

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
        place, on_gpu = (
            locate_model(BUILTIN_FOLDER if model is None else model),
            torch.cuda.is_available() and not quantize,
        )
        # The small files go first, so that a mistake in one is reported before a long load.
        presets, check, corpus = presets_of(place), SafetyCheck.named(safety), bank_path(place, retrieve_from)
        known = None if knowledge is None else KnowledgeBase(read_knowledge(Path(knowledge).expanduser()))
        bank = bank_in(corpus) if corpus else None
        # Most CPUs are far slower at half precision than at fp32.
        dtype = torch.float32
        if on_gpu:
            dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        network, tokenizer = load_network(place, dtype), load_tokenizer(place)
        check_vocabulary_fits(network, tokenizer, place)
        if on_gpu:
            network.cuda()
        chatbot = cls(network, tokenizer, _display_name(place), cache_gib=cache_gib, int8=bool(quantize))
        chatbot.presets, chatbot.knowledge, chatbot.bank, chatbot.safety = presets, known, bank, check
        chatbot.can_rate = any(stage.get("rates") for stage in read_lineage(place))
        return chatbot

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
        """The same, with where the reply came from, why it ended and the facts that it was given."""
        request = self.request(conversation_of(turns, system, facts), decoding_options(decoding, self.presets))
        # As text, since the cache would take a number for one of its slots.
        self.engine.finish([job := self.replying(request.in_cache_scope(str(cache_salt)))])
        return job.reply

    def stream(self, job: Replying) -> Iterator[str]:
        told = ""
        for finished in self.engine.steps([job]):
            if piece := last_piece(told, job.reply) if finished else job.early_text()[len(told) :]:
                yield piece
                told += piece

    def replying(self, request: Request, choice: int = 0) -> Replying:
        return Replying(request, choice, self.engine, self.chat_format, self.safety)

    def request(
        self, conversation: Conversation, options: DecodingOptions, stop: Sequence[str] = (), alternatives: int = 0
    ) -> Request:
        if options.rating_weight and not self.can_rate:
            raise ConfigError(
                f"rating_weight: {self.name} has not been taught to rate. "
                "Set the weight to 0, or train it with rating.self_labelled_share."
            )
        check = self.safety and InputCheck(self.safety, self.chat_format)
        conversation, filtered, fallback = check.conversation(conversation) if check else Checked(conversation)
        context, begun = split_off_begun_reply(conversation)
        turns, given = context.turns, conversation.knowledge or []
        knowledge = self.knowledge if options.looked_up_facts and not given else None
        facts = knowledge.look_up(turns, options.looked_up_facts) if knowledge else given
        facts = check.facts(facts) if check else facts
        texts = list(map(fact_text, facts))
        prompt = self.chat_format.prompt(conversation, texts, reply_tokens=options.max_tokens)
        seen, begun = context.piece(prompt.dropped_turns, len(turns)), begun[-_MOST_TURN_CHARS:]
        ends = [turn[-_MOST_TURN_CHARS:] for turn in seen.turns]
        prompted = Prompted(
            prompt.ids, options, ends, stop, alternatives, begun=begun, begun_ids=self.chat_format.encode(begun)
        )
        if ready := Candidate(fallback, "fallback") if fallback else self._calculated(prompted):
            return Request(prompted, seen, ready=ready)
        recent = context.piece(max(0, len(turns) - _REMEMBERED_TURNS), len(turns))
        recent = recent.with_turns([turn[-_REMEMBERED_CHARS:] for turn in recent.turns])
        offers = offered_replies(recent.turns, facts, self.bank, knowledge, options.retrieved)
        return Request(
            prompted,
            seen,
            recent.turns,
            dropped_turns=count_dropped(conversation, prompt, self.chat_format),
            filtered_turns=filtered,
            is_truncated=prompt.is_truncated,
            rating_history=self.chat_format.rating_history(recent) if options.rating_weight else (),
            facts=texts[: prompt.kept_facts],
            first_value=facts[0].value[:_REMEMBERED_CHARS] if facts else "",
            retrieved=list(islice(within_limits(offers, prompted, self.chat_format), options.retrieved)),
        )

    def _calculated(self, prompted: Prompted) -> Candidate | None:
        result = prompted.options.calculator and calculate(prompted.turns[-1])
        if not (result and result.startswith(prompted.begun)):
            return None
        tokens = self.chat_format.encode(rest := result.removeprefix(prompted.begun))
        fits = len(tokens) <= prompted.options.max_tokens and not any(stop in rest for stop in prompted.stop)
        return Candidate(rest, "calculated", tokens) if fits else None

    def scorings(self, conversation: Conversation, reply: str) -> list[Scoring]:
        """Together they give the log-probability of each token of the reply, and of its end."""
        windows = self.chat_format.reply_examples(conversation, reply)
        starts = (window.supervised.index(True) for window in windows)
        return [Scoring(window.ids[:at], window.ids[at:]) for window, at in zip(windows, starts, strict=True)]


def last_piece(told: str, reply: Reply) -> str:
    """What a stream has yet to send. A fallback cannot take back the harmless start of a blocked reply."""
    return f"\n{reply.text}" if told and reply.source == "fallback" else reply.text[len(told) :]


def bank_path(place: str, named: str | Path | None) -> Path | None:
    return own_corpus(place) if named is None else Path(named).expanduser()


def _display_name(place: str) -> str:
    folder = Path(place).resolve()
    return folder_name(folder) if folder.exists() else place
