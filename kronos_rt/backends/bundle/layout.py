"""A bundle's files, and the inputs and outputs of its graphs: what the exporter and the runners agree on."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kronos_kernels.api import CALENDAR_SIZES
from kronos_rt.engine.stages import Model, Stack
from kronos_rt.model.config import BAR_WIDTH

OPSET = 24  # This is the first opset with TensorScatter.
BUNDLE_MANIFEST = "bundle.json"
WEIGHTS = "weights.bin"
FORECAST = "forecast"
ENGINES = "engines"
PRECISIONS = ("float32", "float16")

# These names are stored in bundles and bound by users' hosts, so they can't change.
SUFFIX = "own_"  # begins the name of a cache that a stage appends to
PREFIX = "prefix_"  # begins the name of a history's cache, which all of its paths read
UPDATED = "updated_"  # begins the name of a SUFFIX cache as an output
PREFIX_LENGTH = "shared"  # the input that gives `Span.prefix_length`

_SETTINGS_SHAPE = (3,)  # temperature, top-k, top-p


class Stage(NamedTuple):
    """What a stage graph works on.

    Attributes:
        stack: the stack of blocks that it runs.
        is_suffix: whether it runs the paths, after the history's prefix. Otherwise it runs the history.
    """

    stack: Stack
    is_suffix: bool


STAGES = {
    "encode": Stage("encoder", is_suffix=False),
    "prefill": Stage("predictor", is_suffix=False),
    "step": Stage("predictor", is_suffix=True),
    "draw": Stage("predictor", is_suffix=True),
    "decode_history": Stage("decoder", is_suffix=False),
    "decode_paths": Stage("decoder", is_suffix=True),
}
GRAPH_FILES = {name: f"{name}.onnx" for name in (*STAGES, FORECAST)}


class TensorSpec(NamedTuple):
    """The type and shape of a graph's input or output.

    Attributes:
        dtype: NumPy's name for the type.
        shape: each axis is a number, the name of a length that varies, or a multiple of one such as "8*paths".
    """

    dtype: str
    shape: tuple[int | str, ...]

    def resolve(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """Return the shape in a call whose varying lengths have these `sizes`."""

        def length(axis: int | str) -> int:
            if isinstance(axis, int):
                return axis
            factor, _, name = axis.rpartition("*")
            return int(factor or 1) * sizes[name]

        return tuple(map(length, self.shape))


class Signature(NamedTuple):
    """A graph's inputs and outputs by name, in the graph's order."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]


def is_cache(name: str) -> bool:
    """Return whether the input or output of this `name` is a KV cache."""
    return name.startswith((SUFFIX, PREFIX, UPDATED))


def cache_names(layer: int) -> tuple[str, str]:
    """Return the names of a `layer`'s keys and values. In a graph they follow SUFFIX, PREFIX or UPDATED."""
    return f"keys_{layer}", f"values_{layer}"


def signature(model: Model, precision: str, graph: str) -> Signature:
    """Return the inputs and outputs of one of a bundle's graphs.

    Args:
        model: the exported model.
        precision: the bundle's precision, which is the type of its caches.
        graph: a key of GRAPH_FILES.
    """
    if graph == FORECAST:
        return _forecast_signature()
    inputs, outputs = _signature_without_caches(model, graph)
    stage = STAGES[graph]
    layers = range(len(model.caches(stage.stack)))
    if not layers:  # A tokenizer may have no blocks.
        return Signature(inputs, outputs)

    def caches(role: str, layers: Iterable[int]) -> dict[str, TensorSpec]:
        return {
            role + name: _cache_spec(model, precision, stage, role, layer)
            for layer in layers
            for name in cache_names(layer)
        }

    # The predictor's last cache is the fine head's. A step writes it, and only a draw reads it.
    suffix_layers = prefix_layers = layers
    if graph == "draw":
        suffix_layers = prefix_layers = layers[-1:]
    elif graph == "step":
        prefix_layers = layers[:-1]

    inputs["start"] = _ints()
    if stage.is_suffix:
        inputs[PREFIX_LENGTH] = _ints()
        inputs |= caches(SUFFIX, suffix_layers) | caches(PREFIX, prefix_layers)
    else:
        inputs |= caches(SUFFIX, suffix_layers)
    if graph != "draw":
        outputs |= caches(UPDATED, suffix_layers)
    return Signature(inputs, outputs)


def _floats(*shape: int | str) -> TensorSpec:
    return TensorSpec("float32", ("series", *shape))


def _ints(*shape: int | str) -> TensorSpec:
    return TensorSpec("int32", ("series", *shape))


def _forecast_signature() -> Signature:
    inputs = {
        "bars": TensorSpec("float64", ("series", "lookback", BAR_WIDTH)),
        "calendar": _ints("lookback_and_horizon", len(CALENDAR_SIZES)),
        "uniforms": _floats("paths", "horizon", 2),
        "sampling": TensorSpec("float32", _SETTINGS_SHAPE),
    }
    outputs = {
        "paths": TensorSpec("float64", ("series", "paths", "horizon", BAR_WIDTH)),
        "clipped": TensorSpec("bool", ("series",)),
    }
    return Signature(inputs, outputs)


def _signature_without_caches(model: Model, graph: str) -> Signature:
    stage, config = STAGES[graph], model.predictor
    paths: int | str = "paths" if stage.is_suffix else 1
    tokens = _ints(paths, "positions", 2)
    bars = _floats(paths, "positions", BAR_WIDTH)
    hidden = _floats(paths, 1, config.d_model)
    if graph == "draw":
        inputs = {"hidden": hidden, "uniforms": _floats(paths, 2), "settings": TensorSpec("float32", _SETTINGS_SHAPE)}
        outputs = {
            "tokens": _ints(paths, 1, 2),
            "coarse_logits": _floats(paths, 1, 2**config.s1_bits),
            "fine_logits": _floats(paths, 1, 2**config.s2_bits),
        }
        return Signature(inputs, outputs)
    if stage.stack == "predictor":
        inputs = {"tokens": tokens, "calendar": _ints("positions", len(CALENDAR_SIZES)), "last": _ints()}
        return Signature(inputs, {"hidden": hidden})
    if stage.stack == "encoder":
        return Signature({"bars": bars}, {"tokens": tokens})
    return Signature({"tokens": tokens}, {"bars": bars})


def _cache_spec(model: Model, precision: str, stage: Stage, role: str, layer: int) -> TensorSpec:
    heads, head_size = model.caches(stage.stack)[layer]
    dtype = "float32" if stage.stack == "encoder" else precision
    if role == PREFIX:
        return TensorSpec(dtype, ("series", heads, "prefix", head_size))
    rows = f"{heads}*paths" if stage.is_suffix else heads
    return TensorSpec(dtype, ("series", rows, "capacity", head_size))
