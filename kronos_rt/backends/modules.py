"""An engine for a pair of live PyTorch modules, ours or the reference's, rebuilt when their weights change."""

from dataclasses import fields
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from kronos_rt.backends.opening import open_engine
from kronos_rt.engine.core import Engine
from kronos_rt.errors import ModelError
from kronos_rt.model.checkpoint import Checkpoint
from kronos_rt.model.config import PredictorConfig, TokenizerConfig

_engines: WeakKeyDictionary[nn.Module, tuple[object, Engine]] = WeakKeyDictionary()


def engine_for(model: nn.Module, tokenizer: nn.Module, context: int) -> Engine:
    """It runs on the model's device."""
    if not (hasattr(model, "decode_s1") and hasattr(tokenizer, "quant_embed")):
        given = f"{type(model).__name__} and {type(tokenizer).__name__}"
        raise ModelError(f"the model must be a Kronos and the tokenizer a KronosTokenizer, not {given}")
    tensors = [*model.parameters(), *tokenizer.parameters()]
    state = context, [(tensor.device, tensor.shape, _checksum(tensor)) for tensor in tensors]
    known, engine = _engines.get(model, (None, None))
    if engine is None or known != state:
        engine = open_engine(_checkpoint(model, tokenizer, context), device=str(tensors[0].device))
        _engines[model] = state, engine
    return engine


def _checksum(tensor: Tensor) -> tuple[int, int]:
    """Torch's version counter misses writes through `.data`, and a sum misses a shuffle: together they see both."""
    version = 0 if tensor.is_inference() else tensor._version
    words = tensor.detach().float().view(torch.int32)
    # NumPy on the host, because torch's threads would still be spinning when ours start.
    return version, int(words.numpy().sum(dtype=np.int32) if words.is_cpu else words.sum())


def _checkpoint(model: Any, tokenizer: Any, context: int) -> Checkpoint:
    model_config = PredictorConfig(**{field.name: getattr(model, field.name) for field in fields(PredictorConfig)})
    tokenizer_config = TokenizerConfig(
        **{name: getattr(tokenizer, name) for name in ("d_in", "d_model", "n_heads", "ff_dim", "s1_bits", "s2_bits")},
        n_enc_layers=len(tokenizer.encoder) + 1,
        n_dec_layers=len(tokenizer.decoder) + 1,
        group_size=len(tokenizer.state_dict()["tokenizer.bsq.group_basis"]),
    )
    pair = model_config, _arrays(model, model_config), tokenizer_config, _arrays(tokenizer, tokenizer_config)
    return Checkpoint("the model", *pair, context, getattr(model, "is_demo", False))


def _arrays(module: nn.Module, config: PredictorConfig | TokenizerConfig) -> dict[str, np.ndarray]:
    state = module.state_dict()
    arrays = {name: (t.float() if t.is_floating_point() else t).cpu().numpy() for name, t in state.items()}
    if odd := {(name, array.shape) for name, array in arrays.items()} ^ set(config.shapes().items()):
        raise ModelError(f"{type(module).__name__} is not the published architecture: see {min(odd)[0]}")
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ModelError(f"{name} of {type(module).__name__} holds a NaN or an infinity")
    return arrays
