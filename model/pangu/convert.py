"""Import a PanGu-α checkpoint in the layout of the Hugging Face port or of Megatron."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import save_torch_state_dict
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from pangu_dialogue.console import notice
from pangu_dialogue.errors import ModelError, first_line
from pangu_dialogue.model.io.folder import check_vocabulary_fits, complete_model_folder, writing_weights
from pangu_dialogue.model.io.lineage import MODEL_FOLDER
from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.pangu.weight_files import Placeholder, read_weight_file
from pangu_dialogue.model.tokenization.alpha_tokenizer import PanguAlphaTokenizer
from pangu_dialogue.model.tokenization.chat_format import ChatFormat

_WORD_EMBEDDINGS = "transformer.wte.weight"
_POSITION_EMBEDDINGS = "transformer.wpe.weight"
_LM_HEAD = "lm_head.weight"
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin", "mp_rank_*/*.pt", "iter_*/mp_rank_*/*.pt")
_HEADS_BY_WIDTH = {1024: 16, 2560: 32}
_PUBLISHED_VOCAB, _PADDED_VOCAB = 40_000, 40_064
_MAX_SHARD_SIZE = "1GB"
_MEGATRON_NAMES = {
    "embedding.word_embeddings": "transformer.wte",
    "embedding.position_embeddings": "transformer.wpe",
    "topQueryEmbedding.top_query_embeddings": "transformer.wqe",
    "task_embedding.top_query_embeddings": "transformer.wqe",
    "transformer.layers.": "transformer.h.",
    "final_layernorm": "ln_f",
    "input_layernorm": "ln_1",
    "post_attention_layernorm": "ln_2",
    "attention.query.": "attn.q_proj.",
    "attention.key.": "attn.k_proj.",
    "attention.value.": "attn.v_proj.",
    "attention.dense.": "attn.c_proj.",
    "dense_h_to_4h": "c_fc",
    "dense_4h_to_h": "c_proj",
}


class _Checkpoint(NamedTuple):
    """Tensors under PanguAlphaForCausalLM's names, and the number of heads if the checkpoint states it."""

    tensors: dict[str, Tensor]
    heads: int | None


def convert_checkpoint(
    checkpoint: Path, out: Path, *, vocab: Path | None = None, heads: int | None = None, overwrite: bool = False
) -> int:
    """Write a model folder in the checkpoint's own precision, and return its number of parameters."""
    MODEL_FOLDER.check_replaceable(out, [checkpoint], overwrite=overwrite)
    tokenizer = _load_vocab(vocab) if vocab else None
    tensors, stated_heads = _read_checkpoint(checkpoint)
    _drop_unused_tensors(tensors, checkpoint)
    with torch.device("meta"):
        meta_model = PanguAlphaForCausalLM(_infer_config(tensors, heads or stated_heads, checkpoint))
    _check_tensors(tensors, meta_model, checkpoint)
    chat_format = None
    if tokenizer:
        check_vocabulary_fits(meta_model, tokenizer, str(vocab))
        chat_format = ChatFormat(tokenizer, meta_model.config.max_position_embeddings)
        meta_model.config.update({"pad_token_id": tokenizer.pad_token_id, "eos_token_id": chat_format.end_id})
    with MODEL_FOLDER.create(out, [checkpoint], overwrite=overwrite) as staging, writing_weights():
        _write_weights(tensors, staging)
        meta_model.config.save_pretrained(staging)
        complete_model_folder(staging, meta_model, chat_format, [{"converted_from": checkpoint.resolve().name}])
    return int(meta_model.num_parameters())


def _load_vocab(path: Path) -> PanguAlphaTokenizer:
    try:
        return PanguAlphaTokenizer(str(path))
    except (OSError, RuntimeError, ValueError) as error:
        raise ModelError(
            f"--vocab {path}: it does not load ({first_line(error)}). Give PanGu-α's vocab.model."
        ) from None


def _weight_files(checkpoint: Path) -> list[Path]:
    if checkpoint.is_file():
        return [checkpoint]
    files = next(filter(None, (sorted(checkpoint.glob(pattern)) for pattern in _WEIGHT_FILES)), None)
    if not files:
        raise ModelError(
            f"{checkpoint}: there is no checkpoint here. Give its weight file, or the folder that holds it."
        )
    if files[0].suffix == ".pt" and len(files) > 1:
        raise ModelError(
            f"{checkpoint}: it holds {len(files)} Megatron files. Name the one to convert; "
            "a checkpoint that is split over model-parallel ranks must be merged first."
        )
    return files


