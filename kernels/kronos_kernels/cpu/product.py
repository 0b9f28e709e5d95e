"""The one matrix product under both linear layers and attention: some rows times a panel of PANEL columns.

A panel is stored as [depth, PANEL], so the inner loop reads it straight through while a tile of sums stays in
registers.

In the integer products, the rows are int16 and the sums int32. Each element is a pair of neighbours along the depth,
which one instruction multiplies and adds, so they run at twice the rate of float32.
"""

from collections.abc import Callable
from typing import NamedTuple

from llvmlite import ir
from numba import types

from kronos_kernels.cpu.numba_internals import define_intrinsic, emit_rolled_loop, emit_variable, jit
from kronos_kernels.cpu.primitives import Floats, ceil_div
from kronos_kernels.cpu.vector import (
    BYTE_POINTER,
    INTEGERS,
    LANES,
    REGISTERS,
    VECTOR,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_splat,
    emit_store,
)

PANEL = 2 * LANES
# The most rows in a tile. Each takes two registers for its sums, and three or four are left for the operands.
TILE = 10 if REGISTERS == 32 else 6
_CACHE_LINE_BYTES = 64
_LEAD_BYTES = 16 << 10


class _TileOperands(NamedTuple):
    """The LLVM values that a tile works on. All but the last are as in `multiply`."""

    x: ir.Value
    x_stride: ir.Value
    panel: ir.Value
    depth: ir.Value
    out: ir.Value
    out_stride: ir.Value
    accumulate: ir.Value
    ahead: ir.Value
    pace: ir.Value  # How many bytes the prefetch moves on at each step along the depth.


def _panel_row_bytes(bits: int) -> int:
    """The size of one row of a panel, whose elements are a float32, a pair of int16 or a pair of int8."""
    return PANEL * (2 if bits == 8 else 4)


def _pairs(bits: int) -> ir.VectorType:
    """LLVM's type of LANES pairs of integers."""
    return ir.VectorType(ir.IntType(bits), 2 * LANES)


def _emit_pair_products(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
    """Add to each lane of `sums` the dot product of a pair of `a` and a pair of `b`.

    LLVM turns this pattern into pmaddwd, or into vpdpwssd where there is VNNI.
    """
    products = builder.mul(builder.sext(builder.bitcast(a, _pairs(16)), _pairs(32)), builder.sext(b, _pairs(32)))
    even = builder.shuffle_vector(products, products, INTEGERS(list(range(0, 2 * LANES, 2))))
    odd = builder.shuffle_vector(products, products, INTEGERS(list(range(1, 2 * LANES, 2))))
    return builder.add(builder.add(even, odd), sums)


def _emit_tile(builder: ir.IRBuilder, bits: int, rows: int, operands: _TileOperands) -> None:
    """Emit the product of a fixed number of `rows` and a panel."""
    is_float = bits == 32
    multiply_add: Callable[..., ir.Value]
    if is_float:
        sum_type, column_type, multiply_add = VECTOR, VECTOR, emit_fma
    else:
        sum_type, column_type, multiply_add = INTEGERS, _pairs(bits), _emit_pair_products
    x = builder.bitcast(operands.x, sum_type.element.as_pointer())
    panel = builder.bitcast(operands.panel, column_type.as_pointer())

    def at(pointer: ir.Value, index: ir.Value | int, stride: ir.Value | int = 1) -> ir.Value:
        """pointer + index * stride."""
        factors = [ir.IntType(64)(factor) if isinstance(factor, int) else factor for factor in (index, stride)]
        return builder.gep(pointer, [builder.mul(*factors)])

    # Each row has two vectors of sums, one for each half of the panel.
    targets = [at(at(operands.out, row, operands.out_stride), half * LANES) for row in range(rows) for half in range(2)]
    sums = [emit_variable(builder, sum_type) for _ in targets]
    for total in sums:
        builder.store(sum_type(None), total)
    if is_float:
        with builder.if_then(operands.accumulate):
            for total, target in zip(sums, targets, strict=True):
                builder.store(emit_load(builder, target), total)

    def emit_step(k: ir.Value) -> None:
        coming = at(builder.bitcast(operands.ahead, BYTE_POINTER), k, operands.pace)
        for line in range(0, _panel_row_bytes(bits), _CACHE_LINE_BYTES):
            emit_prefetch(builder, at(coming, line))
        columns = [builder.load(at(at(panel, k, 2), half), align=4) for half in range(2)]
        for row in range(rows):
            value = emit_splat(builder, builder.load(at(at(x, row, operands.x_stride), k)))
            for total, column in zip(sums[2 * row : 2 * row + 2], columns, strict=True):
                builder.store(multiply_add(builder, value, column, builder.load(total)), total)

    # For AMD's Zen, LLVM would unroll this loop until the rows' addresses spill, which costs a third of the speed.
    emit_rolled_loop(builder, operands.depth, emit_step)
    for total, target in zip(sums, targets, strict=True):
        result = builder.load(total)
        emit_store(builder, target, result if is_float else builder.sitofp(result, VECTOR))


def _product(bits: int) -> Callable[..., None]:
    """The product for panels of float32 (32 `bits`), int16 or int8."""
    row_bytes = _panel_row_bytes(bits)

    def emit_any_tile(builder: ir.IRBuilder, rows: ir.Value, *operands: ir.Value) -> None:
        """Sums stay in registers only if their number is fixed, so each number of rows gets code of its own."""
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for count in range(1, TILE + 1):
            block = builder.append_basic_block()
            switch.add_case(count, block)
            builder.position_at_end(block)
            _emit_tile(builder, bits, count, _TileOperands(*operands))
            builder.branch(done)
        builder.position_at_end(done)

    tile = define_intrinsic(types.void, emit_any_tile)

    @jit
    def multiply(
        x: Floats,
        x_stride: int,
        rows: int,
        panel: Floats,
        depth: int,
        out: Floats,
        out_stride: int,
        accumulate: bool,
        ahead: Floats,
    ) -> None:
        """out[rows, PANEL] = x[rows, depth] @ panel[depth, PANEL].

        Args:
            x: the rows.
            x_stride: the distance between two rows of `x`, in 32-bit words.
            rows: how many rows there are.
            panel: the columns.
            depth: how many elements a row has.
            out: where the float32 result goes.
            out_stride: the distance between two rows of `out`.
            accumulate: whether to add to what `out` holds. Only the float32 product can.
            ahead: the panel that comes next. It is prefetched at an even pace, so that memory traffic overlaps with
                arithmetic.
        """
        tiles = ceil_div(rows, TILE)
        pace = ceil_div(row_bytes, tiles)
        if tiles == 1 and depth * row_bytes > _LEAD_BYTES:
            # A single tile reads its panel only once. Prefetching a short way ahead of itself, and not a whole panel,
            # leaves less that is read cold and less that is fetched in vain.
            ahead = panel + _LEAD_BYTES // 4
        for tiles_left in range(tiles, 0, -1):
            # Tiles are of even size, because a short one has too few sums to hide the latency of adding to them.
            count = ceil_div(rows, tiles_left)
            tile(count, x, x_stride, panel, depth, out, out_stride, accumulate, ahead, pace)
            x += count * x_stride
            out += count * out_stride
            ahead += depth * pace // 4
            rows -= count

    return multiply


multiply = _product(32)
multiply_int16 = _product(16)
multiply_int8 = _product(8)
