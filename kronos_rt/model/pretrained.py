"""What both PyTorch modules share: moving between a module, arrays and the published format."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from kronos_rt.errors import ModelError
from kronos_rt.io.files import user_path
from kronos_rt.model import checkpoint, sources, storage
from kronos_rt.model.config import Config
from kronos_rt.model.pytorch import nn, torch
from kronos_rt.model.sources import Source


class Pretrained(nn.Module):
    """A module whose constructor takes its config's fields, and keeps each as an attribute, as the reference does.

    Attributes:
        config_type: the subclass's class of config.
        config: the constructor's arguments.
        is_demo: whether the module comes from the built-in demonstration model.
    """

    config_type: ClassVar[Any]
    is_demo = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.config = self.config_type(*args, **kwargs)
        for name, value in asdict(self.config).items():
            setattr(self, name, value)

    @staticmethod
    def _find_folder(source: Source, revision: str | None, **hub_options: Any) -> Path:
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
        """Read a module from the published format.

        Args:
            pretrained_model_name_or_path: an alias, a hub id or a folder.
            revision: the revision on the hub.
            cache_dir: the hub's cache folder.
            token: the token for a private repository.
            local_files_only: use the hub's cache without going online.
            force_download: download even if the cache has the files.
            map_location: the device to put the module on.

        Returns:
            The module, in eval mode.

        Raises:
            ModelError: if the files can't be had, are damaged, or don't hold exactly this kind of module.
        """
        folder = cls._find_folder(
            pretrained_model_name_or_path,
            revision,
            cache_dir=cache_dir,
            token=token,
            local_files_only=local_files_only,
            force_download=force_download,
        )
        config = storage.read_config(folder, cls.config_type)
        module = cls.from_arrays(config, storage.read_weights(folder, config))
        module.is_demo = checkpoint.is_demo(folder)
        return module.to(map_location)

    @classmethod
    def from_arrays(cls, config: Config, tensors: storage.Tensors) -> Self:
        """Return a module of this config, in eval mode, with a copy of these tensors."""
        # The random initial weights are overwritten, so drawing them should not advance the caller's generator.
        with torch.random.fork_rng(devices=[]):
            module = cls(**asdict(config))
        # The module copies from views of the arrays, so that memory never holds the weights three times. Torch takes
        # no view of a read-only array, so such an array is copied first.
        views = {name: torch.from_numpy(np.require(array, None, ["C", "W"])) for name, array in tensors.items()}
        module.load_state_dict(views)
        return module.eval()

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return a copy of the `state_dict` as NumPy arrays, with the floating-point ones in float32."""
        return {
            name: tensor.to("cpu", torch.float32 if tensor.is_floating_point() else None, copy=True).numpy()
            for name, tensor in self.state_dict().items()
        }

    def save_pretrained(self, save_directory: Source) -> None:
        """Write `config.json` and `model.safetensors`, which the reference reads too, into `save_directory`.

        Raises:
            ModelError: if the folder holds another kind of model, a weight is not finite, or a write fails.
        """
        folder = user_path(save_directory)
        if (folder / storage.CONFIG).exists():
            try:
                storage.read_config(folder, self.config_type)
            except ModelError:
                raise ModelError(
                    f"{folder} holds another kind of model, which saving there would destroy. Name another folder."
                ) from None
        storage.write_module(folder, self.config, self.to_arrays(), self.is_demo)
