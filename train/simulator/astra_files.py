"""ASTRA-sim 1.0's network, system and workload files. Times are in nanoseconds, and bandwidths in GiB/s."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from charset_normalizer.utils import identify_sig_or_bom
from pydantic import Field

from pangu_dialogue.errors import ConfigError, first_line
from pangu_dialogue.settings import Settings

ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL = "ALLREDUCE", "ALLGATHER", "REDUCESCATTER", "ALLTOALL"
IMPLEMENTATION_KEYS = {
    ALL_REDUCE: "all-reduce-implementation",
    ALL_GATHER: "all-gather-implementation",
    REDUCE_SCATTER: "reduce-scatter-implementation",
    ALL_TO_ALL: "all-to-all-implementation",
}
ALGORITHMS = ("ring", "direct", "halvingDoubling", "doubleBinaryTree", "oneRing", "oneDirect")
POLICIES = ("MICRO", "DATA", "MODEL", "HYBRID_DATA_MODEL", "HYBRID_MODEL_DATA", "HYBRID_TRANSFORMER")
CORRECTIONS, MAX_GPUS = "per-collective", 16_384
_MAX_BYTES, _MAX_DIMENSIONS, _MAX_SPLITS, _LARGEST = 2**22, 10, 1024, 10**18
_UNUSED_NETWORK_KEYS = ("topology-name", "dimension-type", "dimensions-count", CORRECTIONS)
# ASTRA-sim keys that do not affect timing, and keys of which only these values are modelled.
_UNUSED_SYSTEM_KEYS = ("boost-mode", "seprate-log")
_FIXED_SYSTEM_KEYS = {"intra-dimension-scheduling": ("FIFO",), "inter-dimension-scheduling": ("baseline", "ascending")}


class Dimension(Settings):
    topology: Literal["Ring", "FullyConnected", "Switch"] = Field(alias="topologies-per-dim")
    units: int = Field(alias="units-count", ge=1, le=2**20)
    links: int = Field(alias="links-count", ge=1, le=2**20)
    latency_ns: float = Field(alias="link-latency", ge=0, le=1e12)
    gib_per_s: float = Field(alias="link-bandwidth", ge=1e-9, le=1e12)
    nic_ns: float = Field(default=0, alias="nic-latency", ge=0, le=1e12)
    router_ns: float = Field(default=0, alias="router-latency", ge=0, le=1e12)
    hbm_ns: float = Field(default=0, alias="hbm-latency", ge=0, le=1e12)
    hbm_gib_per_s: float = Field(default=1e12, alias="hbm-bandwidth", ge=1e-9, le=1e12)
    hbm_scale: float = Field(default=0, alias="hbm-scale", ge=0, le=1e12)

    @property
    def usable_links(self) -> int:
        """How many links one message can use."""
        if self.topology == "Ring":
            return max(1, self.links - self.links % 2)
        return self.links // max(1, self.units - 1) if self.topology == "FullyConnected" else self.links


@dataclass(frozen=True)
class Network:
    """`corrected` has, for each calibrated collective, the dimensions with its measured latency and bandwidth."""

    dimensions: tuple[Dimension, ...]
    corrected: Mapping[str, tuple[Dimension, ...]] = field(default_factory=dict)

    def changed(self, change: Callable[[tuple[Dimension, ...]], tuple[Dimension, ...]]) -> "Network":
        corrected = {collective: change(dimensions) for collective, dimensions in self.corrected.items()}
        return replace(self, dimensions=change(self.dimensions), corrected=corrected)


@dataclass(frozen=True)
class System:
    algorithms: Mapping[str, tuple[str, ...]]
    is_lifo: bool = True
    endpoint_ns: float = 0.0
    active_chunks: int = 1
    splits: int = 1
    is_bandwidth_aware: bool = False
    place: str = "The system"


class Work(NamedTuple):
    compute_ns: float
    collective: str | None
    size_bytes: float


class Layer(NamedTuple):
    name: str
    forward: Work
    input_gradient: Work
    weight_gradient: Work
    update_ns: float


class Workload(NamedTuple):
    policy: str
    layers: list[Layer]
    model_group: int = 1


def read_small_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ConfigError(f"{path}: it is over the limit of {_MAX_BYTES // 2**20} MiB. Check the path.")
        return data.decode(identify_sig_or_bom(data)[0] or "utf-8").removeprefix("\ufeff")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ConfigError(f"{path}: it is not UTF-8 text. Save it as that.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_small_text(path))
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid JSON ({first_line(error)}). Mend it.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path}: expected a JSON object, found a {type(values).__name__}. Check the path.")
    return values


def read_network(path: Path) -> Network:
    values = read_json_object(path)
    count, corrections = values.get("dimensions-count"), values.get(CORRECTIONS, {})
    if type(count) is not int or not 1 <= count <= _MAX_DIMENSIONS:
        raise ConfigError(f"{path}: dimensions-count is {count!r:.40}. Give a number from 1 to {_MAX_DIMENSIONS}.")
    if not isinstance(corrections, dict) or not all(
        name in IMPLEMENTATION_KEYS
        and isinstance(figures, dict)
        and figures.keys() <= {"link-latency", "link-bandwidth"}
        for name, figures in corrections.items()
    ):
        raise ConfigError(f"{path}: {CORRECTIONS} should map collectives to a link-latency and a link-bandwidth.")
    lists = {key: value for key, value in values.items() if key not in _UNUSED_NETWORK_KEYS}
    corrected = {name: _dimensions(lists | figures, count, path) for name, figures in corrections.items()}
    return Network(_dimensions(lists, count, path), corrected)


def _dimensions(lists: Mapping[str, Any], count: int, path: Path) -> tuple[Dimension, ...]:
    known = [str(info.alias) for info in Dimension.model_fields.values()]
    for key, entries in lists.items():
        if key not in known:
            raise ConfigError(f"{path}: unknown key {key!r:.60}. Use one of {', '.join(known)}.")
        if not isinstance(entries, list) or len(entries) != count:
            raise ConfigError(
                f"{path}: {key} is {entries!r:.60}. Give a list with an entry for each of {count} dimensions."
            )
    dimensions = []
    for at in range(count):
        place = f"{path}, dimension {at}"
        dimensions.append(dimension := Dimension.parse({key: entries[at] for key, entries in lists.items()}, place))
        if not dimension.usable_links:
            raise ConfigError(
                f"{place}: {dimension.units} fully connected units need {dimension.units - 1} links. Raise links-count."
            )
    return tuple(dimensions)


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    numbered = enumerate(read_small_text(path).splitlines(), start=1)
    return ((f"{path}:{at}", line.strip()) for at, line in numbered if line.strip())


def _number(
    text: str, place: str, name: str, minimum: float = 0, maximum: float = _LARGEST, *, whole: bool = False
) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not minimum <= number <= maximum or (whole and number % 1):
        raise ConfigError(
            f"{place}: {name} is {text!r:.40}. Give a {'whole ' * whole}number from {minimum:g} to {maximum:g}."
        )
    return number


def _one_of(text: str, choices: tuple[str, ...], place: str, name: str) -> str:
    if text not in choices:
        raise ConfigError(f"{place}: the {name} {text:.60} is not supported. Use one of {', '.join(choices)}.")
    return text


def read_system(path: Path) -> System:
    algorithms, settings = dict[str, tuple[str, ...]](), dict[str, Any]()
    collective_of = {key: collective for collective, key in IMPLEMENTATION_KEYS.items()}
    for place, line in _lines(path):
        key, _, value = (part.strip() for part in line.partition(":"))
        if key in collective_of:
            algorithms[collective_of[key]] = tuple(
                _one_of(name, ALGORITHMS, place, "algorithm") for name in value.split("_")
            )
        elif key == "scheduling-policy":
            settings["is_lifo"] = _one_of(value, ("LIFO", "FIFO"), place, key) == "LIFO"
        elif key == "collective-optimization":
            settings["is_bandwidth_aware"] = _one_of(value, ("baseline", "localBWAware"), place, key) != "baseline"
        elif key == "endpoint-delay":
            settings["endpoint_ns"] = _number(value, place, key)
        elif key == "active-chunks-per-dimension":
            settings["active_chunks"] = int(_number(value, place, key, 1, whole=True))
        elif key == "preferred-dataset-splits":
            settings["splits"] = int(_number(value, place, key, 1, _MAX_SPLITS, whole=True))
        elif key in _FIXED_SYSTEM_KEYS:
            _one_of(value, _FIXED_SYSTEM_KEYS[key], place, key)
        elif key not in _UNUSED_SYSTEM_KEYS:
            raise ConfigError(
                f"{place}: the key {key!r:.60} is not supported. Remove it; docs/simulator.md lists the keys."
            )
    if not algorithms:
        raise ConfigError(f"{path}: it names no algorithm. Add a line such as `all-reduce-implementation: ring`.")
    return System(algorithms, place=str(path), **settings)


def read_workload(path: Path) -> Workload:
    if len(lines := list(_lines(path))) < 3:
        raise ConfigError(f"{path}: expected a policy, a number of layers and a line for each layer. Check the file.")
    (place, header), (count_place, count), *rows = lines
    policy, *rest = header.replace(":", " ").split() or [header]
    _one_of(policy, POLICIES, place, "policy")
    group = 1.0
    if policy == "HYBRID_TRANSFORMER":
        if len(rest) != 2 or rest[0] != "model_parallel_NPU_group":
            raise ConfigError(f"{place}: this policy needs its group. Add `model_parallel_NPU_group: N` after it.")
        group = _number(rest[1], place, rest[0], 1, whole=True)
    # As in ASTRA-sim, any lines beyond the count are left unread.
    if (layers := int(_number(count, count_place, "the number of layers", 1, whole=True))) > len(rows):
        raise ConfigError(f"{count_place}: it promises {layers} layers, and {len(rows)} follow. Mend the count.")
    return Workload(policy, [_layer(*row) for row in rows[:layers]], int(group))


def _layer(place: str, line: str) -> Layer:
    if len(fields := line.split()) != 12:
        raise ConfigError(
            f"{place}: expected 12 fields, found {len(fields)}. "
            "Give a name, -1, three times a compute time, a collective and its bytes, and an update time."
        )

    def work(compute: str, collective: str, size: str) -> Work:
        _one_of(collective, ("NONE", *IMPLEMENTATION_KEYS), place, "collective")
        named = None if collective == "NONE" else collective
        return Work(_number(compute, place, "a compute time"), named, _number(size, place, "a size"))

    update_ns = _number(fields[11], place, "the update time")
    return Layer(fields[0], work(*fields[2:5]), work(*fields[5:8]), work(*fields[8:11]), update_ns)
