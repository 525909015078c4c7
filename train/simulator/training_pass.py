"""Simulate one pass of a workload. The layers compute in turn, overlapping with the collectives already started."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.simulator.astra_files import Dimension, Network, System, Work, Workload
from pangu_dialogue.train.simulator.costs import phases_of
from pangu_dialogue.train.simulator.fabric import Fabric, Transfer

_MAX_CHUNKS = 1_000_000


def simulate(network: Network, system: System, workload: Workload, *, contention: bool = True) -> dict[str, Any]:
    if (chunks := 3 * len(workload.layers) * system.splits) > _MAX_CHUNKS:
        raise ConfigError(f"{system.place}: {chunks:,} chunks are over the limit of {_MAX_CHUNKS:,}. Use fewer splits.")
    model_dimensions = {"MODEL": len(network.dimensions), "HYBRID_DATA_MODEL": 1}.get(workload.policy, 0)
    if workload.policy == "HYBRID_TRANSFORMER":
        network, system, model_dimensions = _split_at(workload.model_group, network, system)
    all_dimensions = range(len(network.dimensions))
    model, data = all_dimensions[:model_dimensions], all_dimensions[model_dimensions:]
    if workload.policy == "HYBRID_MODEL_DATA":
        model, data = all_dimensions[1:], all_dimensions[:1]
    with ProgressBar("Simulating", None, "computations") as progress:
        run = _Pass(network, system, workload, contention, progress.advance)
        run.micro(data) if workload.policy == "MICRO" else run.train(model, data)
    layers: list[dict[str, Any]] = [
        {
            "name": layer.name,
            "total_us": (busy + idle) / 1000,
            "compute_us": busy / 1000,
            "exposed_comm_us": idle / 1000,
        }
        for layer, busy, idle in zip(workload.layers, run.compute_ns, run.exposed_ns, strict=True)
    ]
    totals = {key: sum(layer[key] for layer in layers) for key in ("total_us", "compute_us", "exposed_comm_us")}
    ranks = math.prod(dimension.units for dimension in network.dimensions)
    return {**totals, "ranks": ranks, "contention": contention, "layers": layers}


class _Pass:
    def __init__(
        self, network: Network, system: System, workload: Workload, contention: bool, on_compute: Callable[[], None]
    ) -> None:
        self._network, self._system, self._workload, self._on_compute = network, system, workload, on_compute
        self._phases_of = partial(phases_of, system=system, contention=contention)
        self._fabric = Fabric(len(network.dimensions), system.active_chunks, is_lifo=system.is_lifo)
        self.compute_ns, self.exposed_ns = ([0.0] * len(workload.layers) for _ in range(2))

    def micro(self, data: Sequence[int]) -> None:
        for at, layer in enumerate(self._workload.layers):
            self._wait(at, self._start(layer.weight_gradient, data))

    def train(self, model: Sequence[int], data: Sequence[int]) -> None:
        layers, policy, gradients = self._workload.layers, self._workload.policy, {}
        for at, layer in enumerate(layers):
            self._compute(at, layer.forward)
            self._wait(at, self._start(layer.forward, model))
        for at, layer in reversed(list(enumerate(layers))):
            inputs = None
            if policy != "DATA":
                self._compute(at, layer.input_gradient)
                inputs = self._start(layer.input_gradient, model if at else ())
            self._compute(at, layer.weight_gradient)
            gradients[at] = self._start(layer.weight_gradient, data)
            self._wait(at, inputs)
            if policy == "DATA" and at:
                self._compute(at, layer.input_gradient)
        for at in range(len(layers)):
            self._wait(at, gradients[at])

    def _compute(self, layer: int, work: Work) -> None:
        self.compute_ns[layer] += work.compute_ns
        self._fabric.run_until(self._fabric.now_ns + work.compute_ns)
        self._on_compute()

    def _start(self, work: Work, involved: Sequence[int]) -> Transfer | None:
        if not (work.collective and work.size_bytes):
            return None
        dimensions = self._network.corrected.get(work.collective, self._network.dimensions)
        phases = self._phases_of(work.collective, work.size_bytes / self._system.splits, dimensions, involved)
        return self._fabric.start(phases, self._system.splits) if phases else None

    def _wait(self, layer: int, transfer: Transfer | None) -> None:
        if transfer:
            before_ns = self._fabric.now_ns
            self._fabric.finish(transfer)
            self._fabric.run_until(transfer.finished_ns + self._workload.layers[layer].update_ns)
            self.exposed_ns[layer] += self._fabric.now_ns - before_ns


def _split_at(group: int, network: Network, system: System) -> tuple[Network, System, int]:
    """Also returns how many dimensions the model-parallel group spans. One that it fills partly is split in two."""
    inside = 1
    for at, dimension in enumerate(network.dimensions):
        if inside == group:
            return network, system, at
        if group % inside == 0 and dimension.units > (units := group // inside) and dimension.units % units == 0:
            algorithms = {
                name: named if named[0].startswith("one") else (*named[: at + 1], *named[at:])
                for name, named in system.algorithms.items()
            }
            return network.changed(partial(_split_dimension, at, units)), replace(system, algorithms=algorithms), at + 1
        inside *= dimension.units
    if inside != group:
        sizes = " × ".join(str(dimension.units) for dimension in network.dimensions)
        raise ConfigError(f"model_parallel_NPU_group {group} does not divide a network of {sizes}. Change one of them.")
    return network, system, len(network.dimensions)


def _split_dimension(at: int, units: int, dimensions: tuple[Dimension, ...]) -> tuple[Dimension, ...]:
    halves = (resized(dimensions[at], size) for size in (units, dimensions[at].units // units))
    return (*dimensions[:at], *halves, *dimensions[at + 1 :])


def resized(dimension: Dimension, units: int) -> Dimension:
    """Fully connected units keep the links that they have to each peer."""
    links = dimension.usable_links * max(1, units - 1) if dimension.topology == "FullyConnected" else dimension.links
    return dimension.model_copy(update={"units": units, "links": links})
