"""The DeepSpeed engine: how it is set up from the config, and one step of it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import deepspeed
import numpy as np
import torch
from numpy.typing import NDArray

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.train.backend import internals
from pangu_dialogue.train.backend.flops import FlopCounter
from pangu_dialogue.train.backend.matmul import use_fastest_matmul
from pangu_dialogue.train.backend.objective import Objective
from pangu_dialogue.train.backend.optimizers import build_optimizer, muon_matrices
from pangu_dialogue.train.backend.process_group import SLOW_PHASE_TIMEOUT, DistributedJob
from pangu_dialogue.train.config import TrainConfig
from pangu_dialogue.train.data.batches import MicroBatch

BUCKET_ELEMENTS = 50_000_000


def zero_stage(config: TrainConfig, dtype: torch.dtype) -> int:
    """Half precision needs at least ZeRO-2, which keeps fp32 master weights and accumulates gradients in fp32."""
    return config.zero_stage if dtype == torch.float32 else max(config.zero_stage, 2)


def deepspeed_config(config: TrainConfig, dtype: torch.dtype, micro_batches: int, trained: int) -> dict[str, Any]:
    """`trained` is the number of parameters that get a gradient."""
    zero: dict[str, Any] = {
        "stage": zero_stage(config, dtype),
        # The default buckets take 2 GB each even for a small model, and the reduce bucket is allocated at every step.
        "reduce_bucket_size": min(BUCKET_ELEMENTS, trained),
        "allgather_bucket_size": BUCKET_ELEMENTS,
        "sub_group_size": BUCKET_ELEMENTS,
        "stage3_max_live_parameters": 4 * BUCKET_ELEMENTS,
        "stage3_max_reuse_distance": 4 * BUCKET_ELEMENTS,
    }
    if config.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        # DeepSpeed uses this only to count samples. BatchLoader decides the real batches.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": micro_batches,
        "gradient_clipping": config.max_gradient_norm,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }


class StepResult(NamedTuple):
    """All fields but `local_flops` cover all ranks, and are the same on each."""

    loss: float
    tokens: int
    flops: float
    local_flops: float
    # [ranks, 1 + values]: each rank's summed loss, followed by the values of its `report`.
    by_rank: NDArray[np.float64]


def diverged(step: int, symptom: str) -> ConfigError:
    return ConfigError(
        f"Step {step} has {symptom}, so training has diverged and this step is not saved. Lower "
        "train.learning_rate and run again. If it fails at once, move the newest checkpoint away first."
    )


class TrainingEngine:
    """DeepSpeed's engine around an objective. The methods run collectives, so every rank must call them."""

    def __init__(self, objective: Objective, config: TrainConfig, micro_batches: int, job: DistributedJob) -> None:
        self.objective, self.job = objective, job
        self._flops, dtype = FlopCounter(objective), objective.network.dtype
        if config.activation_checkpointing:
            objective.network.activation_checkpointing_enable()
        use_fastest_matmul(objective.network)
        optimizer = build_optimizer(objective.network, config, zero_stage(config, dtype))
        self.muon_ids = set(map(id, muon_matrices(objective.network, config)))
        trained = sum(parameter.numel() for parameter in objective.parameters() if parameter.requires_grad)
        self.deepspeed, *_ = deepspeed.initialize(
            model=objective, optimizer=optimizer, config=deepspeed_config(config, dtype, micro_batches, trained)
        )
        # The optimizer allocates its state at its first step. Take an empty one, so that a checkpoint can be loaded.
        self.forward_backward([MicroBatch([])] * micro_batches)
        self.optimizer_step(learning_rate=0.0)
        self.updates = 0

    @property
    def updates(self) -> int:
        """The steps that the optimizer has taken: fewer than the run's, if fp16 gradients have overflowed."""
        return int(max(state["step"] for state in self.deepspeed.basic_optimizer.state.values()))

    @updates.setter
    def updates(self, count: int) -> None:
        for state in self.deepspeed.basic_optimizer.state.values():
            state["step"].fill_(count)

    def set_timeout(self, seconds: float) -> None:
        for group in (None, self.deepspeed.data_parallel_group):
            internals.set_collective_timeout(group, seconds)

    @property
    def splits_weights(self) -> bool:
        return bool(self.deepspeed.zero_optimization_partition_weights())

    @property
    def loss_scale(self) -> float:
        return float(internals.loss_scaler(self.deepspeed).cur_scale) if self.deepspeed.fp16_enabled() else 1.0

    def forward_backward(
        self, micro_batches: Sequence[MicroBatch], report: Callable[[], Sequence[float]] = tuple
    ) -> StepResult:
        """Accumulate a step's gradients. `optimizer_step` must follow.

        `report` is called after the backward pass. Its values are gathered with the loss, which saves a collective.
        """
        self.deepspeed.train()
        counts = self.job.sum(
            sum(map(self.objective.count_terms, micro_batches)), sum(batch.supervised_tokens for batch in micro_batches)
        )
        terms, tokens = (max(1, int(count)) for count in counts)
        # DeepSpeed averages gradients over the ranks. Undo that, so that each term weighs the same on any rank.
        self._term_weight = self.job.rank.count / terms
        local_loss, self._flops.flops = torch.zeros((), device=self.job.device), 0
        for index, batch in enumerate(micro_batches):
            if index:
                self.deepspeed.step()  # Between micro-batches, this only counts them.
            with self._flops.forward_pass(batch):
                loss = self.deepspeed(batch)
            self.deepspeed.backward(loss * self._term_weight, scale_wrt_gas=False)
            local_loss += loss.detach()
        table = self.job.gather(self._flops.flops, local_loss.item(), *report())
        flops, total_loss = table[:, :2].sum(0).tolist()
        return StepResult(total_loss / terms, tokens, flops, self._flops.flops, table[:, 1:])

    def optimizer_step(self, learning_rate: float) -> None:
        for group in self.deepspeed.optimizer.param_groups:
            group["lr"] = learning_rate
        self.deepspeed.step()

    def replay(self, micro_batches: Sequence[MicroBatch]) -> float:
        """Recompute micro-batches of the current step, and return their summed loss.

        The gradients reach the parameters' hooks only. The pending optimizer step is not affected.
        """
        trained, total = [parameter for parameter in self.objective.parameters() if parameter.requires_grad], 0.0
        for batch in micro_batches:
            loss = self.objective(batch)
            torch.autograd.grad(loss * self._term_weight * self.loss_scale, trained, allow_unused=True)
            total += loss.item()
        return total

    @torch.no_grad()
    def mean_loss(self, micro_batches: Iterable[MicroBatch]) -> float:
        """The loss over all ranks' micro-batches, without dropout."""
        self.deepspeed.eval()
        local = [(self.deepspeed(batch).item(), self.objective.count_terms(batch)) for batch in micro_batches]
        loss, terms = self.job.sum(*map(sum, zip(*local, strict=True)))
        return loss / terms

    def close(self) -> None:
        """Free the memory, and restore the long timeout for the next stage's start-up."""
        self.set_timeout(SLOW_PHASE_TIMEOUT.total_seconds())
        self.deepspeed.destroy()
