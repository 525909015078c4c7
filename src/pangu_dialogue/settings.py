"""Typed settings from YAML, with one way to explain a wrong key or value."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_args

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from pangu_dialogue.errors import ConfigError, first_line


class Settings(BaseModel):
    """Immutable, and strict about unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any], place: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise cls.refusal(error, place) from None

    @classmethod
    def refusal(cls, error: ValidationError, place: str) -> ConfigError:
        return ConfigError(f"{place}: " + " ".join(map(cls._explain, error.errors())))

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        key = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = dotted_keys(cls)
            same_name = [other for other in known if other.rpartition(".")[2] == problem["loc"][-1]]
            if close := same_name or difflib.get_close_matches(key, known, n=1, cutoff=0.75):
                return f"unknown key {key}. Did you mean {close[0]}?"
            section = key.rpartition(".")[0]
            siblings = [other for other in known if other.rpartition(".")[0] == section]
            return f"unknown key {key}. Use one of {', '.join(siblings or known)}."
        if problem["type"] == "missing":
            return f"{key} is missing. Give it a value."
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "value_error":
            return f"{key}: {cause}." if key else f"{cause}."
        return f"{key} is {problem['input']!r:.80}. {cause}."


def dotted_keys(settings: type[BaseModel]) -> list[str]:
    """Every section and key of a settings class, such as train and train.max_steps."""
    keys = []
    for name, field in settings.model_fields.items():
        keys.append(name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                keys += [f"{name}.{inner}" for inner in dotted_keys(kind)]
    return keys


def dotted_values(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested sections into one dict, with keys such as train.max_steps."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= dotted_values(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}:{line}: not valid YAML ({error.problem}). Mend that line.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not readable as YAML ({first_line(error)}). Save it as UTF-8.") from None
    if values is None:
        return {}
    if not isinstance(values, dict):
        raise ConfigError(f"{path}: expected `key: value` lines, found a {type(values).__name__}.")
    return values


def apply_override(values: dict[str, Any], override: str) -> None:
    """Set one KEY=VALUE in place. The key is dotted, and the value is YAML."""
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise ConfigError(f"{override}: expected KEY=VALUE, with no space around the equals sign.")
    try:
        value = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise ConfigError(f"{override}: the value is not valid YAML. Put it in quotes if it is plain text.") from None
    *sections, name = key.split(".")
    for section in sections:
        if values.get(section) is None:
            values[section] = {}
        values = values[section]
        if not isinstance(values, dict):
            raise ConfigError(f"{override}: {section} has no keys inside it. Set {section} itself.")
    values[name] = value
