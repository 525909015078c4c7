"""What one chunk of a collective costs in each dimension that it passes through."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.simulator.astra_files import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    IMPLEMENTATION_KEYS,
    REDUCE_SCATTER,
    Dimension,
    System,
)

BYTES_PER_NS_OF_A_GIB_PER_S = 2**30 / 1e9
_OVER_ALL_DIMENSIONS = {"oneRing": "ring", "oneDirect": "direct"}


class Phase(NamedTuple):
    """A chunk's time in one dimension. It occupies the links for `wire_ns`, and leaves them free during `delay_ns`."""

    dimension: int
    delay_ns: float
    wire_ns: float


class _Step(NamedTuple):
    """A message that is sent `times` times in a row. With contention, `load` such messages share a rank's links."""

    times: float
    size: float
    distance: int
    load: float


def _steps(algorithm: str, collective: str, size: float, dimension: Dimension) -> Iterator[_Step]:
    """An all-gather's size is one rank's input, and the others' is the whole vector."""
    units, passes, is_ring = dimension.units, 1 + (collective == ALL_REDUCE), dimension.topology == "Ring"
    part, levels = size if collective == ALL_GATHER else size / units, math.ceil(math.log2(units))
    if algorithm == "ring":
        yield _Step(units * (units - 1) / 2 if collective == ALL_TO_ALL else passes * (units - 1), part, 1, 1)
    elif algorithm == "direct":
        load = {"Ring": units**2 // 4, "FullyConnected": 1, "Switch": units - 1}[dimension.topology]
        yield _Step(passes, part, units // 2, load)
    elif algorithm == "halvingDoubling":
        for distance in (2**level for level in range(levels)):
            yield _Step(passes, part * units / (2 * distance), distance, distance if is_ring else 1)
    else:  # A chunk is on one level of the tree at a time, so chunks on other levels do not hinder it.
        for distance in (2**level for level in range(levels)):
            yield _Step(2, size, distance, (distance if is_ring else 1) / levels)


def phase_cost(
    algorithm: str, collective: str, size: float, dimension: Dimension, endpoint_ns: float, *, contention: bool
) -> tuple[float, float]:
    """Returns the phase's `delay_ns` and `wire_ns`."""
    delay_ns, wire_ns = endpoint_ns, 0.0
    for step in _steps(algorithm, collective, size, dimension):
        hops = {"Ring": step.distance, "FullyConnected": 1, "Switch": 2}[dimension.topology]
        latency_ns = (
            hops * dimension.latency_ns + 2 * dimension.nic_ns + dimension.router_ns * (dimension.topology == "Switch")
        )
        alone_ns = step.size / (dimension.gib_per_s * dimension.usable_links * BYTES_PER_NS_OF_A_GIB_PER_S)
        memory_ns = dimension.hbm_scale * (
            dimension.hbm_ns + step.size / (dimension.hbm_gib_per_s * BYTES_PER_NS_OF_A_GIB_PER_S)
        )
        filled_ns = alone_ns * step.load * contention
        total_ns = max(latency_ns + max(alone_ns, filled_ns), memory_ns) + endpoint_ns
        delay_ns, wire_ns = delay_ns + step.times * (total_ns - filled_ns), wire_ns + step.times * filled_ns
    return delay_ns, wire_ns


def phases_of(
    collective: str,
    size: float,
    dimensions: Sequence[Dimension],
    involved: Sequence[int],
    system: System,
    *,
    contention: bool,
) -> list[Phase]:
    if not (involved := [index for index in involved if dimensions[index].units > 1]):
        return []
    algorithms = _algorithms(collective, len(dimensions), system)
    if flat := _OVER_ALL_DIMENSIONS.get(algorithms[0]):
        return [_flat_phase(flat, collective, size, dimensions, involved, system, contention)]
    route = [(index, collective) for index in (reversed(involved) if collective == ALL_GATHER else involved)]
    if collective == ALL_REDUCE and system.is_bandwidth_aware:
        *inner, outer = involved
        route = [
            *((index, REDUCE_SCATTER) for index in inner),
            (outer, ALL_REDUCE),
            *((index, ALL_GATHER) for index in inner[::-1]),
        ]
    phases = []
    for index, kind in route:
        cost = phase_cost(algorithms[index], kind, size, dimensions[index], system.endpoint_ns, contention=contention)
        phases.append(Phase(index, *cost))
        if algorithms[index] != "doubleBinaryTree":  # A tree can only all-reduce, so each of its phases does that.
            size *= {REDUCE_SCATTER: 1 / dimensions[index].units, ALL_GATHER: dimensions[index].units}.get(kind, 1)
    return phases


def _flat_phase(
    algorithm: str,
    collective: str,
    size: float,
    dimensions: Sequence[Dimension],
    involved: Sequence[int],
    system: System,
    contention: bool,
) -> Phase:
    """One group of all the ranks goes at the pace of the dimension that takes longest."""
    ranks, phases = math.prod(dimensions[index].units for index in involved), []
    for index in involved:
        dimension = dimensions[index]
        delay_ns, wire_ns = phase_cost(
            algorithm,
            collective,
            size if collective == ALL_GATHER else size * dimension.units / ranks,
            dimension,
            system.endpoint_ns,
            contention=contention,
        )
        if algorithm == "direct":
            phases.append(Phase(index, delay_ns, wire_ns * ranks / dimension.units))
        else:
            steps = (ranks - 1) / (dimension.units - 1) * (ranks / dimension.units if collective == ALL_TO_ALL else 1)
            phases.append(Phase(index, delay_ns * steps, wire_ns * steps))
    return max(phases, key=lambda phase: phase.delay_ns + phase.wire_ns)


def _algorithms(collective: str, dimensions: int, system: System) -> Sequence[str]:
    key, named = IMPLEMENTATION_KEYS[collective], system.algorithms.get(collective, ())
    is_flat = not _OVER_ALL_DIMENSIONS.keys().isdisjoint(named)
    if len(named) != 1 if is_flat else len(named) < dimensions:
        raise ConfigError(
            f"{system.place}: {key} names {len(named)} algorithms for {dimensions} dimensions. "
            "Give one for each, joined by _, or else oneRing or oneDirect alone."
        )
    unsupported = {"doubleBinaryTree": collective != ALL_REDUCE, "halvingDoubling": collective == ALL_TO_ALL}
    for algorithm in named[:dimensions]:
        if unsupported.get(algorithm):
            raise ConfigError(f"{system.place}: {key}: {algorithm} cannot do that collective. Use ring or direct.")
    return named
