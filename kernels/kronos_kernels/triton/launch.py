"""What all the kernels share: the types of their arguments, their launch, prefetching, and the matrix product.

From Hopper on, each kernel starts while the one before it still runs. This is programmatic dependent launch, or PDL.
Every program must call `wait_for_inputs`. Until then it may only read what no kernel writes: weights, tables and a
`Span`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED: bool = triton.knobs.runtime.interpret
_MULTIPLIES_EXACTLY = tl.constexpr(INTERPRETED)

# A Block is a scalar or a tile. A Width is one of a model's dimensions: Triton compiles a separate kernel for multiples
# of 16, which it can load as vectors. A Count is any other integer, and one compiled kernel serves all its values.
# Rows are a pair: a matrix's Pointer, and a Block with the indices of some of its rows.
if TYPE_CHECKING:
    Block: TypeAlias = Any
    Pointer: TypeAlias = Any
    Rows: TypeAlias = Any
    Width: TypeAlias = Any
    Count: TypeAlias = Any
else:  # Triton's compiler evaluates annotations, and accepts only its own types.
    Block = Pointer = Rows = Width = tl.tensor
    Count = tl.int32


def kernel(function: Callable[..., None]) -> Any:
    """Make a Triton kernel of `function`, which is not specialised on its `Count` arguments.

    Its compile-time constants must come last and be named in capitals, which is how a launch tells them apart.
    """
    counts = [name for name, kind in function.__annotations__.items() if kind is Count]
    return triton.jit(function, do_not_specialize=counts)


@dataclass
class Launch:
    """A kernel with all its arguments, ready to be launched any number of times."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]  # the compile-time constants and Triton's launch options

    def __call__(self) -> None:
        """Launch it on the current stream, after compiling it if need be."""
        self.kernel[self.grid](*self.arguments, **self.constants)


@triton.jit
def wait_for_inputs(PDL: tl.constexpr) -> None:
    """With `PDL`, wait until all earlier kernels have ended, and then let the next start. So at most two run."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(rows: Pointer, length: Block, MOST: tl.constexpr) -> None:
    """Prefetch into L2 the first `length` elements, and at most MOST, of each of the `rows`.

    This is safe before `wait_for_inputs` even for data that is still being written, because L2 is never stale.
    """
    offset = tl.arange(0, MOST // 16)[None, :] * 16
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [(rows[:, None] + offset).to(tl.int64), (offset < length).to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _tf32_parts(values: Block) -> Block:
    """The high part of float32 `values`, which is all that a TF32 product reads, and the remainder."""
    high = (values.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    # Tensor cores ignore the 13 lowest bits themselves. Leaving that to them saves registers and shared memory.
    return high if _MULTIPLIES_EXACTLY else values, values - high


@triton.jit
def dot(left: Block, right: Block, total: Block) -> Block:
    """Return total + left @ right, in the precision of `right`.

    Float32 takes three TF32 products: of the operands' high parts, and of each high part with the other's remainder.
    Triton's own "tf32x3" does the same, but spends most of its instructions on rounding and on infinities. Tensor cores
    round their sums towards zero, so `total` is added outside them, where that error can't pile up.
    """
    if right.dtype == tl.float16:
        total = tl.dot(left.to(tl.float16), right, total)
    else:
        left_high, left_low = _tf32_parts(left)
        right_high, right_low = _tf32_parts(right)
        small = tl.dot(left_low, right_high, input_precision="tf32")
        if total.shape[-2] <= 16:
            # A small tile would leave the tensor cores waiting for each sum, so the three products run side by side.
            # Triton would turn a plain addition back into one chain.
            small = tl.fma(tl.dot(left_high, right_low, input_precision="tf32"), 1.0, small)
            total += tl.fma(tl.dot(left_high, right_high, input_precision="tf32"), 1.0, small)
        else:
            small = tl.dot(left_high, right_low, small, input_precision="tf32")
            total += tl.dot(left_high, right_high, small, input_precision="tf32")
    return total
