"""What both PyTorch modules share: moving between a module, arrays and the published format."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import nn

from kronos_rt.errors import ModelError
from kronos_rt.io.files import user_path
from kronos_rt.model import sources, storage
from kronos_rt.model.config import Config
from kronos_rt.model.sources import Source


class Pretrained(nn.Module):
    """A module whose constructor takes its config's fields, and keeps each as an attribute."""

    config_type: ClassVar[Any]
    is_demo = False  # true of a module read from the built-in demonstration model

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.config = self.config_type(*args, **kwargs)
        vars(self).update(asdict(self.config))

    @staticmethod
    def _find(source: Source, revision: str | None, **hub_options: Any) -> Path:
        return sources.find_folder(source, revision, **hub_options)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: Source,
        *,
        revision: str | None = None,
        cache_dir: Source | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        force_download: bool = False,
        map_location: str | torch.device = "cpu",
    ) -> Self:
        """Read an alias, a hub id or a folder strictly. The module comes back in eval mode."""
        folder = cls._find(
            pretrained_model_name_or_path,
            revision,
            cache_dir=cache_dir,
            token=token,
            local_files_only=local_files_only,
            force_download=force_download,
        )
        config = storage.read_config(folder, cls.config_type)
        module = cls.from_arrays(config, storage.read_weights(folder, config))
        module.is_demo = folder.resolve().is_relative_to(sources.DEMO_FOLDER)
        return module.to(map_location)

    @classmethod
    def from_arrays(cls, config: Config, tensors: storage.Tensors) -> Self:
        """A module in eval mode with a copy of these weights."""
        with torch.random.fork_rng(devices=[]):  # the initial weights are thrown away, and must not spend the seed
            module = cls(**asdict(config))
        module.load_state_dict({name: torch.tensor(tensor) for name, tensor in tensors.items()})
        return module.eval()

    def to_arrays(self) -> dict[str, np.ndarray]:
        """A copy of the `state_dict` on the host, with its floats in float32."""
        return {
            name: tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True).numpy()
            for name, tensor in self.state_dict().items()
        }

    def save_pretrained(self, save_directory: Source) -> None:
        """Write `config.json` and `model.safetensors`, which the reference reads too."""
        folder = user_path(save_directory)
        if (folder / storage.CONFIG).exists():
            try:
                storage.read_config(folder, self.config_type)
            except ModelError:
                raise ModelError(
                    f"{folder} holds another kind of model, which saving there would destroy. Name another folder."
                ) from None
        storage.write_module(folder, self.config, self.to_arrays())
