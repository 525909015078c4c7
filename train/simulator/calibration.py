"""Write the simulator's network, system and workload files from a few timings of a cluster."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from pangu_dialogue.console import warn
from pangu_dialogue.folders import FolderKind, write_json, write_text
from pangu_dialogue.settings import Settings
from pangu_dialogue.train.simulator.astra_files import CORRECTIONS, IMPLEMENTATION_KEYS, Dimension
from pangu_dialogue.train.simulator.costs import BYTES_PER_NS_OF_A_GIB_PER_S, phase_cost

CALIBRATION = FolderKind("calibration", "report.json")
_MAX_LATENCY_SHARE = 0.05


class Timing(Settings):
    """The times for a few bytes and for `bytes`. For an all-gather, `bytes` is the size of one rank's input."""

    tiny_us: float = Field(gt=0, le=1e8)
    large_us: float = Field(ge=1e-3, le=1e12)
    bytes: int = Field(ge=1, le=2**50)


class CollectiveTiming(Timing):
    algorithm: Literal["ring", "direct"] = "direct"


class Timings(Settings):
    ranks: int = Field(ge=2, le=2**20)
    topology: Literal["Ring", "FullyConnected", "Switch"]
    send: Timing
    collectives: dict[Literal["ALLREDUCE", "ALLGATHER", "REDUCESCATTER", "ALLTOALL"], CollectiveTiming] = Field(
        default_factory=dict
    )

    @model_validator(mode="after")
    def _large_takes_longer(self) -> Self:
        for name, timing in [("send", self.send), *self.collectives.items()]:
            if timing.large_us <= timing.tiny_us:
                raise ValueError(f"{name}: its large run is no longer than its tiny one. Time more bytes")
        return self


def network_of(timings: Timings) -> dict[str, Any]:
    """Solve the simulator's cost formula for the latency (from the tiny run) and the bandwidth (from the large one)."""
    links = {"Ring": 2, "FullyConnected": timings.ranks - 1, "Switch": 1}[timings.topology]
    shape = {"topologies-per-dim": timings.topology, "units-count": timings.ranks, "links-count": links}
    unit = Dimension.parse(shape | {"link-latency": 1, "link-bandwidth": 1}, "The timings")

    def figures(timing: Timing, latencies: float, wire_ns: float) -> dict[str, list[float]]:
        latency_ns, gib_per_s = timing.tiny_us * 1000 / latencies, wire_ns / (timing.large_us * 1000)
        return {"link-latency": [round(latency_ns, 1)], "link-bandwidth": [float(f"{gib_per_s:.6g}")]}

    corrections = {
        name: figures(timing, *phase_cost(timing.algorithm, name, timing.bytes, unit, 0, contention=True))
        for name, timing in timings.collectives.items()
    }
    plain = figures(timings.send, 1 + (timings.topology == "Switch"), timings.send.bytes / BYTES_PER_NS_OF_A_GIB_PER_S)
    return {"dimensions-count": 1, **{key: [value] for key, value in shape.items()}, **plain, CORRECTIONS: corrections}


def write_calibration(
    timings: Timings, out: Path, inputs: object = (), *, overwrite: bool = False
) -> Mapping[str, Any]:
    """Returns the network."""
    algorithms = dict.fromkeys(IMPLEMENTATION_KEYS, "direct") | {
        str(name): timing.algorithm for name, timing in timings.collectives.items()
    }
    system = {"scheduling-policy": "LIFO", "endpoint-delay": 0, "active-chunks-per-dimension": 1}
    system |= {"preferred-dataset-splits": 1, "boost-mode": 0, "collective-optimization": "baseline"}
    system |= {IMPLEMENTATION_KEYS[name]: algorithm for name, algorithm in algorithms.items()}
    if any(timing.tiny_us > _MAX_LATENCY_SHARE * timing.large_us for timing in timings.collectives.values()):
        warn(
            "Latency is a good part of a large run, so the bandwidth comes out too low. Time more bytes (--large-mib)."
        )
    with CALIBRATION.create(out, inputs, overwrite=overwrite) as staging:
        write_json(staging / "network.json", network := network_of(timings))
        write_json(staging / "timings.json", timings.model_dump())
        write_text(staging / "system.txt", "".join(f"{key}: {value}\n" for key, value in system.items()))
        for name, timing in timings.collectives.items():
            write_text(
                staging / f"{name}.txt", f"MICRO\n1\n{name.lower()} -1 0 NONE 0 0 NONE 0 0 {name} {timing.bytes} 0\n"
            )
        CALIBRATION.write_manifest(staging, {"ranks": timings.ranks})
    return network
