"""Faster dropout for CPUs. torch draws the mask one number at a time, and NumPy draws it in bulk."""

import numpy as np
import torch
from torch import Tensor, nn

_LEVELS = 2**16  # Each element gets 16 random bits.


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        # The seed comes from torch, so `torch.manual_seed` and activation checkpointing reproduce the mask.
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-input.numel() // 4))
        dropped_levels = min(round(self.p * _LEVELS), _LEVELS - 1)
        kept = bits.view(np.uint16)[: input.numel()] >= dropped_levels
        factors = torch.from_numpy(kept.view(np.uint8)).view(input.shape).to(input.dtype)
        return input * factors.mul_(_LEVELS / (_LEVELS - dropped_levels))
