"""What makes a run the same run, and which of its other settings have changed since it was last started."""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from pangu_dialogue.data_pipeline.readers.inputs import Selection
from pangu_dialogue.folders import json_digest
from pangu_dialogue.model.io.folder import weights_fingerprint
from pangu_dialogue.model.tokenization.separators import separators_of
from pangu_dialogue.settings import dotted_values
from pangu_dialogue.train.config import RunConfig
from pangu_dialogue.train.data.auxiliary_data import rated_replies_of
from pangu_dialogue.train.data.plan import DataPlan, StageData
from pangu_dialogue.train.data.tokenized import tokenizer_fingerprint
from pangu_dialogue.train.migrations import version_1_ratings_hash, version_1_tokenizer_hash

# run.json stores these names. Adding or renaming one needs a migration, as tests/train/test_released_runs.py checks.
_FIXED_SETTINGS = (
    *("seed", "tokenizer.vocab_size", "tokenizer.speaker_tokens", "lora.rank", "lora.alpha", "lora.targets"),
    *("model.layers", "model.width", "model.heads", "model.vocab_size", "model.context_tokens"),
    *("model.dropout", "model.attention_dropout", "model.starts_copying"),
    *("data.holdout", "data.loss_turns", "data.replay_share", "data.knowledge_share", "data.knowledge_swaps"),
    *("rating.self_labelled_share", "rating.ratings_share", "rating.labelled_by"),
    *("train.batch_tokens", "train.weight_decay", "train.optimizer"),
)
BY_CONTENT = {
    "init_from": "another starting model",
    "tokenizer": "another tokenizer",
    "data.train": "other data",
    "data.earlier": "other replayed data",
    "rating.ratings": "other ratings",
}
_PLACES = ("output_dir", "tokenizer.path", "data.valid", "data.cache_dir", "collectives.table_dir", *BY_CONTENT)
# These change how a run is carried out or watched, or when it ends, and not what it has learned by a given step.
_NO_EFFECT_ON_WEIGHTS = (
    *("checkpoint.", "watchdog.", "collectives.", "train.max_steps", "train.max_epochs", "train.micro_batch_tokens"),
    *("train.zero_stage", "train.offload_optimizer", "train.activation_checkpointing", "train.check_memory"),
    *(
        "train.valid_every_steps",
        "train.valid_tokens",
        "train.sample_replies",
        "train.patience",
        "train.export",
        "decoding",
    ),
)


def identity_of(
    config: RunConfig, plan: DataPlan, tokenizer: PreTrainedTokenizerBase | None, *, version_1_hashes: bool = False
) -> dict[str, Any]:
    """What must stay the same for a resumed run to be the same run. Files count by content, so they may move."""
    settings, rated = (
        dotted_values(config.model_dump(mode="json")),
        [each.to_json() for each in rated_replies_of(config.rating)],
    )
    of_data: Callable[[Selection], str]
    if version_1_hashes:
        of_data, ratings = (lambda selection: selection.version_1_fingerprint), version_1_ratings_hash(rated)
        vocabulary = tokenizer and version_1_tokenizer_hash(tokenizer.get_vocab(), separators_of(tokenizer).to_json())
    else:
        of_data, ratings = (lambda selection: selection.fingerprint), json_digest(rated)
        vocabulary = tokenizer and tokenizer_fingerprint(tokenizer)

    def contents(stage: StageData) -> list[Any]:
        return [[of_data(part.selection), part.weight, part.holdout] for part in stage.train]

    return {
        "init_from": config.init_from and weights_fingerprint(config.init_from),
        **{key: settings[key] for key in _FIXED_SETTINGS},
        "tokenizer": vocabulary,
        "data.train": contents(plan.new),
        "data.earlier": [contents(stage) for stage in plan.replayed],
        "rating.ratings": ratings if rated else None,
    }


def changeable_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Of a whole config, the settings that a run may resume under another value of."""
    return {key: value for key, value in dotted_values(values).items() if key not in (*_FIXED_SETTINGS, *_PLACES)}


def affects_weights(key: str) -> bool:
    return not key.startswith(_NO_EFFECT_ON_WEIGHTS)
