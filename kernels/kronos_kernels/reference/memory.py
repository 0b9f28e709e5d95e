"""Arrays as PyTorch tensors."""

import numpy as np
import torch
from torch import Tensor

from kronos_kernels.api import Budget, Recorder

DTYPES: dict[type, torch.dtype] = {np.float32: torch.float32, np.int32: torch.int32}


def positions(first: Tensor, count: int) -> Tensor:
    """[S, count]: first[s], first[s] + 1, ..."""
    return first[:, None] + torch.arange(count, device=first.device)


class TorchMemory:
    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)
        self.budget = Budget(256 << 20, 2048) if self.device.type == "cpu" else Budget(2 << 30, 8192)

    # Made outside inference mode, since a tensor made inside it can't be written outside.
    @torch.inference_mode(False)
    def zeros(self, shape: tuple[int, ...], dtype: type) -> Tensor:
        return torch.zeros(shape, dtype=DTYPES[dtype], device=self.device)

    def constant(self, values: np.ndarray) -> Tensor:
        return torch.tensor(np.ascontiguousarray(values), device=self.device)

    def view(self, words: Tensor, dtype: type) -> Tensor:
        return words.view(DTYPES[dtype])

    def write(self, array: Tensor, values: np.ndarray) -> None:
        array.copy_(torch.from_numpy(values))

    def read(self, array: Tensor) -> np.ndarray:
        return array.to("cpu", copy=True).numpy()

    def take(self, tape: Tensor, slots: Tensor | None, first: Tensor, paths: int, count: int) -> Tensor:
        tape = (tape if slots is None else tape[slots])[:, :paths]
        index = positions(first, count)[:, None, :, None].expand(-1, tape.shape[1], -1, tape.shape[3])
        return tape.gather(2, index).expand(-1, paths, -1, -1)

    def put(self, tape: Tensor, slots: Tensor, first: Tensor, values: Tensor) -> Tensor:
        _, paths, count, _ = values.shape
        tape[slots[:, None], :paths, positions(first, count)] = values.transpose(1, 2)
        return tape

    def recorder(self) -> Recorder:
        # A caller's autocast would silently lower the precision.
        return lambda run: torch.autocast(self.device.type, enabled=False)(torch.no_grad()(run))
