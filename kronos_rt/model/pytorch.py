"""PyTorch, which is an optional dependency. Import it from here, so that its absence gives the install command."""

from kronos_rt.errors import needs_extra

with needs_extra("torch", "using the PyTorch modules (as training and compat do)"):
    import torch
    from torch import Tensor, nn
    from torch.nn import functional as F

__all__ = ["F", "Tensor", "nn", "torch"]
