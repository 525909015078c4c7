"""A model's lineage: the training stages and the data that produced it.

Model folders get shared, so the lineage gives each dataset's name and fingerprint but not its path. The paths are kept
in a hidden file next to the folder.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pangu_dialogue.data_pipeline.readers.inputs import Input, Selection
from pangu_dialogue.data_pipeline.records import EVERYDAY_CORPUS
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.folders import FolderKind, Manifest, beside
from pangu_dialogue.model.io.packaged import BUILTIN_FOLDER
from pangu_dialogue.model.tokenization.training import TOKENIZER_FOLDER

Stage = dict[str, Any]
_INPUT_KEYS = ("data", "valid")


def _from_version_1(manifest: Manifest) -> Manifest:
    """Version 1 stored each input's path and no name. Add the name, and keep the path."""
    for stage in manifest.get("lineage", ()):
        for entry in _data_entries([stage]):
            entry["name"] = Path(entry["path"]).name
        if "loss_turns" in stage:
            stage["began_in_version"] = 1
    return manifest


MODEL_FOLDER = FolderKind("model folder", TOKENIZER_FOLDER.manifest, migrations=[_from_version_1])


def _data_entries(lineage: Sequence[Stage]) -> list[dict[str, Any]]:
    return [entry for stage in lineage for key in _INPUT_KEYS for entry in stage.get(key, ())]


def read_lineage(place: str) -> list[Stage]:
    """The training stages behind a model, oldest first. Empty for one that was trained elsewhere.

    An input has a `path` only if the hidden file of paths is next to the folder, which it may not be after a copy.
    """
    lineage, paths = list((MODEL_FOLDER.read_manifest(Path(place)) or {}).get("lineage", [])), data_paths(Path(place))
    for entry in _data_entries(lineage):
        if entry["fingerprint"] in paths:
            entry["path"] = paths[entry["fingerprint"]]
    return list(map(_with_packaged_data, lineage)) if Path(place).resolve() == BUILTIN_FOLDER else lineage


def _with_packaged_data(stage: Stage) -> Stage:
    """Only the everyday corpus is installed as the builtin model trained on it. The rest goes under `other_data`."""
    installed = {
        key: [entry | {"path": str(EVERYDAY_CORPUS)} for entry in stage[key] if entry["name"] == EVERYDAY_CORPUS.name]
        for key in _INPUT_KEYS
    }
    return (
        stage | installed | {"other_data": [entry for entry in stage["data"] if entry["name"] != EVERYDAY_CORPUS.name]}
    )


def recorded_decoding(lineage: Sequence[Stage]) -> dict[str, Any] | None:
    """The default decoding options of the latest stage that set any. A finetuned model inherits its base model's."""
    return next((stage["decoding"] for stage in reversed(lineage) if stage.get("decoding")), None)


def recorded_selection(entry: Mapping[str, Any]) -> Selection:
    """Open one input of a stage. Raises CorpusError if it has moved or changed."""
    if "path" not in entry:
        raise CorpusError(f"{entry['name']}: the model folder does not say where it is.")
    selection = Selection(Input(Path(entry["path"])), entry["split"])
    # Changed data could contain dialogues that were held out, and its loss could not be compared with earlier ones.
    if not selection.matches(entry["fingerprint"]):
        raise CorpusError(f"{selection}: it has changed since the training.")
    return selection


def paths_in(lineage: Sequence[Stage]) -> dict[str, str]:
    return {entry["fingerprint"]: entry["path"] for entry in _data_entries(lineage) if "path" in entry}


def without_paths(lineage: Sequence[Stage]) -> list[Stage]:
    def shareable(key: str, value: Any) -> Any:
        if key in _INPUT_KEYS:
            return [{field: content for field, content in entry.items() if field != "path"} for entry in value]
        is_path = key in ("init_from", "converted_from") and value and value.startswith(("/", "~", "."))
        return folder_name(Path(value)) if is_path else value

    return [{key: shareable(key, value) for key, value in stage.items()} for stage in lineage]


def folder_name(folder: Path) -> str:
    """The name to show for a model folder. `runs/first/model` is called `first`."""
    return folder.parent.name if folder.name == "model" else folder.name


def _paths_file(folder: Path) -> tuple[FolderKind, Path]:
    file = beside(folder.resolve(), "data-paths.json")
    return FolderKind("list of data paths", file.name), file.parent


def data_paths(folder: Path) -> dict[str, str]:
    """The local path of each dataset that a model folder names, keyed by its fingerprint."""
    if not folder.resolve().name:  # The file system's root has no sibling.
        return {}
    kind, parent = _paths_file(folder)
    return dict((kind.read_manifest(parent) or {}).get("paths", {}))


def remember_data_paths(folder: Path, paths: Mapping[str, str]) -> None:
    if paths:
        kind, parent = _paths_file(folder)
        kind.write_manifest(parent, {"paths": data_paths(folder) | dict(paths)})
