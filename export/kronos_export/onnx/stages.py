"""The stage graphs: each is one method of the engine's forward pass, called on a graph's inputs."""

from collections.abc import Mapping

import numpy as np

from kronos_export.onnx.kernels import OnnxCache, OnnxKernels
from kronos_export.onnx.values import Value, constant
from kronos_kernels.api import Span
from kronos_rt.backends.bundle.layout import PREFIX, PREFIX_LENGTH, STAGES, SUFFIX, UPDATED, cache_names
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.stages import Stack, State

SymbolicForward = Forward[OnnxKernels]
Rotaries = Mapping[Stack, Value]


def stage_graph(
    forward: SymbolicForward, rotaries: Rotaries, graph: str, inputs: Mapping[str, Value]
) -> dict[str, Value]:
    """Return a stage graph's outputs by name.

    Args:
        forward: the forward pass.
        rotaries: each stack's table of rotary cosines and sines.
        graph: a key of STAGES.
        inputs: the graph's inputs, by the names in its signature.
    """
    stack, is_suffix = STAGES[graph]
    shapes = forward.model.caches(stack)
    suffix = _input_caches(inputs, SUFFIX, shapes)
    prefix = _input_caches(inputs, PREFIX, shapes) if is_suffix else None
    state = State(rotaries[stack], suffix, prefix)
    span = Span(None, inputs.get(PREFIX_LENGTH, constant(0, np.int32)), inputs.get("start"))
    if graph == "draw":
        tokens, coarse, fine = forward.draw(inputs["hidden"], inputs["uniforms"], inputs["settings"], state, span)
        return {"tokens": tokens, "coarse_logits": coarse, "fine_logits": fine}
    if stack == "encoder":
        outputs = {"tokens": forward.encode(inputs["bars"], state, span)}
    elif stack == "predictor":
        outputs = {"hidden": forward.predict(inputs["tokens"], inputs["calendar"], inputs["last"], state, span)}
    else:
        outputs = {"bars": forward.decode(inputs["tokens"], state, span)}
    for layer, cache in enumerate(state.suffix):
        keys, values = cache_names(layer)
        outputs |= {UPDATED + keys: cache.keys, UPDATED + values: cache.values}
    return outputs


def _input_caches(inputs: Mapping[str, Value], role: str, shapes: list[tuple[int, int]]) -> list[OnnxCache | None]:
    """Return a cache for each layer from the inputs whose names begin with `role`, or None if the graph has none."""
    given = [value for name, value in inputs.items() if name.startswith(role)]
    caches: list[OnnxCache | None] = []
    for layer, (heads, head_size) in enumerate(shapes):
        keys, values = (role + name for name in cache_names(layer))
        if keys in inputs:
            # Every layer reads its capacity from the same input, so that all layers share one mask.
            caches.append(OnnxCache(inputs[keys], inputs[values], heads, head_size, capacity=given[0].size(2)))
        else:
            caches.append(None)
    return caches
