"""Running an exported bundle, on ONNX Runtime or TensorRT. Nothing here imports torch or numba."""

from typing import Any


def open_bundle(*arguments: Any) -> Any:
    """Call `kronos_rt.backends.bundle.opening.open_bundle`, which callers should import directly."""
    from kronos_rt.backends.bundle import opening

    return opening.open_bundle(*arguments)
