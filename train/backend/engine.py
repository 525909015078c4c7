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
from pangu_dialogue.train.backend.optimizers import build_optimizer, muon_matrices
from pangu_dialogue.train.backend.process_group import START_UP_TIMEOUT, DistributedJob
from pangu_dialogue.train.config import TrainConfig
from pangu_dialogue.train.objectives.language_modelling import MicroBatch, Objective

BUCKET_ELEMENTS = 50_000_000


def zero_stage(config: TrainConfig, dtype: torch.dtype) -> int:
    """In half precision, ZeRO-2 is what keeps fp32 weights and sums the micro-batches' gradients in fp32."""
    return config.zero_stage if dtype == torch.float32 else max(config.zero_stage, 2)


def deepspeed_config(config: TrainConfig, dtype: torch.dtype, micro_batches: int, trained: int) -> dict[str, Any]:
    """`trained` is the number of parameters that get a gradient."""
    zero: dict[str, Any] = {
        "stage": zero_stage(config, dtype),
        # The default buckets take 2 GB each, whatever the model's size, and this one is allocated at every step.
        "reduce_bucket_size": min(BUCKET_ELEMENTS, trained),
        "allgather_bucket_size": BUCKET_ELEMENTS,
        "sub_group_size": BUCKET_ELEMENTS,
        "stage3_max_live_parameters": 4 * BUCKET_ELEMENTS,
        "stage3_max_reuse_distance": 4 * BUCKET_ELEMENTS,
    }
    if config.offload_optimizer:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        # DeepSpeed uses this only to count samples. Rows are dealt by run_data.py.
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
    """Over all ranks, then this rank's own arithmetic, then each rank's nats and report: [ranks, 1 + values]."""

    loss: float
    tokens: int
    flops: float
    local_flops: float
    by_rank: NDArray[np.float64]


def diverged(step: int, symptom: str) -> ConfigError:
    return ConfigError(
        f"Step {step} has {symptom}, so training has diverged and this step is not saved. Lower "
        "train.learning_rate and run again. If it fails at once, move the newest checkpoint away first."
    )


class TrainingEngine:
    """Every rank must call each method."""

    def __init__(self, objective: Objective, config: TrainConfig, micro_batches: int, job: DistributedJob) -> None:
        self.objective, self.job = objective, job
        self._flops, dtype = FlopCounter(objective), objective.network.dtype
        if config.activation_checkpointing:
            objective.network.activation_checkpointing_enable()
        use_fastest_matmul(objective.network)
        optimizer = build_optimizer(objective.network, config, zero_stage(config, dtype))
        self.muon_ids = set(map(id, muon_matrices(objective.network, config)))
        trained = sum(each.numel() for each in objective.parameters() if each.requires_grad)
        self.deepspeed, *_ = deepspeed.initialize(
            model=objective, optimizer=optimizer, config=deepspeed_config(config, dtype, micro_batches, trained)
        )
        # The optimizer makes its state at its first step. One without examples changes nothing else.
        self.forward_backward([MicroBatch([])] * micro_batches)
        self.update(learning_rate=0.0)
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
        """All of a step but the update, which must follow. `report` travels with the loss, to save a collective."""
        self.deepspeed.train()
        tokens = max(1, int(self.job.sum(sum(batch.supervised_tokens for batch in micro_batches))[0]))
        own_nats, self._flops.flops = torch.zeros((), device=self.job.device), 0
        for index, batch in enumerate(micro_batches):
            if index:
                self.deepspeed.step()  # Between micro-batches, this only counts them.
            with self._flops.forward_pass(batch):
                nats = self.deepspeed(batch)
            self.deepspeed.backward(nats * self._weight_of_a_token(tokens), scale_wrt_gas=False)
            own_nats += nats.detach()
        table = self.job.gather(self._flops.flops, own_nats.item(), *report())
        flops, all_nats = table[:, :2].sum(0).tolist()
        return StepResult(all_nats / tokens, tokens, flops, self._flops.flops, table[:, 1:])

    def _weight_of_a_token(self, step_tokens: int) -> float:
        """DeepSpeed averages gradients over ranks. Undoing that gives each token the same weight, wherever it lies."""
        return self.job.rank.count / step_tokens

    def update(self, learning_rate: float) -> None:
        for group in self.deepspeed.optimizer.param_groups:
            group["lr"] = learning_rate
        self.deepspeed.step()

    def replay(self, micro_batches: Sequence[MicroBatch], step_tokens: int) -> float:
        """Compute the nats and gradients again. Only the parameters' hooks see these; the pending update does not."""
        trained, total = [each for each in self.objective.parameters() if each.requires_grad], 0.0
        for batch in micro_batches:
            nats = self.objective(batch)
            torch.autograd.grad(
                nats * self._weight_of_a_token(step_tokens) * self.loss_scale, trained, allow_unused=True
            )
            total += nats.item()
        return total

    @torch.no_grad()
    def mean_loss(self, micro_batches: Iterable[MicroBatch]) -> float:
        self.deepspeed.eval()
        own = [(self.deepspeed(batch).item(), batch.supervised_tokens) for batch in micro_batches]
        nats, tokens = self.job.sum(*map(sum, zip(*own, strict=True)))
        return nats / tokens

    def close(self) -> None:
        """The next stage starts with slow work again, and needs the memory."""
        self.set_timeout(START_UP_TIMEOUT.total_seconds())
        self.deepspeed.destroy()
