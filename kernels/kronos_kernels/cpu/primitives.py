"""Raw pointers, atomic operations and integer helpers for compiled code.

Kernels take pointers and never arrays, so that threads share no reference count. A pointer is indexed and added to as
in C, and nothing checks its bounds.
"""

import operator
import sys
from typing import Annotated, Any

from llvmlite import ir
from numba import float32, int32, int64, types
from numba.extending import overload, register_jitable

from kronos_kernels.cpu.numba_internals import Pointer, advance, define_intrinsic

Floats = Annotated[Any, Pointer(float32)]
Ints = Annotated[Any, Pointer(int32)]
Words = Annotated[Any, Pointer(int64)]
Elements = Any  # A pointer to any type. A function that takes one is compiled for each type that it is called with.


# This has no annotations, because Numba wants its signature to equal the lambda's.
@overload(operator.add)
@overload(operator.iadd)
def _add(pointer, count):  # type: ignore[no-untyped-def]
    if isinstance(pointer, Pointer):
        return lambda pointer, count: advance(pointer, count)
    return None


def size_of(element: ir.Type) -> int:
    """The bytes of one `element`, which is LLVM's float or one of its integer types."""
    return 4 if element == ir.FloatType() else element.width // 8


# not_null(pointer) tells whether an optional array was given.
not_null = define_intrinsic(
    types.boolean, lambda builder, pointer: builder.icmp_unsigned("!=", pointer, pointer.type(None))
)
# element_bytes(pointer) returns the size of what it points to.
element_bytes = define_intrinsic(int64, lambda builder, pointer: ir.IntType(64)(size_of(pointer.type.pointee)))
# atomic_read(word) returns the int64 at that address.
atomic_read = define_intrinsic(int64, lambda builder, word: builder.load_atomic(word, "seq_cst", 8))
# atomic_add(word, amount) returns the value from before the addition.
atomic_add = define_intrinsic(int64, lambda builder, word, amount: builder.atomic_rmw("add", word, amount, "seq_cst"))
# yield_core() lets the operating system run another thread on this core.
yield_core = types.ExternalFunction("SwitchToThread" if sys.platform == "win32" else "sched_yield", int32())


@register_jitable
def ceil_div(total: int, size: int) -> int:
    """`total` / `size`, rounded up. Python and compiled code can both call it."""
    return (total + size - 1) // size


@register_jitable
def round_up(value: int, multiple: int) -> int:
    """The least multiple of `multiple` that is not below `value`. Python and compiled code can both call it."""
    return (value + multiple - 1) // multiple * multiple
