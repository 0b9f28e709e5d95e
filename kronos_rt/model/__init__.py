"""Configs, checkpoints and the training-time PyTorch modules.

`config`, `checkpoint`, `sources` and `storage` need only NumPy. `predictor` and `tokenizer` import torch.
"""
