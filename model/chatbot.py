"""A model that answers conversations. Python users, the terminal, HTTP and evaluation all talk to this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from pangu_dialogue.errors import ConfigError, PanguDialogueError
from pangu_dialogue.model.chat_format import ChatFormat
from pangu_dialogue.model.engine.core import Engine
from pangu_dialogue.model.engine.jobs import Generation, Scoring
from pangu_dialogue.model.engine.search import Prompted
from pangu_dialogue.model.folder import check_vocabulary_fits, load_network, load_tokenizer, locate_model
from pangu_dialogue.model.options import DEFAULT_PRESET, DecodingOptions, decoding_options
from pangu_dialogue.model.separators import separators_of

# Of a turn that outgrows the context, no-repeat too sees only the end.
_MOST_TURN_CHARS = 2**14


@dataclass(frozen=True)
class Conversation:
    """What has been said so far, oldest turn first."""

    turns: Sequence[str]
    system: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.turns, str) or not self.turns or not all(isinstance(turn, str) for turn in self.turns):
            raise PanguDialogueError(f'Expected a list of turns such as ["你好"], found {self.turns!r:.80}.')
        try:
            "".join([*self.turns, self.system or ""]).encode()
        except UnicodeEncodeError:
            raise PanguDialogueError("The conversation holds a lone surrogate. Send valid Unicode text.") from None


class Chatbot:
    """Make one with `Chatbot.load`. Threads may share it, and their replies are then decoded together.

    Only `load` and `reply` are public.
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

    @classmethod
    def load(
        cls, model: str | Path, *, quantize: Literal["int8"] | None = None, cache_gib: float | None = None
    ) -> "Chatbot":
        """Load a model folder, a run folder or a Hugging Face id: on a GPU if there is one, but on the CPU for int8."""
        if quantize not in (None, "int8"):
            raise ConfigError(f"quantize={quantize!r}: the only choice is int8. Give that, or leave it out.")
        if cache_gib is not None and not 0 < cache_gib < 2**20:
            raise ConfigError(f"A cache of {cache_gib} GiB is not possible. Give a size above 0, or leave it out.")
        place, on_gpu = locate_model(model), torch.cuda.is_available() and not quantize
        # Most CPUs are far slower at half precision than at fp32.
        dtype = torch.float32
        if on_gpu:
            dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        network, tokenizer = load_network(place, dtype), load_tokenizer(place)
        check_vocabulary_fits(network, tokenizer, place)
        if on_gpu:
            network.cuda()
        return cls(network, tokenizer, _display_name(place), cache_gib=cache_gib, int8=bool(quantize))

    def reply(
        self, turns: Sequence[str], *, system: str | None = None, decoding: str | DecodingOptions = DEFAULT_PRESET
    ) -> str:
        """The next turn. `turns` holds both speakers' turns, oldest first; `decoding` is a preset or options."""
        job = self.generation(Conversation(turns, system), decoding_options(decoding))
        self.engine.finish([job])
        return job.search.best.text

    def stream(self, conversation: Conversation, options: DecodingOptions) -> Iterator[str]:
        job, told = self.generation(conversation, options), 0
        for _ in self.engine.steps([job]):
            if len(text := job.settled_text) > told:
                yield text[told:]
                told = len(text)

    def prompted(self, conversation: Conversation, options: DecodingOptions) -> Prompted:
        prompt = self.chat_format.prompt(conversation.turns, conversation.system, reply_tokens=options.max_tokens)
        turns = [turn[-_MOST_TURN_CHARS:] for turn in conversation.turns[prompt.dropped_turns :]]
        return Prompted(prompt.ids, options, turns, prompt.dropped_turns, prompt.is_truncated)

    def generation(self, conversation: Conversation, options: DecodingOptions) -> Generation:
        return self.engine.generation(self.prompted(conversation, options))

    def scorings(self, conversation: Conversation, reply: str) -> list[Scoring]:
        """Together they give the log-probability of each token of the reply, and of its end."""
        windows = self.chat_format.reply_examples(conversation.turns, reply, conversation.system)
        starts = (window.supervised.index(True) for window in windows)
        return [Scoring(window.ids[:at], window.ids[at:]) for window, at in zip(windows, starts, strict=True)]


def _display_name(place: str) -> str:
    folder = Path(place).resolve()
    if not folder.exists():
        return place
    return folder.parent.name if folder.name == "model" else folder.name
