"""The precision that a run computes in."""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from pangu_dialogue.train.backend.process_group import DistributedJob

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# DeepSpeed says that every CPU supports bf16, but without one of these it is many times slower than fp32.
_BF16_INSTRUCTIONS = ("amx_bf16", "avx512_bf16")


def fastest_precision(device: torch.device) -> str:
    if device.type != "cuda":
        return "bf16" if any(map(torch.cpu.get_capabilities().get, _BF16_INSTRUCTIONS)) else "fp32"
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return "bf16"
    has_tensor_cores = torch.cuda.get_device_capability(device) >= (7, 0)
    return "fp16" if has_tensor_cores else "fp32"


def choose_precision(asked: str, so_far: str | None, job: "DistributedJob") -> tuple[str, str]:
    """Returns the precision and a reason to show. Every rank must call it.

    `so_far` is the precision of the steps that a resumed run has already taken.
    """
    preferred = set(job.share(fastest_precision(job.device)))
    # If the devices differ, take what all of them support.
    fastest = next(name for name in ("fp32", "fp16", "bf16") if name in preferred)
    if asked == "auto" and so_far in (None, fastest):
        lacking = ", which has no bf16 instructions" if job.device.type == "cpu" and fastest == "fp32" else ""
        return fastest, f"the fastest on this hardware{lacking}"
    precision, reason = (so_far, "as when this run began") if asked == "auto" and so_far else (asked, "as set")
    return precision, reason if precision == fastest else f"{reason}; train.precision={fastest} suits this hardware"
