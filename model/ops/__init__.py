"""Tensor operations, C kernels and memory settings that make a network fast."""
