"""What a model folder records of its origin.

A model folder gets shared, so it names its data and gives no path. The paths are in a hidden file beside the folder.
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
    """Version 1 has each input's path in place of its name. Those paths go on being used."""
    for stage in manifest.get("lineage", ()):
        for entry in _inputs_of([stage]):
            entry["name"] = Path(entry["path"]).name
        if "loss_turns" in stage:
            stage["began_in_version"] = 1
    return manifest


MODEL_FOLDER = FolderKind("model folder", TOKENIZER_FOLDER.manifest, migrations=[_from_version_1])


def _inputs_of(lineage: Sequence[Stage]) -> list[dict[str, Any]]:
    return [entry for stage in lineage for key in _INPUT_KEYS for entry in stage.get(key, ())]


def read_lineage(place: str) -> list[Stage]:
    """The training stages behind a model, oldest first. Empty for one that was trained elsewhere.

    An input has a `path` only where that is known, which it is not for a model folder that was copied alone.
    """
    lineage, paths = list((MODEL_FOLDER.read_manifest(Path(place)) or {}).get("lineage", [])), data_paths(Path(place))
    for entry in _inputs_of(lineage):
        if entry["fingerprint"] in paths:
            entry["path"] = paths[entry["fingerprint"]]
    return list(map(_with_packaged_data, lineage)) if Path(place).resolve() == BUILTIN_FOLDER else lineage


def _with_packaged_data(stage: Stage) -> Stage:
    """Only the everyday corpus is installed. The others are named apart, so that nothing looks for them."""
    installed = {
        key: [entry | {"path": str(EVERYDAY_CORPUS)} for entry in stage[key] if entry["name"] == EVERYDAY_CORPUS.name]
        for key in _INPUT_KEYS
    }
    return (
        stage | installed | {"other_data": [entry for entry in stage["data"] if entry["name"] != EVERYDAY_CORPUS.name]}
    )


def own_decoding(lineage: Sequence[Stage]) -> dict[str, Any] | None:
    """The default decoding that the latest stage to name one has set. A finetuned model thus keeps its base's."""
    return next((stage["decoding"] for stage in reversed(lineage) if stage.get("decoding")), None)


def recorded_selection(entry: Mapping[str, Any]) -> Selection:
    """An input of a stage, if it is still where it was and as it was."""
    if "path" not in entry:
        raise CorpusError(f"{entry['name']}: the model folder does not say where it is.")
    selection = Selection(Input(Path(entry["path"])), entry["split"])
    # Changed data might hold what was once held out, and its loss would not compare with the earlier one.
    if not selection.matches(entry["fingerprint"]):
        raise CorpusError(f"{selection}: it has changed since the training.")
    return selection


def paths_in(lineage: Sequence[Stage]) -> dict[str, str]:
    return {entry["fingerprint"]: entry["path"] for entry in _inputs_of(lineage) if "path" in entry}


def without_paths(lineage: Sequence[Stage]) -> list[Stage]:
    def shareable(key: str, value: Any) -> Any:
        if key in _INPUT_KEYS:
            return [{name: each for name, each in entry.items() if name != "path"} for entry in value]
        is_path = key in ("init_from", "converted_from") and value and value.startswith(("/", "~", "."))
        return folder_name(Path(value)) if is_path else value

    return [{key: shareable(key, value) for key, value in stage.items()} for stage in lineage]


def folder_name(folder: Path) -> str:
    """A run's model goes by the name of the run."""
    return folder.parent.name if folder.name == "model" else folder.name


def _paths_file(folder: Path) -> tuple[FolderKind, Path]:
    file = beside(folder.resolve(), "data-paths.json")
    return FolderKind("list of data paths", file.name), file.parent


def data_paths(folder: Path) -> dict[str, str]:
    """Where the data that a model folder names lies on this machine, by its fingerprint."""
    if not folder.resolve().name:  # The root has nothing beside it.
        return {}
    kind, parent = _paths_file(folder)
    return dict((kind.read_manifest(parent) or {}).get("paths", {}))


def remember_data_paths(folder: Path, paths: Mapping[str, str]) -> None:
    if paths:
        kind, parent = _paths_file(folder)
        kind.write_manifest(parent, {"paths": data_paths(folder) | dict(paths)})
