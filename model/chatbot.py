"""A model that answers conversations. Python users, the terminal, HTTP and evaluation all talk to this."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import GenerationConfig, PreTrainedModel

from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.model.chat_format import ChatFormat
from pangu_dialogue.model.decoding import generate
from pangu_dialogue.model.folder import check_vocabulary_fits, load_network, load_tokenizer, locate_model
from pangu_dialogue.model.options import DEFAULT_PRESET, DecodingOptions, decoding_options

# For a network whose positions have no limit of their own.
_DEFAULT_CONTEXT_TOKENS = 2048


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


@dataclass(frozen=True)
class Reply:
    text: str
    ended: bool
    prompt_tokens: int
    reply_tokens: int
    dropped_turns: int


def context_tokens_of(model: PreTrainedModel) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", _DEFAULT_CONTEXT_TOKENS))


class Chatbot:
    """Make one with `Chatbot.load`. It keeps no history, and several threads may share it."""

    def __init__(self, model: PreTrainedModel, chat_format: ChatFormat, name: str) -> None:
        self.model, self.chat_format, self.name = model.eval(), chat_format, name
        # Otherwise a hub model's own defaults would fill in whatever the options leave unset.
        model.generation_config = GenerationConfig()

    @classmethod
    def load(cls, model: str | Path) -> "Chatbot":
        """Load a model folder, a run folder or a Hugging Face id, on a GPU if there is one."""
        place = locate_model(model)
        on_gpu = torch.cuda.is_available()
        # Most CPUs are far slower at bf16 than at fp32.
        dtype = torch.bfloat16 if on_gpu and torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
        network, tokenizer = load_network(place, dtype), load_tokenizer(place)
        check_vocabulary_fits(network, tokenizer, place)
        if on_gpu:
            network.cuda()
        return cls(network, ChatFormat(tokenizer, context_tokens_of(network)), _display_name(place))

    def reply(
        self, turns: Sequence[str], *, system: str | None = None, decoding: str | DecodingOptions = DEFAULT_PRESET
    ) -> str:
        """The next turn. `turns` holds both speakers' turns, oldest first; `decoding` is a preset or options."""
        return self.answer([Conversation(turns, system)], decoding_options(decoding))[0].text

    def answer(self, conversations: Sequence[Conversation], options: DecodingOptions) -> list[Reply]:
        """Replies to a batch, with their token counts. Not part of the public API."""
        prompts = [
            self.chat_format.prompt(each.turns, each.system, reply_tokens=options.max_tokens) for each in conversations
        ]
        generated = generate(self.model, self.chat_format, [prompt.ids for prompt in prompts], options)
        return [
            Reply(self.chat_format.decode_reply(ids), ended, len(prompt.ids), len(ids) + ended, prompt.dropped_turns)
            for prompt, (ids, ended) in zip(prompts, generated, strict=True)
        ]


def _display_name(place: str) -> str:
    folder = Path(place).resolve()
    if not folder.exists():
        return place
    return folder.parent.name if folder.name == "model" else folder.name
