"""DecodingOptions, which say how a reply is produced, and their named presets.

This module is outside `pangu_dialogue.model` because importing that package loads torch.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, ValidationError

from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.settings import Settings, apply_override

MAX_BEAMS = 16
# A lower temperature is treated as 0. Dividing by it could overflow, and sampling would be greedy anyway.
_MIN_TEMPERATURE = 1e-3


class DecodingOptions(Settings):
    """A temperature of 0 means greedy decoding, or beam search with `num_beams`. A higher one samples."""

    # Generation.
    temperature: float = Field(default=0.0, ge=0, le=10)
    top_k: int | None = Field(default=None, ge=1, lt=2**31)
    top_p: float = Field(default=1.0, ge=0, le=1)
    num_beams: int = Field(default=1, ge=1, le=MAX_BEAMS)
    length_penalty: float = Field(default=1.0, ge=-10, le=10)
    min_tokens: int = Field(default=1, ge=0, lt=2**31)
    max_tokens: int = Field(default=64, ge=1, lt=2**31)
    repetition_penalty: float = Field(default=1.0, ge=0.1, le=10)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    no_repeat_ngram_size: int | None = Field(default=None, ge=1, le=64)
    no_repeat_unit: Literal["tokens", "characters"] = "tokens"
    no_repeat_scope: Literal["context", "reply"] = "context"
    no_repeat_spares_literals: bool = False
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    # Ranking several candidate replies.
    candidates: int = Field(default=1, ge=1, le=64)
    retrieved: int = Field(default=0, ge=0, le=64)
    likelihood_weight: float = Field(default=1.0, ge=-1000, le=1000)
    consensus_weight: float = Field(default=0.0, ge=-1000, le=1000)
    rating_weight: float = Field(default=0.0, ge=-1000, le=1000)
    similarity_weight: float = Field(default=0.0, ge=-1000, le=1000)
    grounding_weight: float = Field(default=0.0, ge=-1000, le=1000)
    drop_repeats: bool = False
    # Knowledge and tools.
    looked_up_facts: int = Field(default=2, ge=0, le=16)
    calculator: bool = False

    if not TYPE_CHECKING:  # Type checkers keep the signature that pydantic derives from the fields.

        def __init__(self, /, **options: Any) -> None:
            try:
                super().__init__(**options)
            except ValidationError as error:
                raise self.refusal(error, "Decoding options") from None

    @property
    def samples(self) -> bool:
        return self.temperature >= _MIN_TEMPERATURE

    def but(self, **changes: Any) -> "DecodingOptions":
        """A validated copy with some options changed."""
        return DecodingOptions(**(self.model_dump() | changes))

    def with_overrides(self, overrides: Iterable[str]) -> "DecodingOptions":
        """A validated copy, changed by KEY=VALUE strings from the command line."""
        values = self.model_dump()
        for override in overrides:
            apply_override(values, override)
        return DecodingOptions(**values)


_SAMPLING = DecodingOptions(temperature=0.9, top_p=0.9)
_BEAM_SAMPLING = _SAMPLING.but(num_beams=4)

# The seven strategies that EVA2.0 compared.
PRESETS = {
    "greedy": DecodingOptions(),
    "sampling": _SAMPLING,
    "beam": DecodingOptions(num_beams=4),
    "beam_sampling": _BEAM_SAMPLING,
    "beam_sampling_length_penalty": _BEAM_SAMPLING.but(length_penalty=1.6),
    "beam_sampling_no_repeat": _BEAM_SAMPLING.but(no_repeat_ngram_size=3, no_repeat_unit="characters"),
    "beam_sampling_min_length": _BEAM_SAMPLING.but(min_tokens=10),
}
STRATEGIES = tuple(PRESETS)
# EVA2.0's settings for chat. Repeated n-grams are counted in tokens, because English has to repeat letter trigrams.
PRESETS["chat"] = _BEAM_SAMPLING.but(
    length_penalty=1.6, min_tokens=2, no_repeat_ngram_size=3, no_repeat_spares_literals=True, calculator=True
)
DEFAULT_PRESET, RANKED = "chat", "ranked"
# The default for any model. `eval tune` stores a tuned one in the model folder.
PRESETS[RANKED] = _SAMPLING.but(
    candidates=8,
    retrieved=8,
    consensus_weight=10,
    similarity_weight=2,
    grounding_weight=3,
    drop_repeats=True,
    calculator=True,
)


def stored_options(options: Mapping[str, Any], place: object) -> DecodingOptions:
    """Parse options from a model folder. Unknown ones, which a later release may have written, only warn."""
    if unknown := sorted(options.keys() - DecodingOptions.model_fields.keys()):
        warn(f"{place}: this release has no option {', '.join(unknown)}, so the model's own preset goes without.")
    return DecodingOptions.parse({name: value for name, value in options.items() if name not in unknown}, str(place))


def decoding_options(
    decoding: str | DecodingOptions, presets: Mapping[str, DecodingOptions] = PRESETS
) -> DecodingOptions:
    """Look up a preset by name. Options are returned as they are."""
    if isinstance(decoding, DecodingOptions):
        return decoding
    if not isinstance(decoding, str) or decoding not in PRESETS:
        raise ConfigError(f"There is no decoding preset {decoding!r}. Use one of {', '.join(PRESETS)}.")
    return presets[decoding]
