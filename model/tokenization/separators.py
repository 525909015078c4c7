"""The token ids that separate the messages of a conversation.

Our tokenizers have special tokens for this. For a Hugging Face model they are read from its chat template, and a model
without a template uses its end-of-sequence token.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from pangu_dialogue.errors import ModelError, first_line
from pangu_dialogue.model.tokenization.tokenizer import BAD, FACT, TURN_END, PanguDialogueTokenizer

Ids = tuple[int, ...]
_PLACEHOLDER = "\ue000"


@dataclass(frozen=True)
class Separators:
    """`opening` starts a conversation that has no system message. A query is the message that a reply answers."""

    opening: Ids
    before_system: Ids
    after_system: Ids
    after_query: Ids
    after_reply: Ids
    document_end: int
    speakers: Ids = ()
    document_start: Ids = ()
    before_fact: Ids = ()
    before_bad_reply: Ids = ()

    @property
    def reply_stride(self) -> int:
        """How many turns apart the replies in one example are.

        It is 1 if both speakers' turns end alike. A template that names the roles makes it 2, since a reply is always
        laid out as the assistant's.
        """
        return 1 if self.after_query == self.after_reply else 2

    def to_json(self) -> list[Ids | int]:
        """Part of the fingerprint that a run stores, so the order is fixed and the field names are left out."""
        between_turns = (self.opening, self.before_system, self.after_system, self.after_query, self.after_reply)
        marks = (self.speakers, self.document_start, self.before_fact, self.before_bad_reply)
        return [*between_turns, self.document_end, *marks]


def text_encoder(tokenizer: PreTrainedTokenizerBase) -> Callable[[str], list[int]]:
    """A function that encodes a message's content. It treats the string of a special token as ordinary text."""
    if isinstance(tokenizer, PanguDialogueTokenizer):
        return tokenizer.encode_text
    return partial(tokenizer.encode, add_special_tokens=False, split_special_tokens=True, verbose=False)


def separators_of(tokenizer: PreTrainedTokenizerBase) -> Separators:
    """If the vocabulary has no special tokens for facts and bad replies, Chinese labels mark them instead."""
    if isinstance(tokenizer, PanguDialogueTokenizer) and BAD in tokenizer.added_tokens_encoder:
        fact, bad = ([tokenizer.added_tokens_encoder[marker]] for marker in (FACT, BAD))
    else:
        fact, bad = map(text_encoder(tokenizer), ("\n资料：", "【错误示范】"))
    return replace(_between_turns(tokenizer), before_fact=tuple(fact), before_bad_reply=tuple(bad))


def _between_turns(tokenizer: PreTrainedTokenizerBase) -> Separators:
    if isinstance(tokenizer, PanguDialogueTokenizer):
        vocab = tokenizer.added_tokens_encoder
        end = (vocab[TURN_END],)
        speakers = tuple(vocab[token] for token in tokenizer.speakers if tokenizer.marks_speakers)
        return Separators((), (vocab[tokenizer.system_start],), end, end, end, vocab[tokenizer.document_end], speakers)
    end_id = tokenizer.eos_token_id
    if not isinstance(end_id, int):
        raise ModelError(f"{tokenizer.name_or_path}: its tokenizer has no end token. Choose a causal language model.")
    # Models such as Llama and Gemma expect every text to begin with their start token.
    start = tuple(token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id)
    if not tokenizer.chat_template:
        return Separators(start, start, (end_id,), (end_id,), (end_id,), end_id, document_start=start)
    try:
        opening, after_query, after_reply = _template_gaps(tokenizer, "user", "assistant", "user")[:3]
    except (TemplateError, ValueError) as error:
        raise ModelError(
            f"{tokenizer.name_or_path}: its chat template cannot lay out a plain conversation ({first_line(error)}). "
            "Mend or remove the template."
        ) from None
    try:
        before_system, after_system = _template_gaps(tokenizer, "system", "user")[:2]
    except (TemplateError, ValueError):  # No system role: the system text goes at the start of the first turn.
        before_system, after_system = opening, tuple(text_encoder(tokenizer)("\n\n"))
    # Some templates put a space before the end token. Decoding must stop at the token, not at any space.
    special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    after_reply = tuple(dropwhile(lambda token: token not in special, after_reply)) or (end_id, *after_reply)
    return Separators(opening, before_system, after_system, after_query, after_reply, end_id, document_start=start)


def _template_gaps(tokenizer: PreTrainedTokenizerBase, *roles: str) -> list[Ids]:
    """The ids that the template puts before, between and after the messages."""
    messages = [{"role": role, "content": _PLACEHOLDER} for role in roles]
    gaps = str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)).split(_PLACEHOLDER)
    if len(gaps) != len(roles) + 1:
        raise ValueError("it drops or repeats a message")
    return [tuple(tokenizer.encode(gap, add_special_tokens=False)) for gap in gaps]
