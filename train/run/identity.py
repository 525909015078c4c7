"""A run's identity: the settings and files that must stay the same for it to resume. Other settings may change."""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from pangu_dialogue.data_pipeline.readers.inputs import Selection
from pangu_dialogue.folders import json_digest
from pangu_dialogue.model.io.folder import weights_fingerprint
from pangu_dialogue.model.tokenization.separators import separators_of
from pangu_dialogue.settings import dotted_values
from pangu_dialogue.train.config import RunConfig
from pangu_dialogue.train.data.auxiliary import load_rated_replies
from pangu_dialogue.train.data.plan import DataPlan, StageData
from pangu_dialogue.train.data.tokenized import tokenizer_fingerprint
from pangu_dialogue.train.migrations import SPEAKER_TOKENS, version_1_ratings_hash, version_1_tokenizer_hash

# run.json stores these names. Adding or renaming one needs a migration, as tests/train/test_released_runs.py checks.
_FIXED_SETTINGS = (
    *("seed", "tokenizer.vocab_size", "lora.rank", "lora.alpha", "lora.targets"),
    *("model.layers", "model.width", "model.heads", "model.vocab_size", "model.context_tokens"),
    *("model.dropout", "model.attention_dropout", "model.starts_copying"),
    *("data.holdout", "data.loss_turns", "data.replay_share", "data.knowledge_share", "data.knowledge_swaps"),
    *("rating.self_labelled_share", "rating.ratings_share", "rating.labelled_by"),
    *("train.batch_tokens", "train.weight_decay", "train.optimizer"),
)
# Inputs that are compared by a hash of their content, and how an error describes a change in each.
BY_CONTENT = {
    "init_from": "another starting model",
    "tokenizer": "another tokenizer",
    "data.train": "other data",
    "data.earlier": "other replayed data",
    "rating.ratings": "other ratings",
}
_PATH_SETTINGS = ("output_dir", "tokenizer.path", "data.valid", *BY_CONTENT)
# These change how a run is carried out or watched, or when it ends, and not what it has learned by a given step.
_NO_EFFECT_ON_WEIGHTS = (
    *("checkpoint.", "watchdog.", "collectives.", "train.max_steps", "train.max_epochs", "train.micro_batch_tokens"),
    *("train.zero_stage", "train.offload_optimizer", "train.activation_checkpointing", "train.check_memory"),
    *("train.valid_every_steps", "train.valid_tokens", "train.sample_replies"),
    *("train.patience", "train.export", "decoding"),
)


def identity_of(
    config: RunConfig,
    plan: DataPlan,
    tokenizer: PreTrainedTokenizerBase | None,
    *,
    speaker_tokens: bool | None = None,
    version_1_hashes: bool = False,
) -> dict[str, Any]:
    """What must stay the same for a resumed run to be the same run. Files count by content, so they may move."""
    settings = dotted_values(config.model_dump(mode="json"))
    rated = [reply.to_json() for reply in load_rated_replies(config.rating)]
    data_hash: Callable[[Selection], str]
    if version_1_hashes:
        data_hash, ratings = (lambda selection: selection.version_1_fingerprint), version_1_ratings_hash(rated)
        vocabulary = tokenizer and version_1_tokenizer_hash(tokenizer.get_vocab(), separators_of(tokenizer).to_json())
    else:
        data_hash, ratings = (lambda selection: selection.fingerprint), json_digest(rated)
        vocabulary = tokenizer and tokenizer_fingerprint(tokenizer)

    def contents(stage: StageData) -> list[Any]:
        return [[data_hash(part.selection), part.weight, part.holdout] for part in stage.train]

    return {
        "init_from": config.init_from and weights_fingerprint(config.init_from),
        **{key: settings[key] for key in _FIXED_SETTINGS},
        SPEAKER_TOKENS: speaker_tokens,
        "tokenizer": vocabulary,
        "data.train": contents(plan.new),
        "data.earlier": [contents(stage) for stage in plan.replayed],
        "rating.ratings": ratings if rated else None,
    }


def changeable_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in a config that may change when a run resumes."""
    return {
        key: value for key, value in dotted_values(values).items() if key not in (*_FIXED_SETTINGS, *_PATH_SETTINGS)
    }


def affects_weights(key: str) -> bool:
    return not key.startswith(_NO_EFFECT_ON_WEIGHTS)
