"""What all the kernels share: their argument types, their first instructions, and their one product.

From Hopper on, each kernel starts while the one before it still runs (`EARLY`: programmatic dependent launch). Every
program must call `wait_for_inputs`, and until then may only read what no kernel writes: weights, tables and a `Span`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED: bool = triton.knobs.runtime.interpret

# A Block is a scalar or a tile. A Width is a model's dimension: Triton compiles apart for multiples of 16, which it
# loads as vectors. A Count is any other integer, and no value of it compiles anew.
if TYPE_CHECKING:
    Block: TypeAlias = Any
    Pointer: TypeAlias = Any
    Width: TypeAlias = Any
    Count: TypeAlias = Any
else:  # the compiler evaluates annotations, and takes only its own types
    Block = Pointer = Width = tl.tensor
    Count = tl.int32


def kernel(function: Callable[..., None]) -> Any:
    counts = [name for name, kind in function.__annotations__.items() if kind is Count]
    return triton.jit(function, do_not_specialize=counts)


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]

    def __call__(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.constants)


@triton.jit
def wait_for_inputs(EARLY: tl.constexpr) -> None:
    """Wait until all earlier kernels have ended, then let the next one start. So at most two are in flight."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(rows: Pointer, wanted: Block, length: Block, MOST: tl.constexpr) -> None:
    """Ask for each row's first `length` elements, up to MOST, in the L2 cache. That cache is never stale."""
    offset = tl.arange(0, MOST // 16)[None, :] * 16
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [(rows[:, None] + offset).to(tl.int64), (wanted[:, None] & (offset < length)).to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def dot(left: Block, right: Block, total: Block) -> Block:
    """total + left @ right, in the precision of `right`. Three TF32 products make one of float32 accuracy."""
    return tl.dot(left.to(right.dtype), right, total, input_precision="tf32x3")
