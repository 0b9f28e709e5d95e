"""The stage graphs: each is one method of the engine's forward pass, called on a graph's inputs."""

from collections.abc import Mapping

import numpy as np

from kronos_export.onnx.kernels import Cache
from kronos_export.onnx.values import Value, constant
from kronos_kernels.api import Span
from kronos_rt.backends.bundle.layout import OWN, PREFIX, STAGES, UPDATED, cache_names
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.stages import Stack, State

Rotaries = Mapping[Stack, Value]


def stage_graph(forward: Forward, rotaries: Rotaries, stage: str, inputs: Mapping[str, Value]) -> dict[str, Value]:
    """The stage's outputs by name, with every cache of its stack."""
    stack, of_paths = STAGES[stage]

    def caches(role: str) -> list[Cache | None]:
        """None stands for one that this stage does not use."""
        given = [value for name, value in inputs.items() if name.startswith(role)]
        return [
            Cache(inputs[role + keys], inputs[role + values], *shape, given[0].size(2))
            if role + keys in inputs
            else None
            for layer, shape in enumerate(forward.model.caches(stack))
            for keys, values in [cache_names(layer)]
        ]

    state = State(rotaries[stack], caches(OWN), caches(PREFIX) if of_paths else None)
    span = Span(None, inputs.get("shared", constant(0, np.int32)), inputs.get("start"))
    if stage == "draw":
        results = forward.draw(inputs["hidden"], inputs["uniforms"], inputs["settings"], state, span)
        return dict(zip(("tokens", "coarse_logits", "fine_logits"), results, strict=True))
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
