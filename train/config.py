"""The one typed config of a run. Everything else, DeepSpeed's own config included, is derived from it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pangu_dialogue.data_pipeline.conversation import LossTurns
from pangu_dialogue.settings import Settings

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class WeightedInput(Settings):
    path: AbsolutePath
    weight: float | None = Field(default=None, gt=0)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _as_inputs(value: Any) -> Any:
    return [{"path": entry} if isinstance(entry, str | Path) else entry for entry in _as_list(value)]


Inputs = Annotated[tuple[WeightedInput, ...], BeforeValidator(_as_inputs), Field(min_length=1)]


class TokenizerConfig(Settings):
    path: str | None = None
    vocab_size: int = Field(default=8000, ge=512)


class ModelConfig(Settings):
    layers: int = Field(default=4, ge=1)
    width: int = Field(default=256, ge=1)
    heads: int = Field(default=4, ge=1)
    vocab_size: int | None = Field(default=None, ge=512)
    context_tokens: int = Field(default=256, ge=16)
    dropout: float = Field(default=0.1, ge=0, lt=1)
    attention_dropout: float = Field(default=0.0, ge=0, lt=1)
    starts_copying: bool = False

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} does not divide into {self.heads} heads. Change one of them")
        if self.starts_copying and (self.layers < 3 or self.heads < 4 or self.width < 6 * self.heads):
            raise ValueError(
                "starts_copying needs 3 layers, and 4 heads of width 6. Enlarge the model, or leave it out"
            )
        return self


class LoraConfig(Settings):
    rank: int | None = Field(default=None, ge=1)
    alpha: int | None = Field(default=None, ge=1)
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _has_rank_if_set(self) -> Self:
        if self.rank is None and (self.alpha or self.targets):
            raise ValueError("alpha and targets do nothing without a rank. Set lora.rank")
        return self


class DataConfig(Settings):
    train: Inputs | None = None
    valid: Inputs | None = None
    holdout: float = Field(default=0.02, ge=0, lt=0.5)
    loss_turns: LossTurns = "auto"
    earlier: Inputs | None = None
    replay_share: float = Field(default=0.0, ge=0, le=0.95)
    knowledge_share: float = Field(default=0.0, ge=0, le=0.95)
    knowledge_swaps: int = Field(default=0, ge=0, le=100)

    @model_validator(mode="after")
    def _earlier_has_no_weights(self) -> Self:
        if any(entry.weight for entry in self.earlier or ()):
            raise ValueError("the inputs in earlier split the replay evenly. Leave their weights out")
        return self


class RatingConfig(Settings):
    self_labelled_share: float = Field(default=0.0, ge=0, le=0.95)
    ratings: Annotated[tuple[AbsolutePath, ...], BeforeValidator(_as_list)] = ()
    ratings_share: float = Field(default=0.1, gt=0, le=0.95)
    labelled_by: Literal["person", "model"] = "person"

    @property
    def is_enabled(self) -> bool:
        return bool(self.self_labelled_share or self.ratings)


class TrainConfig(Settings):
    max_steps: int = Field(default=1000, ge=1)
    max_epochs: float | None = Field(default=None, gt=0)
    batch_tokens: int = Field(default=4096, ge=1)
    micro_batch_tokens: int = Field(default=4096, ge=1)
    optimizer: Literal["adamw", "muon"] = "adamw"
    schedule: Literal["cosine", "wsd"] = "cosine"
    decay_share: float = Field(default=0.5, gt=0, le=1)
    learning_rate: float = Field(default=1e-3, gt=0)
    final_learning_rate_share: float = Field(default=0.01, ge=0, le=1)
    warmup_steps: int = Field(default=100, ge=0)
    weight_decay: float = Field(default=0.1, ge=0)
    max_gradient_norm: float = Field(default=1.0, gt=0)
    zero_stage: Literal[0, 1, 2, 3] = 0
    offload_optimizer: bool = False
    activation_checkpointing: bool = False
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    check_memory: bool = True
    valid_every_steps: int = Field(default=200, ge=1)
    valid_tokens: int = Field(default=65_536, ge=1)
    patience: int | None = Field(default=None, ge=1)
    export: Literal["last", "best"] = "last"
    sample_replies: int = Field(default=3, ge=0, le=64)

    @model_validator(mode="after")
    def _offload_has_zero(self) -> Self:
        if self.offload_optimizer and not self.zero_stage:
            raise ValueError("offload_optimizer is a part of ZeRO. Set zero_stage to 1, 2 or 3")
        if self.optimizer == "muon" and self.zero_stage == 3:
            raise ValueError("Muon needs whole matrices, which ZeRO-3 splits. Set zero_stage to 2, or use adamw")
        return self


class CheckpointConfig(Settings):
    every_steps: int = Field(default=500, ge=1)
    keep: int = Field(default=2, ge=1)


class WatchdogConfig(Settings):
    enabled: bool = True
    timeout_s: float | None = Field(default=None, gt=0, le=86_400)
    check_every_steps: int = Field(default=100, ge=1)
    recompute_every_steps: int | None = Field(default=None, ge=1)
    max_restarts: int = Field(default=3, ge=0)


class CollectivesConfig(Settings):
    optcc: bool = False
    probe_every_steps: int = Field(default=50, ge=1)
    tune: bool = False


class RunConfig(Settings):
    output_dir: AbsolutePath
    init_from: str | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    tokenizer: TokenizerConfig = TokenizerConfig()
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    data: DataConfig = DataConfig()
    rating: RatingConfig = RatingConfig()
    train: TrainConfig = TrainConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    watchdog: WatchdogConfig = WatchdogConfig()
    collectives: CollectivesConfig = CollectivesConfig()
    # The exported model's default decoding. It is checked when the run starts, since that needs the model package.
    decoding: dict[str, Any] | None = None
    # The settings that each stage changes, by its name. `recipes.stage_configs` merges and checks them.
    stages: dict[str, dict[str, Any] | None] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _leaves_room_for_dialogue(self) -> Self:
        rated = self.rating.ratings_share if self.rating.ratings else 0
        if (total := self.data.knowledge_share + self.rating.self_labelled_share + rated) > 0.951:
            raise ValueError(f"the shares of knowledge and of the rating add up to {total:g}. Keep them within 0.95")
        return self

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), allow_unicode=True, sort_keys=False)
