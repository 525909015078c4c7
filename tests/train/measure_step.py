"""Take real training steps on one rank, and measure them: python measure_step.py REQUEST.json

The request lists the config overrides of each case. The results replace it in the same file.
"""

import gc
import json
import sys
from contextlib import closing
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM

from pangu_dialogue.model.tokenization.chat_format import Example
from pangu_dialogue.train.backend.engine import TrainingEngine
from pangu_dialogue.train.backend.process_group import joined_job
from pangu_dialogue.train.backend.ranks import Rank
from pangu_dialogue.train.data.batches import BatchShape, MicroBatch
from pangu_dialogue.train.objectives import build_objective
from pangu_dialogue.train.recipes import load_run_config
from pangu_dialogue.train.starting_point import shape_config


def take_steps(config, job):
    torch.manual_seed(0)
    tokens = config.model.context_tokens
    shape, model_config = BatchShape.of(config.train, tokens, 1), shape_config(config.model, config.model.vocab_size)
    model_config.hidden_dropout, model_config.attention_dropout = config.model.dropout, 0.0
    network, block_calls = AutoModelForCausalLM.from_config(model_config), []
    rows = torch.randint(config.model.vocab_size, (shape.micro_batches, shape.rows_at_once, tokens)).tolist()
    batches = [MicroBatch([Example(ids, [False] + [True] * (tokens - 1)) for ids in batch]) for batch in rows]
    with closing(TrainingEngine(build_objective(network, packed=True), config.train, len(batches), job)) as engine:
        network.base_model.h[0].mlp.register_forward_pre_hook(lambda *_: block_calls.append(1))
        losses = []
        for _ in range(3):
            losses.append(engine.forward_backward(batches).loss)
            engine.optimizer_step(0.01)
    return {"losses": losses, "block_calls": len(block_calls)}


def measure(config, job, trace):
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = take_steps(config, job)
        gc.collect()  # The allocator's running total carries over to the next case.
    profiler.export_chrome_trace(str(trace))
    totals = [
        event["args"]["Total Allocated"]
        for event in json.loads(trace.read_text())["traceEvents"]
        if event.get("name") == "[memory]"
    ]
    return result | {"peak_tensor_bytes": max(totals) - totals[0]}


if __name__ == "__main__":
    request = Path(sys.argv[1])
    with joined_job(Rank(0, 1, 1)) as job:
        configs = [load_run_config("tiny", overrides) for overrides in json.loads(request.read_text())]
        request.write_text(json.dumps([measure(config, job, request.with_name("trace.json")) for config in configs]))
