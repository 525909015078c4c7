"""Time GPT-2 in llama.cpp's Q8_0 with llama.cpp's benchmark tool.

The tool runs only forward passes: it selects no tokens and has no beam search. So its speeds are in no ratio.
"""

import json
import subprocess
from pathlib import Path
from statistics import median

from serve_workers import CORES, PROMPT_TOKENS, REPLY_TOKENS

TOOL = "llama-batched-bench"


def write_gguf(model: str, path: Path) -> None:
    import gguf
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(model)
    config, writer = network.config, gguf.GGUFWriter(path, "gpt2")
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names, q8 = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config.n_layer), gguf.GGMLQuantizationType.Q8_0
    for name, parameter in network.named_parameters():
        weights, gguf_name = parameter.detach().numpy(), names.get_name(name, (".weight", ".bias"))
        if weights.ndim == 1 or "wpe" in name:
            writer.add_tensor(gguf_name, weights)
        else:
            writer.add_tensor(
                gguf_name, gguf.quantize(weights if "wte" in name else weights.T.copy(), q8), raw_dtype=q8
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def greedy_speeds(model: str, folder: Path, rounds: int) -> dict[str, float]:
    write_gguf(model, path := folder / "gpt2.gguf")
    sizes = ["-npp", str(PROMPT_TOKENS), "-ntg", str(REPLY_TOKENS), "-npl", ",".join(["1,8"] * rounds), "-c", "2048"]
    command = [TOOL, "-m", path, "-t", str(CORES), *sizes, "--output-format", "jsonl"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    runs = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return {
        f"greedy, {count}": round(median(count * REPLY_TOKENS / run["t"] for run in runs if run["pl"] == count), 1)
        for count in (1, 8)
    }
