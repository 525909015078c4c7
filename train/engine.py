"""The DeepSpeed engine: how it is set up from the config, and one step of it."""

import logging
import math
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import deepspeed
import torch
from deepspeed import DeepSpeedEngine
from torch import distributed
from transformers import PreTrainedModel

from pangu_dialogue.errors import PanguDialogueError
from pangu_dialogue.model.loss import PackedRows, token_nats
from pangu_dialogue.train import internals
from pangu_dialogue.train.ranks import Rank
from pangu_dialogue.train.run_config import RunConfig, TrainConfig

# The others wait while rank 0 tokenises, however long that takes. If it dies, the launcher ends them.
_START_UP_TIMEOUT = timedelta(days=7)
_DEFAULT_COLLECTIVE_TIMEOUT_S = 1800


def join_job(rank: Rank) -> None:
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if not torch.cuda.is_available():
        internals.skip_shared_memory_op()
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // rank.count_on_host))
    if os.environ.get("MASTER_ADDR") == "127.0.0.1":
        # A job on one host has no reason to send its gradients over the host's public address.
        for _, interface in socket.if_nameindex():
            if interface in ("lo", "lo0"):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    deepspeed.init_distributed(timeout=_START_UP_TIMEOUT, auto_mpi_discovery=False, verbose=False)
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


@contextmanager
def leader_first(rank: Rank) -> Iterator[None]:
    """Rank 0 runs the block alone, so that the others find its files ready, or learn that it failed."""
    succeeded = torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu")
    if rank.is_leader:
        try:
            yield
            succeeded += 1
        finally:
            distributed.broadcast(succeeded, src=0)
        return
    distributed.broadcast(succeeded, src=0)
    if not succeeded.item():
        raise PanguDialogueError("Rank 0 has failed. Its own message gives the cause.")
    yield


def uses_bf16(config: TrainConfig) -> bool:
    if config.precision != "auto":
        return config.precision == "bf16"
    # DeepSpeed says that every CPU supports bf16, but on most it is a hundred times slower.
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)


def deepspeed_config(config: TrainConfig, micro_batches_per_step: int) -> dict[str, Any]:
    zero: dict[str, Any] = {
        # ZeRO is what keeps fp32 weights beside bf16 ones. Its first stage computes the same as none.
        "stage": max(config.zero_stage, uses_bf16(config)),
        # The default buckets take 2 GB each, whatever the model's size.
        "reduce_bucket_size": 5e7,
        "allgather_bucket_size": 5e7,
    }
    if config.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        # DeepSpeed uses this only to count samples. Rows are dealt by run_data.py.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro_batches_per_step,
        "gradient_clipping": config.max_gradient_norm,
        "bf16": {"enabled": uses_bf16(config)},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
    }


def build_engine(network: PreTrainedModel, config: RunConfig, micro_batches_per_step: int) -> DeepSpeedEngine:
    if config.train.activation_checkpointing:
        network.gradient_checkpointing_enable()
    if torch.cuda.is_available():
        network.cuda()
    groups = [
        {"params": [p for p in network.parameters() if p.ndim > 1], "weight_decay": config.train.weight_decay},
        {"params": [p for p in network.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    # torch's own AdamW, because DeepSpeed's has to be compiled.
    optimizer = torch.optim.AdamW(groups, lr=config.train.learning_rate, betas=(0.9, 0.95), fused=True)
    engine, *_ = deepspeed.initialize(
        model=network, optimizer=optimizer, config=deepspeed_config(config.train, micro_batches_per_step)
    )
    internals.set_collective_timeout(engine, config.watchdog.timeout_s or _DEFAULT_COLLECTIVE_TIMEOUT_S)
    return engine


def learning_rate_at(step: int, last_step: int, config: TrainConfig) -> float:
    """A linear warm-up, then a cosine. As a function of the step alone, it cannot jump on resume."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    cosine = (1 + math.cos(math.pi * (step - config.warmup_steps) / (last_step - config.warmup_steps))) / 2
    return config.learning_rate * (config.final_learning_rate_share + (1 - config.final_learning_rate_share) * cosine)


def _sum_over_ranks(value: float | torch.Tensor, device: torch.device) -> float:
    total = torch.as_tensor(value, dtype=torch.float64, device=device).clone()
    distributed.all_reduce(total)
    return total.item()


def _supervised_tokens(engine: DeepSpeedEngine, micro_batches: Sequence[PackedRows]) -> int:
    return int(_sum_over_ranks(sum(len(rows.targets) for rows in micro_batches), engine.device))


def optimize(engine: DeepSpeedEngine, micro_batches: Sequence[PackedRows], learning_rate: float) -> tuple[float, int]:
    """Take one step. Returns the mean loss over all ranks' supervised tokens, and their number."""
    for group in engine.optimizer.param_groups:
        group["lr"] = learning_rate
    engine.train()
    tokens = _supervised_tokens(engine, micro_batches)
    total_nats = torch.zeros((), device=engine.device)
    for rows in micro_batches:
        nats = token_nats(engine, rows.to(engine.device)).sum()
        # DeepSpeed averages gradients over ranks. Undoing that gives each token the same weight, wherever it lies.
        engine.backward(nats * (distributed.get_world_size() / tokens), scale_wrt_gas=False)
        engine.step()
        total_nats += nats.detach()
    return _sum_over_ranks(total_nats, engine.device) / tokens, tokens


@torch.no_grad()
def mean_loss(engine: DeepSpeedEngine, micro_batches: Sequence[PackedRows]) -> float:
    engine.eval()
    nats = sum(token_nats(engine, rows.to(engine.device)).sum().item() for rows in micro_batches)
    return _sum_over_ranks(nats, engine.device) / _supervised_tokens(engine, micro_batches)
