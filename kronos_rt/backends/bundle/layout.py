"""A bundle's files, and the inputs and outputs of its graphs: what the exporter and the runners agree on."""

from collections.abc import Mapping
from typing import NamedTuple

from kronos_kernels.api import CALENDAR_SIZES
from kronos_rt.engine.stages import Model, Stack
from kronos_rt.model.config import BAR_WIDTH

OPSET = 24  # the first with TensorScatter
BUNDLE_MANIFEST = "bundle.json"
WEIGHTS = "weights.bin"
FORECAST = "forecast"
ENGINES = "engines"
PRECISIONS = ("float32", "float16")
OWN, PREFIX, UPDATED = "own_", "prefix_", "updated_"  # how the names of caches begin


class Stage(NamedTuple):
    stack: Stack
    of_paths: bool  # it follows a shared prefix, and its own caches are the paths'; otherwise they are the history's


STAGES = {
    "encode": Stage("encoder", False),
    "prefill": Stage("predictor", False),
    "step": Stage("predictor", True),
    "draw": Stage("predictor", True),
    "decode_history": Stage("decoder", False),
    "decode_paths": Stage("decoder", True),
}
GRAPH_FILES = {name: f"{name}.onnx" for name in (*STAGES, FORECAST)}


class Tensor(NamedTuple):
    dtype: str
    shape: tuple[int | str, ...]  # a name stands for a length that varies; "8*paths" for a multiple of one

    def at(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """The shape in a call with these lengths."""

        def length(axis: int | str) -> int:
            if isinstance(axis, int):
                return axis
            factor, _, name = axis.rpartition("*")
            return int(factor or 1) * sizes[name]

        return tuple(map(length, self.shape))


class Signature(NamedTuple):
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


def is_cache(name: str) -> bool:
    return name.startswith((OWN, PREFIX, UPDATED))


def cache_names(layer: int) -> tuple[str, str]:
    """Of a layer's keys and values, after OWN, PREFIX or UPDATED."""
    return f"keys_{layer}", f"values_{layer}"


def _floats(*shape: int | str) -> Tensor:
    return Tensor("float32", ("series", *shape))


def _ints(*shape: int | str) -> Tensor:
    return Tensor("int32", ("series", *shape))


def signature(model: Model, precision: str, graph: str) -> Signature:
    config, fields, settings = model.predictor, len(CALENDAR_SIZES), Tensor("float32", (3,))
    if graph == FORECAST:
        inputs = {
            "bars": Tensor("float64", ("series", "lookback", BAR_WIDTH)),
            "calendar": _ints("lookback_and_horizon", fields),
            "uniforms": _floats("paths", "horizon", 2),
            "sampling": settings,
        }
        futures = Tensor("float64", ("series", "paths", "horizon", BAR_WIDTH))
        return Signature(inputs, {"paths": futures, "clipped": Tensor("bool", ("series",))})

    stack, of_paths = STAGES[graph]
    paths: int | str = "paths" if of_paths else 1
    tokens, bars = _ints(paths, "positions", 2), _floats(paths, "positions", BAR_WIDTH)
    hidden, layers = _floats(paths, 1, config.d_model), list(enumerate(model.caches(stack)))
    if graph == "draw":
        inputs = {"hidden": hidden, "uniforms": _floats(paths, 2), "settings": settings}
        coarse, fine = (_floats(paths, 1, 2**bits) for bits in (config.s1_bits, config.s2_bits))
        outputs = {"tokens": _ints(paths, 1, 2), "coarse_logits": coarse, "fine_logits": fine}
    elif stack == "predictor":
        inputs = {"tokens": tokens, "calendar": _ints("positions", fields), "last": _ints()}
        outputs = {"hidden": hidden}
    elif stack == "encoder":
        inputs, outputs = {"bars": bars}, {"tokens": tokens}
    else:
        inputs, outputs = {"tokens": tokens}, {"bars": bars}

    def caches(role: str, layers: list[tuple[int, tuple[int, int]]]) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for layer, (heads, size) in layers:
            rows = f"{heads}*paths" if of_paths and role != PREFIX else heads
            shape = "series", rows, "prefix" if role == PREFIX else "capacity", size
            tensor = Tensor("float32" if stack == "encoder" else precision, shape)
            tensors |= {role + name: tensor for name in cache_names(layer)}
        return tensors

    # The predictor's last cache is the fine head's: a step writes it, and only a draw reads it.
    suffix, read = (
        (layers[-1:], layers[-1:]) if graph == "draw" else (layers, layers[:-1] if graph == "step" else layers)
    )
    if layers:  # a tokenizer may have no blocks
        inputs |= {"start": _ints(), **({"shared": _ints()} if of_paths else {}), **caches(OWN, suffix)}
        inputs |= caches(PREFIX, read) if of_paths else {}
    return Signature(inputs, outputs if graph == "draw" else outputs | caches(UPDATED, suffix))
