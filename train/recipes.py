"""From a recipe and its overrides to the config of each stage."""

import base64
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pangu_dialogue import configs
from pangu_dialogue.console import warn
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.settings import apply_override, dotted_values, read_yaml
from pangu_dialogue.train.config import RunConfig
from pangu_dialogue.train.migrations import REMOVED_KEYS

DEFAULT_RECIPE = "tiny"
PACKAGED_RECIPES = {path.stem: path for path in sorted(Path(configs.__file__).parent.glob("*.yaml"))}
_REQUIRED = "???"
_STAGE_NAME = re.compile(r"\w[\w.-]{0,63}")
# Each stage continues the previous stage's model, so these cannot differ between stages.
_SHARED_KEYS = (
    *("output_dir", "init_from", "stages", "tokenizer.path", "tokenizer.vocab_size"),
    *("model.layers", "model.width", "model.heads", "model.vocab_size", "model.starts_copying"),
)


def load_run_config(
    recipe: str = DEFAULT_RECIPE, overrides: Sequence[str] = (), *, needs_values: bool = True
) -> RunConfig:
    """Read a recipe and apply KEY=VALUE overrides. With `needs_values` false, a `???` may stay unset."""
    values = _read_recipe(_find_recipe(recipe, Path(), "--config"))
    # An override applies to every stage. Otherwise a stage's value would silently win over the command line.
    for override in overrides:
        for stage in _stages_in(values).values():
            _pop(stage, override.partition("=")[0])
    for override in overrides:
        apply_override(values, override)
    place = f"{recipe} and its overrides" if overrides else recipe
    _drop_removed_keys(values)
    _check_required_values(values, place, needs_values)
    config = RunConfig.parse(values, place)
    stage_configs(config, place)
    return config


def stage_configs(config: RunConfig, place: str = "The config") -> dict[str | None, RunConfig]:
    """The full config of each stage, by name. A run without stages is one stage named None."""
    stages: dict[str | None, RunConfig] = {} if config.stages else {None: config}
    init_from = config.init_from
    for name, changes in config.stages.items():
        if not _STAGE_NAME.fullmatch(name):
            raise ConfigError(f"{place}: the stage {name!r} names a folder. Use only letters, digits, - and _ in it.")
        for key in dotted_values(changes or {}):
            if key in _SHARED_KEYS or key.startswith("stages."):
                raise ConfigError(f"{place}: stage {name} sets {key}, which all stages share. Set it at the top.")
        folder = config.output_dir / "stages" / name
        chaining: dict[str, Any] = {"output_dir": folder, "init_from": init_from, "stages": {}}
        values = _merged(config.model_dump(mode="json"), changes or {}) | chaining
        stages[name], init_from = RunConfig.parse(values, f"{place}, stage {name}"), str(folder)
    first = next(iter(stages.values()))
    if first.lora.rank and not first.init_from:
        raise ConfigError(f"{place}: LoRA adapts a trained model, and the run starts from none. Set init_from.")
    return stages


def with_old_defaults(config: RunConfig, old_defaults: Mapping[str, Any]) -> RunConfig:
    """Give a resumed run the defaults of the release that began it, wherever the config has the present default."""
    values, today = config.model_dump(mode="json"), RunConfig(output_dir=config.output_dir).model_dump(mode="json")
    for key, old in old_defaults.items():
        if dotted_values(values)[key] == dotted_values(today)[key]:
            apply_override(values, f"{key}={json.dumps(old)}")
    return RunConfig.parse(values, str(config.output_dir))


def encode_config(config: RunConfig) -> str:
    """Encode as base64, because the launcher passes its arguments to the other hosts' shells without quoting."""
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


def _read_recipe(path: Path, derived_files: tuple[Path, ...] = ()) -> dict[str, Any]:
    if path.resolve() in derived_files:
        raise ConfigError(f"{path}: it is its own base. Remove a `base:` line.")
    values = read_yaml(path)
    if (base := values.pop("base", None)) is None:
        return _merged({}, values)
    base_path = _find_recipe(str(base), path.parent, f"{path}: base")
    return _merged(_read_recipe(base_path, (*derived_files, path.resolve())), values)


def _merged(values: Mapping[str, Any], changes: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Merge `changes` into `values`. Sections are copied, because YAML aliases can share one or nest it in itself.

    OmegaConf is not used, because it ignores a `???` that overrides a base recipe's value.
    """
    if depth > 4:
        raise ConfigError(f"The config nests too deeply, at the keys {', '.join(map(str, changes))}. Flatten it.")
    merged = dict(values)
    for key, change in changes.items():
        earlier = merged.get(key)
        is_section = isinstance(change, dict)
        merged[key] = _merged(earlier if isinstance(earlier, dict) else {}, change, depth + 1) if is_section else change
    return merged


def _check_required_values(values: dict[str, Any], place: str, needs_values: bool) -> None:
    """Each `???` must have been replaced, either at the top or in every stage."""
    given = dotted_values(values)
    for key in [key for key, value in given.items() if value == _REQUIRED]:
        stage_keys = [f"stages.{name}.{key}" for name in _stages_in(values)]
        missing = [name for name in stage_keys if name not in given] if any(map(given.get, stage_keys)) else [key]
        if missing and (needs_values or key == "init_from"):
            raise ConfigError(f"{place}: {missing[0]} has no value yet. Add {missing[0]}=… to the command.")
        apply_override(values, f"{key}=null")


def _drop_removed_keys(values: dict[str, Any]) -> None:
    for key, advice in REMOVED_KEYS.items():
        dropped = [_pop(section, key) for section in (values, *_stages_in(values).values())]
        # Under DeepSpeed's launcher, every rank reads the config.
        if any(value is not None for value in dropped) and os.environ.get("RANK", "0") == "0":
            warn(f"{key} is no longer a setting, and is ignored. {advice}")


def _stages_in(values: dict[str, Any]) -> dict[str, Any]:
    stages = values.get("stages")
    return stages if isinstance(stages, dict) else {}


def _pop(values: Any, dotted_key: str) -> Any:
    """Remove a key from settings that are not validated yet. Returns its value, or None if it is not there."""
    *sections, name = dotted_key.split(".")
    for section in sections:
        values = values.get(section) if isinstance(values, dict) else None
    return values.pop(name, None) if isinstance(values, dict) else None
