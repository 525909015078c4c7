"""DeepSpeed and torch.distributed: precision, optimizers, checkpoints and memory."""
