"""Numba for the arithmetic around the model, which Python and the native library share.

A `jitable` function is plain Python over arrays that its caller owns. It allocates nothing, so it can be linked into a
library that has no Numba runtime. It uses only operations that IEEE 754 rounds exactly, in a fixed order, so it gives
the same bits on every CPU.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from numbers import Number
from types import FunctionType
from typing import Annotated, Any, TypeVar, cast, get_type_hints

import numpy as np

from kronos_rt.errors import BackendError

try:
    from kronos_kernels.cpu.numba_internals import (
        compile_entry_point,
        register_with_views,
        register_without_runtime,
        types,
    )
except ImportError as error:  # Its message names an unsupported version of Numba, and the command that mends it.
    raise BackendError(str(error)) from error

Function = TypeVar("Function", bound=Callable[..., Any])

# Inputs may be read-only, and any array may have any strides, so that no call ever compiles a second variant.
Float64Vector = Annotated[np.ndarray, types.Array(types.float64, 1, "A", readonly=True)]
Float64Matrix = Annotated[np.ndarray, types.Array(types.float64, 2, "A", readonly=True)]
Float32Matrix = Annotated[np.ndarray, types.Array(types.float32, 2, "A", readonly=True)]
Int64Vector = Annotated[np.ndarray, types.Array(types.int64, 1, "A", readonly=True)]
Int32Matrix = Annotated[np.ndarray, types.Array(types.int32, 2, "A", readonly=True)]
ByteVector = Annotated[np.ndarray, types.Array(types.uint8, 1, "A", readonly=True)]
Float64VectorOut = Annotated[np.ndarray, types.Array(types.float64, 1, "A")]
Float64MatrixOut = Annotated[np.ndarray, types.Array(types.float64, 2, "A")]
Float32MatrixOut = Annotated[np.ndarray, types.Array(types.float32, 2, "A")]
Int32MatrixOut = Annotated[np.ndarray, types.Array(types.int32, 2, "A")]

_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}


def jitable(function: Function) -> Function:
    """Let compiled code call `function`, which is returned unchanged."""
    return cast(Function, register_without_runtime(function))


def jitable_with_views(function: Function) -> Function:
    """Do as `jitable`, for a function that makes arrays out of raw memory or returns views. It still allocates none."""
    return cast(Function, register_with_views(function))


def entry_point(function: Function) -> Function:
    """Return a way to call a `jitable` function from Python as machine code.

    It is compiled at its first call, for the types that its annotations give, or else read from the disk cache.
    """

    @cache
    def machine_code() -> Callable[..., Any]:
        # Numba's disk cache notices changes in this file alone, but its key includes the variables of a closure.
        source_hash = hashlib.sha256(repr(_definition(function)).encode()).hexdigest()[:16]

        def call(arguments: tuple[Any, ...]) -> Any:
            _ = source_hash
            return function(*arguments)

        call.__qualname__ = function.__qualname__  # It names the cache file.
        hints = get_type_hints(function, include_extras=True)
        argument_types = [_numba_type(hint) for name, hint in hints.items() if name != "return"]
        return compile_entry_point(call, (types.Tuple(argument_types),))

    return cast(Function, lambda *arguments: machine_code()(arguments))


def _definition(value: Any) -> Any:
    """Return what decides the machine code of a function: its bytecode, and each constant and function that it uses."""
    if not isinstance(value, FunctionType):
        return value if isinstance(value, Number | tuple) else getattr(value, "_fields", None)
    code, namespace = value.__code__, value.__globals__
    used = [_definition(namespace[name]) for name in code.co_names if name in namespace]
    return code.co_code, code.co_consts, code.co_names, used


def _numba_type(hint: Any) -> types.Type:
    if hint in _SCALARS:
        return _SCALARS[hint]
    return hint.__metadata__[0]
