"""Find, load and save model folders.

Loading fails if any weight is missing, and never runs code from the folder. `place` is what `locate_model` returns:
the path of a model folder, or a Hugging Face id.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging as transformers_logging
from transformers.utils.hub import cached_file

from pangu_dialogue.decoding import DEFAULT_PRESET, PRESETS, stored_options
from pangu_dialogue.errors import ModelError, first_line
from pangu_dialogue.folders import file_checksum, write_text
from pangu_dialogue.model.io.generation_config import generation_config
from pangu_dialogue.model.io.lineage import (
    MODEL_FOLDER,
    Stage,
    paths_in,
    recorded_decoding,
    remember_data_paths,
    without_paths,
)
from pangu_dialogue.model.io.packaged import resolve_builtin
from pangu_dialogue.model.tokenization.chat_format import ChatFormat
from pangu_dialogue.model.tokenization.training import TOKENIZER_FOLDER

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*(/[\w.-]+)?", re.ASCII)
# Used when a model's config states no maximum length.
_DEFAULT_CONTEXT_TOKENS = 2048
_MODEL_HINT = "Give a model folder, a finished run folder, a Hugging Face id or builtin."


def locate_model(name: str | Path) -> str:
    """The folder or hub id to load, from a model folder, a run folder, a hub id or `builtin`."""
    path = Path(resolve_builtin(name)).expanduser()
    for folder in (path, path / "model"):
        if (folder / "config.json").is_file():
            return str(folder)
    if (path / "config.yaml").is_file():
        raise ModelError(
            f"{path}: this run has not finished, so it holds no model yet. Run its training again to resume."
        )
    if path.exists():
        raise ModelError(f"{path}: there is no model here (no config.json). {_MODEL_HINT}")
    # `runs/typo` looks like a hub id. If a `runs` folder exists, it is reported as a mistyped path instead.
    if isinstance(name, Path) or not _HUB_ID.fullmatch(name) or ("/" in name and path.parent.exists()):
        raise ModelError(f"{name}: no such folder. {_MODEL_HINT}")
    return name


@contextmanager
def _silence_transformers() -> Iterator[None]:
    verbosity, had_bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_bars:
            transformers_logging.enable_progress_bar()


@contextmanager
def _explain_load_errors(place: str, what: str) -> Iterator[None]:
    try:
        with _silence_transformers():
            yield
    # Four libraries parse these files, and each raises its own kinds of error for a damaged one.
    except Exception as error:
        if Path(place).exists():
            raise ModelError(
                f"{place}: the {what} does not load ({first_line(error)}). Copy or train it again."
            ) from None
        raise ModelError(
            f"{place}: no such folder, and it does not load from the hub ({first_line(error)}). {_MODEL_HINT}"
        ) from None


def lacks_tokenizer(place: str) -> bool:
    return bool((MODEL_FOLDER.read_manifest(Path(place)) or {}).get("weights_only"))


def load_tokenizer(place: str) -> PreTrainedTokenizerBase:
    TOKENIZER_FOLDER.read_manifest(Path(place))
    if lacks_tokenizer(place):
        raise ModelError(f"{place}: it was converted without a tokenizer. Convert it again with --vocab.")
    with _explain_load_errors(place, "tokenizer"):
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(place, trust_remote_code=False)
    # Without its files, a stock tokenizer loads with no vocabulary and no complaint.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"{place}: its tokenizer has no vocabulary. Copy the tokenizer's files beside the model.")
    return tokenizer


def load_config(place: str) -> PreTrainedConfig:
    MODEL_FOLDER.read_manifest(Path(place))
    with _explain_load_errors(place, "model"):
        config: PreTrainedConfig = AutoConfig.from_pretrained(place, trust_remote_code=False)
    return config


def weights_fingerprint(name: str) -> list[str]:
    """The checksums of a folder's weight files, or a hub model's commit hash."""
    folder = Path(place := locate_model(name))
    if not folder.exists():
        load_config(place)
        return [Path(str(cached_file(place, "config.json"))).parent.name]
    return [file_checksum(path) for path in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])]


def build_meta_model(config: PreTrainedConfig, place: str) -> PreTrainedModel:
    """The network on the meta device: its weights have shapes but take no memory."""
    with _explain_load_errors(place, "model"), torch.device("meta"):
        meta_model: PreTrainedModel = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    return meta_model


def load_network(place: str, dtype: torch.dtype, config: PreTrainedConfig | None = None) -> PreTrainedModel:
    MODEL_FOLDER.read_manifest(Path(place))
    with _explain_load_errors(place, "model"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            place,
            config=config,
            dtype=dtype,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # Reported below, by name.
        )
    network: PreTrainedModel = loaded[0]
    # transformers only warns about these, and initializes the missing weights at random.
    mismatches = {
        "lack": "missing_keys",
        "have the wrong shape for": "mismatched_keys",
        "have no place for": "unexpected_keys",
    }
    for mismatch, key in mismatches.items():
        if names := sorted(name if isinstance(name, str) else name[0] for name in loaded[1][key]):
            raise ModelError(
                f"{place}: the weights and config.json do not match: they {mismatch} {names[0]} "
                f"({len(names)} in all). Copy or train the model again."
            )
    return network


def context_tokens_of(model: PreTrainedModel) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", _DEFAULT_CONTEXT_TOKENS))


def check_vocabulary_fits(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, place: str) -> None:
    if len(tokenizer) > (rows := model.config.get_text_config().vocab_size):
        raise ModelError(
            f"{place}: the tokenizer has {len(tokenizer):,} tokens and the model {rows:,}. "
            "Use the tokenizer that the model was trained with."
        )


@contextmanager
def writing_weights() -> Iterator[None]:
    """Turn a failed write into an OSError. safetensors gives the error number only in its message."""
    try:
        yield
    except SafetensorError as error:
        if not (found := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(number := int(found[1]), os.strerror(number)) from None


def save_model(
    model: PreTrainedModel, chat_format: ChatFormat, lineage: list[Stage], folder: Path, *, overwrite: bool = False
) -> None:
    with MODEL_FOLDER.create(folder, overwrite=overwrite) as staging, writing_weights(), _silence_transformers():
        model.generation_config = GenerationConfig()
        model.save_pretrained(staging, max_shard_size="2GB")  # Each file is built in memory.
        complete_model_folder(staging, model, chat_format, without_paths(lineage))
        remember_data_paths(folder, paths_in(lineage))


def complete_model_folder(
    folder: Path, model: PreTrainedModel, chat_format: ChatFormat | None, lineage: list[Stage]
) -> None:
    """Add the generation config, the tokenizer, the model card and the manifest to a folder of saved weights."""
    if chat_format:
        options = stored_options(stored, folder) if (stored := recorded_decoding(lineage)) else PRESETS[DEFAULT_PRESET]
        generation_config(options, chat_format).save_pretrained(folder)
        chat_format.tokenizer.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", weights)  # safetensors would let only their owner read them.
    write_text(folder / "README.md", _model_card(model, lineage))
    MODEL_FOLDER.write_manifest(folder, {"lineage": lineage, "weights_only": chat_format is None})


def _model_card(model: PreTrainedModel, lineage: list[Stage]) -> str:
    return f"""---
language: zh
library_name: transformers
pipeline_tag: text-generation
---

# A model made with PanGu-Dialogue

A `{model.config.model_type}` decoder with {model.num_parameters():,} parameters.

```python
from pangu_dialogue import Chatbot

print(Chatbot.load("path/to/this/folder").reply(["你好"]))
```

It can state falsehoods and repeat what its training data says. That data's terms of use may apply to it.

## Lineage

Its training stages, oldest first:

```yaml
{yaml.safe_dump(lineage, allow_unicode=True, sort_keys=False)}```
"""
