"""From a recipe and its overrides to the config of each stage."""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pangu_dialogue import configs
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.settings import apply_override, dotted_values, read_yaml
from pangu_dialogue.train.config import RunConfig

DEFAULT_RECIPE = "tiny"
PACKAGED_RECIPES = {path.stem: path for path in sorted(Path(configs.__file__).parent.glob("*.yaml"))}
_TO_BE_GIVEN = "???"
_STAGE_NAME = re.compile(r"\w[\w.-]{0,63}")
# The stages hand one model on, so these cannot differ between them.
_SHARED_KEYS = (
    *("output_dir", "init_from", "stages", "tokenizer.path", "tokenizer.vocab_size"),
    *("model.layers", "model.width", "model.heads", "model.vocab_size", "model.starts_copying"),
)


def load_run_config(
    recipe: str = DEFAULT_RECIPE, overrides: Sequence[str] = (), *, needs_values: bool = True
) -> RunConfig:
    """Without `needs_values`, what a recipe leaves to its user may stay open."""
    values = _read_recipe(_find_recipe(recipe, Path(), "--config"))
    for override in overrides:
        _drop_from_stages(values, override.partition("=")[0])
    for override in overrides:
        apply_override(values, override)
    place = f"{recipe} and its overrides" if overrides else recipe
    _check_all_given(values, place, needs_values)
    config = RunConfig.parse(values, place)
    stage_configs(config, place)
    return config


def stage_configs(config: RunConfig, place: str = "The config") -> dict[str | None, RunConfig]:
    """By name. Each stage is a run of its own that starts from the one before. A plain run is one nameless stage."""
    stages: dict[str | None, RunConfig] = {} if config.stages else {None: config}
    init_from = config.init_from
    for name, changes in config.stages.items():
        if not _STAGE_NAME.fullmatch(name):
            raise ConfigError(f"{place}: the stage {name!r} names a folder. Use only letters, digits, - and _ in it.")
        for key in dotted_values(changes or {}):
            if key in _SHARED_KEYS or key.startswith("stages."):
                raise ConfigError(f"{place}: stage {name} sets {key}, which all stages share. Set it at the top.")
        folder = config.output_dir / "stages" / name
        own: dict[str, Any] = {"output_dir": folder, "init_from": init_from, "stages": {}}
        values = _merged(config.model_dump(mode="json"), changes or {}) | own
        stages[name], init_from = RunConfig.parse(values, f"{place}, stage {name}"), str(folder)
    first = next(iter(stages.values()))
    if first.lora.rank and not first.init_from:
        raise ConfigError(f"{place}: LoRA adapts a trained model, and the run starts from none. Set init_from.")
    return stages


def with_old_defaults(config: RunConfig, old_defaults: Mapping[str, Any]) -> RunConfig:
    """Each of these keys that has today's default gets the old one."""
    values, today = config.model_dump(mode="json"), RunConfig(output_dir=config.output_dir).model_dump(mode="json")
    for key, old in old_defaults.items():
        if dotted_values(values)[key] == dotted_values(today)[key]:
            apply_override(values, f"{key}={json.dumps(old)}")
    return RunConfig.parse(values, str(config.output_dir))


def encode_config(config: RunConfig) -> str:
    """As plain letters, because the launcher hands its arguments to the other hosts' shells without quoting them."""
    return base64.urlsafe_b64encode(json.dumps(config.model_dump(mode="json")).encode()).decode()


def decode_config(encoded: str) -> RunConfig:
    return RunConfig.parse(json.loads(base64.urlsafe_b64decode(encoded)), "--encoded-config")


def _find_recipe(recipe: str, folder: Path, place: str) -> Path:
    if (folder / recipe).is_file():
        return folder / recipe
    if recipe.lower() in PACKAGED_RECIPES:
        return PACKAGED_RECIPES[recipe.lower()]
    raise ConfigError(
        f"{place} {recipe}: no such file or recipe. The packaged recipes are: {', '.join(PACKAGED_RECIPES)}."
    )


def _read_recipe(path: Path, built_on_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in built_on_by:
        raise ConfigError(f"{path}: it is its own base. Remove a `base:` line.")
    values = read_yaml(path)
    if (base := values.pop("base", None)) is None:
        return _merged({}, values)
    base_path = _find_recipe(str(base), path.parent, f"{path}: base")
    return _merged(_read_recipe(base_path, (*built_on_by, path.resolve())), values)


def _merged(values: Mapping[str, Any], changes: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Sections are copied, since YAML's aliases can share one between stages, or nest one in itself."""
    if depth > 4:
        raise ConfigError(f"The config nests too deeply, at the keys {', '.join(map(str, changes))}. Flatten it.")
    merged = dict(values)
    for key, change in changes.items():
        earlier = merged.get(key)
        is_section = isinstance(change, dict)
        merged[key] = _merged(earlier if isinstance(earlier, dict) else {}, change, depth + 1) if is_section else change
    return merged


def _check_all_given(values: dict[str, Any], place: str, needs_values: bool) -> None:
    stages = values["stages"] if isinstance(values.get("stages"), dict) else {}
    given = dotted_values(values)
    for key in [key for key, value in given.items() if value == _TO_BE_GIVEN]:
        own_keys = [f"stages.{name}.{key}" for name in stages]
        missing = [own for own in own_keys if own not in given] if any(map(given.get, own_keys)) else [key]
        if missing and (needs_values or key == "init_from"):
            raise ConfigError(f"{place}: {missing[0]} has no value yet. Add {missing[0]}=… to the command.")
        apply_override(values, f"{key}=null")


def _drop_from_stages(values: dict[str, Any], key: str) -> None:
    """An override holds for every stage. Otherwise a stage's own value would silently win over the command line."""
    *sections, name = key.split(".")
    for stage in values["stages"].values() if isinstance(values.get("stages"), dict) else ():
        for section in sections:
            stage = stage.get(section) if isinstance(stage, dict) else None
        if isinstance(stage, dict):
            stage.pop(name, None)
