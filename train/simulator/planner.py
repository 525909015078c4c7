"""Predict a recipe's step time, memory, scaling and the cost of a slow link. docs/simulator.md has the assumptions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.model.io.folder import build_meta_model, context_tokens_of, load_config, locate_model
from pangu_dialogue.train.backend.engine import BUCKET_ELEMENTS, zero_stage
from pangu_dialogue.train.backend.lora import add_adapters
from pangu_dialogue.train.backend.memory import GIB, MemoryEstimator, ModelSize
from pangu_dialogue.train.backend.precision import DTYPES
from pangu_dialogue.train.collectives.controller import optcc_obstacle
from pangu_dialogue.train.collectives.optcc import optcc
from pangu_dialogue.train.collectives.router import segments_for
from pangu_dialogue.train.collectives.timing import Links, schedule_seconds
from pangu_dialogue.train.config import RunConfig
from pangu_dialogue.train.data.batches import BatchShape
from pangu_dialogue.train.simulator.astra_files import (
    ALL_GATHER,
    ALL_REDUCE,
    REDUCE_SCATTER,
    Dimension,
    Layer,
    Network,
    System,
    Work,
    Workload,
)
from pangu_dialogue.train.simulator.training_pass import resized, simulate
from pangu_dialogue.train.starting_point import shape_config


class Assumptions(NamedTuple):
    tflops: float
    memory_gib: float
    slowdown: float


class Traffic(NamedTuple):
    """A collective over `elements` values, which runs `times` times per step and is split into buckets."""

    collective: str
    elements: float
    times: int


def default_system(network: Network) -> System:
    """A ring, as NCCL takes for large messages. Where every pair has a link, all of them are used."""
    algorithms = tuple(
        "direct" if dimension.topology == "FullyConnected" else "ring" for dimension in network.dimensions
    )
    return System(dict.fromkeys((ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER), algorithms), is_bandwidth_aware=True)


def plan(
    config: RunConfig, network: Network, system: System, gpus: Sequence[int], assumptions: Assumptions
) -> dict[str, Any]:
    place = config.init_from and locate_model(config.init_from)
    shape = load_config(place) if place else shape_config(config.model, config.tokenizer.vocab_size)
    add_adapters(outline := build_meta_model(shape, place or "model"), config.lora)
    row_tokens = min(config.model.context_tokens, context_tokens_of(outline))
    dtype = DTYPES.get(config.train.precision, torch.bfloat16)
    sized = [network.changed(partial(_filled, count)) for count in gpus]
    with ProgressBar("Planning", len(gpus), "cluster sizes") as progress:
        rows = [
            _row(
                MemoryEstimator(ModelSize.of(outline), config.train, row_tokens, count, dtype, "cuda"),
                sized_network,
                system,
                assumptions,
            )
            for count, sized_network in progress.counting(zip(gpus, sized, strict=True))
        ]
    return {
        "simulated": True,
        "parameters": outline.num_parameters(),
        "zero_stage": zero_stage(config.train, dtype),
        "assumptions": assumptions._asdict(),
        "rows": rows,
    }


def _filled(gpus: int, dimensions: tuple[Dimension, ...]) -> tuple[Dimension, ...]:
    """The inner dimensions fill first, and the outermost takes whatever is left."""
    left, filled = gpus, []
    for at, dimension in enumerate(dimensions):
        units = left if at == len(dimensions) - 1 else min(left, dimension.units)
        if left % units:
            whole = math.prod(inner.units for inner in dimensions[: at + 1])
            raise ConfigError(f"--gpus {gpus}: the network has groups of {whole}. Give a multiple of that, or fewer.")
        filled.append(resized(dimension, units))
        left //= units
    return tuple(filled)


def _row(work: MemoryEstimator, network: Network, system: System, assumptions: Assumptions) -> dict[str, Any]:
    shape, model = BatchShape.of(work.train, work.row_tokens, work.ranks), work.model
    # Forward, the inputs' gradients, the trained weights' gradients, and checkpointing's second forward.
    passes = 2 + model.trained / model.parameters + work.train.activation_checkpointing
    row_flops = 2 * passes * work.row_tokens * (model.parameters + model.layers * model.width * work.row_tokens)
    row_s = row_flops / (assumptions.tflops * 1e12)
    compute_s, tokens = row_s * math.ceil(shape.rows_per_step / work.ranks), shape.rows_per_step * work.row_tokens
    traffic, slow = _traffic(work, shape.micro_batches), network.changed(partial(_slowed, assumptions.slowdown))
    healthy_s, slow_s = (sum(_seconds(sent, work, links, system) for sent in traffic) for links in (network, slow))
    optcc_s = sum(_seconds_with_optcc(sent, work, network, slow, system) for sent in traffic)
    memory_gib = work.estimate().device / GIB
    return {
        "gpus": work.ranks,
        "step_s": compute_s + healthy_s,
        "compute_s": compute_s,
        "communication_s": healthy_s,
        "tokens_per_s": tokens / (compute_s + healthy_s),
        "efficiency": row_s * shape.rows_per_step / work.ranks / (compute_s + healthy_s),
        "idle_gpus": max(0, work.ranks - shape.rows_per_step),
        "memory_gib": memory_gib,
        "fits": memory_gib <= assumptions.memory_gib,
        "slow_link_step_s": compute_s + slow_s,
        "optcc_step_s": compute_s + optcc_s,
    }


def _traffic(work: MemoryEstimator, micro_batches: int) -> list[Traffic]:
    """The collectives that DeepSpeed runs in a step. From ZeRO-2 on, it reduces gradients after every micro-batch."""
    stage, model = zero_stage(work.train, work.dtype), work.model
    if stage == 3:
        return [
            Traffic(ALL_GATHER, model.parameters, 2 * micro_batches),
            Traffic(REDUCE_SCATTER, model.trained, micro_batches),
        ]
    gradients = Traffic(ALL_REDUCE, model.trained, micro_batches if stage == 2 else 1)
    return [gradients, Traffic(ALL_GATHER, model.trained, 1)] if stage else [gradients]


def _buckets(traffic: Traffic, work: MemoryEstimator) -> tuple[int, float]:
    """The number of buckets in a step, and the bytes in each."""
    count = math.ceil(traffic.elements / BUCKET_ELEMENTS)
    return count * traffic.times, traffic.elements * work.dtype.itemsize / count


def _seconds(traffic: Traffic, work: MemoryEstimator, network: Network, system: System) -> float:
    count, size = _buckets(traffic, work)
    none, sent = (
        Work(0, None, 0),
        Work(0, traffic.collective, size / (work.ranks if traffic.collective == ALL_GATHER else 1)),
    )
    bucket = Workload("MICRO", [Layer("bucket", none, none, sent, 0)])
    return count * float(simulate(network, system, bucket)["total_us"]) / 1e6


def _outermost(dimensions: Sequence[Dimension]) -> int:
    return max((at for at, dimension in enumerate(dimensions) if dimension.units > 1), default=0)


def _changed_outermost(dimensions: tuple[Dimension, ...], **changes: float) -> tuple[Dimension, ...]:
    at = _outermost(dimensions)
    return (*dimensions[:at], dimensions[at].model_copy(update=changes), *dimensions[at + 1 :])


def _slowed(slowdown: float, dimensions: tuple[Dimension, ...]) -> tuple[Dimension, ...]:
    """A collective goes at the pace of its slowest link."""
    return _changed_outermost(dimensions, gib_per_s=dimensions[_outermost(dimensions)].gib_per_s / slowdown)


def _seconds_with_optcc(
    traffic: Traffic, work: MemoryEstimator, network: Network, slow: Network, system: System
) -> float:
    """The time with OptCC in the outermost dimension, or without it where it cannot be used or is slower."""
    plain_s, (count, size) = _seconds(traffic, work, slow, system), _buckets(traffic, work)
    dimensions, slowed = (variant.corrected.get(ALL_REDUCE, variant.dimensions) for variant in (network, slow))
    outer, slow_outer = dimensions[at := _outermost(dimensions)], slowed[at]
    hosts = outer.units if at or len(dimensions) == 1 else 1
    if traffic.collective != ALL_REDUCE or outer.topology != "Switch" or optcc_obstacle(0, hosts):
        return plain_s
    shard = int(size * outer.units / work.ranks)
    if not (segments := segments_for(shard, outer.units - 1, "cuda")):
        return plain_s
    speeds = [
        dimension.gib_per_s * dimension.usable_links * GIB for dimension in (slow_outer, *[outer] * (outer.units - 1))
    ]
    links = Links(speeds, (2 * outer.latency_ns + 2 * outer.nic_ns + outer.router_ns) / 1e9)
    outer_s = schedule_seconds(optcc(outer.units, [0], speeds[1] / speeds[0], 0, shard, segments), links, 1)
    inner_s = _seconds(traffic, work, network.changed(partial(_changed_outermost, units=1)), system)
    return min(plain_s, inner_s + count * outer_s)
