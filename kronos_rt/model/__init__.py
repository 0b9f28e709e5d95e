"""Configs, checkpoints and the training-time PyTorch modules."""