def _flatten(value: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield prefix.removesuffix("."), value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _flatten(inner, f"{prefix}{key}.")


def _read_checkpoint(checkpoint: Path) -> _Checkpoint:
    files = _weight_files(checkpoint)
    contents = [read_weight_file(path) for path in files]
    model = contents[0].get("model") if isinstance(contents[0], Mapping) else None
    if isinstance(model, Mapping) and "language_model" in model:
        return _from_megatron(model["language_model"], contents[0].get("args"))
    return _Checkpoint(
        dict(pair for content in contents for pair in _flatten(content)), _heads_in_config(files[0].parent)
    )


def _from_megatron(language_model: Any, arguments: Any) -> _Checkpoint:
    tensors = dict(_flatten(language_model))
    blocks = {match[1] for name in tensors if (match := re.match(r"transformer\.layers\.(\d+)\.", name))}
    renames = _MEGATRON_NAMES | {"topQueryLayer": f"h.{len(blocks)}"}
    pattern = re.compile("|".join(map(re.escape, renames)))
    settings = arguments.state if isinstance(arguments, Placeholder) else arguments
    return _Checkpoint(
        {pattern.sub(lambda match: renames[match[0]], name): tensor for name, tensor in tensors.items()},
        settings.get("num_attention_heads") if isinstance(settings, Mapping) else None,
    )


def _heads_in_config(folder: Path) -> int | None:
    path = folder / "config.json"
    try:
        config = dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ModelError(f"{path}: it does not load ({first_line(error)}). Download it again.") from None
    if config.get("model_type", "pangu") not in ("gpt_pangu", "pangu"):
        raise ModelError(f"{path}: this is a {config['model_type']} model, not a PanGu-α port. It needs no converting.")
    return config.get("num_heads")


def _drop_unused_tensors(tensors: dict[str, Tensor], checkpoint: Path) -> None:
    """Remove the port's causal masks and tied LM head, and the rows that Megatron pads the word embeddings with."""
    for name in [name for name in tensors if name.endswith(("attn.bias", "attn.masked_bias"))]:
        del tensors[name]
    if any(name not in tensors or tensors[name].ndim != 2 for name in (_WORD_EMBEDDINGS, _POSITION_EMBEDDINGS)):
        raise ModelError(f"{checkpoint}: it lacks a word or a position table. Give a PanGu-α checkpoint.")
    head = tensors.pop(_LM_HEAD, None)
    if head is not None and not torch.equal(head, tensors[_WORD_EMBEDDINGS]):
        raise ModelError(
            f"{checkpoint}: {_LM_HEAD} differs from the word table, but PanGu-α ties them. Give the original."
        )
    if len(tensors[_WORD_EMBEDDINGS]) == _PADDED_VOCAB:
        tensors[_WORD_EMBEDDINGS] = tensors[_WORD_EMBEDDINGS][:_PUBLISHED_VOCAB]


def _infer_config(tensors: Mapping[str, Tensor], heads: int | None, checkpoint: Path) -> PanguAlphaConfig:
    vocab_size, width = tensors[_WORD_EMBEDDINGS].shape
    heads = heads or _HEADS_BY_WIDTH.get(width)
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise ModelError(f"{checkpoint}: its width of {width} needs a number of heads that divides it. Pass --heads.")
    blocks = {match[1] for name in tensors if (match := re.match(r"transformer\.h\.(\d+)\.", name))}
    config: PanguAlphaConfig = PanguAlphaConfig.from_dict(
        {
            "architectures": [PanguAlphaForCausalLM.__name__],
            "dtype": tensors[_WORD_EMBEDDINGS].dtype,
            "vocab_size": vocab_size,
            "hidden_size": width,
            "max_position_embeddings": len(tensors[_POSITION_EMBEDDINGS]),
            "num_hidden_layers": max(1, len(blocks)),
            "num_attention_heads": heads,
        }
    )
    return config


def _check_tensors(tensors: Mapping[str, Tensor], meta_model: PanguAlphaForCausalLM, checkpoint: Path) -> None:
    shapes = {name: tensor.shape for name, tensor in meta_model.state_dict().items() if name != _LM_HEAD}
    mismatches = {
        "is missing": shapes.keys() - tensors.keys(),
        "has no place in PanGu-α": tensors.keys() - shapes.keys(),
        "has the wrong shape": {name for name in shapes.keys() & tensors.keys() if tensors[name].shape != shapes[name]},
    }
    for mismatch, names in mismatches.items():
        if names:
            raise ModelError(
                f"{checkpoint}: the tensor {min(names)} {mismatch} ({len(names)} in all). "
                "Give the unchanged checkpoint."
            )


def _write_weights(tensors: Mapping[str, Tensor], folder: Path) -> None:
    notice("Writing the weights")
    # The library refuses a view of a larger storage, such as the unpadded word embeddings. DLPack gives each view a
    # storage of its exact size, without copying. A tensor with two names is copied, or one name would be dropped.
    name_at = {tensor.data_ptr(): name for name, tensor in tensors.items()}
    standalone = {
        name: from_dlpack(tensor.detach().contiguous()) if name_at[tensor.data_ptr()] == name else tensor.clone()
        for name, tensor in tensors.items()
    }
    save_torch_state_dict(standalone, folder, max_shard_size=_MAX_SHARD_SIZE)
