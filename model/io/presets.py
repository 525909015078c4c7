"""The decoding presets that are stored in a model folder, and the corpus that `ranked` retrieves from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pangu_dialogue.console import notice, warn
from pangu_dialogue.data_pipeline.readers.inputs import Selection
from pangu_dialogue.decoding import DEFAULT_PRESET, PRESETS, RANKED, DecodingOptions, stored_options
from pangu_dialogue.errors import ModelError
from pangu_dialogue.folders import FolderKind, Manifest, unused_path
from pangu_dialogue.model.io.lineage import data_paths, read_lineage, recorded_decoding, remember_data_paths

# Version 1 kept a copy of the corpus in the model folder, under this name.
_COPIED_CORPUS = "reply_bank.jsonl"
_VERSION_1_DEFAULTS = {
    "temperature": 0.0, "top_k": None, "top_p": 1.0, "num_beams": 1, "length_penalty": 1.0, "min_tokens": 1,
    "max_tokens": 64, "repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0,
    "no_repeat_ngram_size": None, "no_repeat_unit": "tokens", "no_repeat_scope": "context", "seed": None,
    "candidates": 1, "retrieved": 0, "likelihood_weight": 1.0, "consensus_weight": 0.0, "rating_weight": 0.0,
    "similarity_weight": 0.0, "grounding_weight": 0.0, "drop_repeats": False, "looked_up_facts": 2, "calculator": False,
}  # fmt: skip


def _from_version_1(manifest: Manifest) -> Manifest:
    """Version 1 omitted options that had their default value. Fill in the defaults of that time."""
    options = manifest.get("options")
    return manifest | {"options": _VERSION_1_DEFAULTS | options} if isinstance(options, dict) else manifest


RANKED_PRESET = FolderKind("ranked preset", "ranked.json", migrations=[_from_version_1])


def presets_of(place: str) -> dict[str, DecodingOptions]:
    """All presets, with `chat` and `ranked` replaced by the ones that the model folder stores."""
    path, presets = Path(place) / RANKED_PRESET.manifest, dict(PRESETS)
    if default := recorded_decoding(read_lineage(place)):
        presets[DEFAULT_PRESET] = stored_options(default, place)
    if path.exists():
        options = (RANKED_PRESET.read_manifest(path.parent) or {}).get("options")
        if not isinstance(options, dict):
            raise ModelError(f"{path}: it is damaged. Delete it, and run `eval tune` again.")
        presets[RANKED] = stored_options(options, path)
    return presets


def retrieval_corpus(place: str) -> Path | None:
    """The corpus that `eval tune` retrieved from, or None if there was none or it cannot be found."""
    folder = Path(place)
    corpus_entry = (RANKED_PRESET.read_manifest(folder) or {}).get("retrieves_from")
    if not corpus_entry:
        return folder / _COPIED_CORPUS if (folder / _COPIED_CORPUS).exists() else None
    path = data_paths(folder).get(corpus_entry["fingerprint"])
    if path and Path(path).exists():
        return Path(path)
    warn(
        f"{place}: its ranked preset retrieves from {corpus_entry['name']}, which was not found, so it only generates. "
        "Name that corpus with --retrieve-from."
    )
    return None


def save_preset(folder: Path, options: DecodingOptions, corpus: Selection | None, report: Mapping[str, Any]) -> None:
    """Store the `ranked` preset. The corpus is only named, because a copy would be shared along with the model."""
    corpus_entry = corpus and {"name": corpus.input.name, "fingerprint": corpus.fingerprint}
    path, copy = corpus and corpus.input.path.resolve(), folder.resolve() / _COPIED_CORPUS
    if copy.exists():  # It may be the only copy, so it is moved and not deleted.
        moved = copy.rename(unused_path(copy.parent.with_name(f"{copy.parent.name}-{_COPIED_CORPUS}")))
        notice(f"The corpus that was in the model folder is in {moved}")
        path = moved if path == copy else path
    RANKED_PRESET.write_manifest(folder, {**report, "retrieves_from": corpus_entry, "options": options.model_dump()})
    remember_data_paths(folder, {corpus_entry["fingerprint"]: str(path)} if corpus_entry else {})
