"""Configs, checkpoints and the training-time PyTorch modules.

`config`, `checkpoint`, `label`, `sources` and `storage` need only NumPy. The others need the `torch` extra.
"""
