"""Raw pointers and atomics for Numba. Kernels use no arrays, so no reference count is shared between threads."""

import operator
import sys
from typing import Annotated, Any, get_type_hints

from llvmlite import ir
from numba import float32, int32, int64, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_jitable, register_model

native = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


class Pointer(types.CPointer):
    """Indexed and added to as in C."""


register_model(Pointer)(models.PointerModel)

Floats = Annotated[Any, Pointer(float32)]
Ints = Annotated[Any, Pointer(int32)]
Words = Annotated[Any, Pointer(int64)]


@intrinsic
def _advance(typing_context: Any, pointer: Any, count: Any) -> Any:
    return pointer(pointer, int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@overload(operator.add)
@overload(operator.iadd)
def _add(a, b):  # type: ignore[no-untyped-def]  # Numba wants the same signature as the lambda's
    return (lambda a, b: _advance(a, b)) if isinstance(a, Pointer) else None


@intrinsic
def pointer_to(typing_context: Any, address: Any, dtype: Any) -> Any:
    """An address, or another pointer, as a pointer to `dtype`."""
    result = Pointer(dtype.dtype)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        cast = builder.bitcast if isinstance(address, Pointer) else builder.inttoptr
        return cast(args[0], context.get_value_type(result))

    return result(address, dtype), generate


@intrinsic
def given(typing_context: Any, pointer: Any) -> Any:
    """Whether a pointer is not null."""
    return types.boolean(pointer), lambda context, builder, signature, args: cgutils.is_not_null(builder, args[0])


@intrinsic
def unpack(typing_context: Any, words: Any, layout: Any) -> Any:
    """Read a NamedTuple of ints and pointers from consecutive words."""
    hints = get_type_hints(layout.instance_class, include_extras=True).values()
    kinds = [int64 if hint is int else hint.__metadata__[0] for hint in hints]
    result = types.BaseTuple.from_types(kinds, layout.instance_class)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
        values = [builder.load(cgutils.gep(builder, args[0], i)) for i in range(len(kinds))]
        fields = [
            value if kind == int64 else builder.inttoptr(value, context.get_value_type(kind))
            for kind, value in zip(kinds, values, strict=True)
        ]
        return context.make_tuple(builder, result, fields)

    return result(words, layout), generate


@intrinsic
def atomic_read(typing_context: Any, word: Any) -> Any:
    return int64(word), lambda context, builder, signature, args: builder.load_atomic(args[0], "seq_cst", 8)


@intrinsic
def atomic_add(typing_context: Any, word: Any, amount: Any) -> Any:
    """Returns the value before."""
    return int64(word, int64), lambda context, builder, signature, args: builder.atomic_rmw("add", *args, "seq_cst")


yield_core = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", int32())


@register_jitable
def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


@register_jitable
def round_up(a: int, multiple: int) -> int:
    return (a + multiple - 1) // multiple * multiple
