"""The one matrix product under linear layers and attention: some rows times a panel of PANEL columns.

A panel is stored [depth, PANEL], so the inner loop reads it straight through while a tile of sums stays in registers.
In the integer products each element is a pair of neighbours along the depth, which one instruction multiplies and adds:
twice the rate of float32. Their rows are int16, and their sums int32.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from kronos_kernels.cpu.native import Floats, ceil_div, native
from kronos_kernels.cpu.vector import (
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
TILE = 10 if REGISTERS == 32 else 6  # rows: two sums each, and three or four registers for the operands
_LEAD_BYTES = 16 << 10


def _pairs(bits: int) -> ir.VectorType:
    return ir.VectorType(ir.IntType(bits), 2 * LANES)


def _emit_pair_products(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, sums: ir.Value) -> ir.Value:
    """LLVM makes pmaddwd of this, or vpdpwssd where there is VNNI."""
    products = builder.mul(builder.sext(builder.bitcast(a, _pairs(16)), _pairs(32)), builder.sext(b, _pairs(32)))
    even, odd = (builder.shuffle_vector(products, products, INTEGERS([*range(i, 2 * LANES, 2)])) for i in range(2))
    return builder.add(builder.add(even, odd), sums)


def _keep_rolled(builder: ir.IRBuilder, loop_end: ir.Block) -> None:
    """For Zen, LLVM unrolls a tile's loop until the rows' addresses spill, which costs a third of the speed."""
    module = builder.module
    hints = ir.MDValue(module, [], str(len(module.metadata)))
    hints.operands = hints, module.add_metadata(["llvm.loop.unroll.disable"])  # a loop's node begins with itself
    loop_end.terminator.set_metadata("llvm.loop", hints)


def _emit_tile(builder: ir.IRBuilder, bits: int, rows: int, args: list[ir.Value]) -> None:
    a, a_stride, panel, depth, out, out_stride, resume, ahead, pace = args
    word, exact = depth.type, bits == 32
    sum_type, column_type, add = (VECTOR, VECTOR, emit_fma) if exact else (INTEGERS, _pairs(bits), _emit_pair_products)
    a, panel = builder.bitcast(a, sum_type.element.as_pointer()), builder.bitcast(panel, column_type.as_pointer())

    def at(pointer: ir.Value, index: ir.Value | int, stride: ir.Value | int = 1) -> ir.Value:
        return builder.gep(pointer, [builder.mul(*(word(n) if isinstance(n, int) else n for n in (index, stride)))])

    targets = [at(at(out, row, out_stride), half * LANES) for row in range(rows) for half in range(2)]
    sums = [cgutils.alloca_once(builder, sum_type) for _ in targets]
    for total in sums:
        builder.store(sum_type(None), total)
    if exact:
        with builder.if_then(resume):
            for total, target in zip(sums, targets, strict=True):
                builder.store(emit_load(builder, target), total)
    with cgutils.for_range(builder, depth) as loop:
        k = loop.index
        coming = at(builder.bitcast(ahead, cgutils.voidptr_t), k, pace)
        for line in range(0, panel_row_bytes(bits), 64):
            emit_prefetch(builder, at(coming, line))
        columns = [builder.load(at(at(panel, k, 2), half), align=4) for half in range(2)]
        for row in range(rows):
            value = emit_splat(builder, builder.load(at(at(a, row, a_stride), k)))
            for total, column in zip(sums[2 * row : 2 * row + 2], columns, strict=True):
                builder.store(add(builder, value, column, builder.load(total)), total)
        loop_end = builder.block
    _keep_rolled(builder, loop_end)
    for total, target in zip(sums, targets, strict=True):
        emit_store(builder, target, builder.load(total) if exact else builder.sitofp(builder.load(total), VECTOR))


def panel_row_bytes(bits: int) -> int:
    return PANEL * min(bits // 4, 4)


def _product(bits: int) -> Callable[..., None]:
    """The product for panels of float32, int16 or int8."""
    row_bytes = panel_row_bytes(bits)

    @intrinsic
    def tile(typing_context: Any, rows: Any, operands: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> Any:
            values = cgutils.unpack_tuple(builder, args[1])
            done = builder.append_basic_block()
            switch = builder.switch(args[0], done)
            for count in range(1, TILE + 1):
                block = builder.append_basic_block()
                switch.add_case(count, block)
                builder.position_at_end(block)
                _emit_tile(builder, bits, count, values)
                builder.branch(done)
            builder.position_at_end(done)
            return context.get_dummy_value()

        return types.void(int64, operands), generate

    @native
    def multiply(
        a: Floats,
        a_stride: int,
        rows: int,
        panel: Floats,
        depth: int,
        out: Floats,
        out_stride: int,
        resume: bool,
        ahead: Floats,
    ) -> None:
        """out[rows, PANEL] = a[rows, depth] panel, added to what `out` holds if `resume` (float32 only).

        Meanwhile the panel at `ahead` is fetched at an even pace, so that memory and arithmetic overlap. A single
        tile reads its panel only once, so it fetches _LEAD_BYTES ahead of itself instead: less is then cold or unused.
        """
        tiles = ceil_div(rows, TILE)
        pace = ceil_div(row_bytes, tiles)  # bytes fetched at each depth
        if tiles == 1 and depth * row_bytes > _LEAD_BYTES:
            ahead = panel + _LEAD_BYTES // 4
        for left in range(tiles, 0, -1):
            count = ceil_div(rows, left)  # even tiles: a short one would wait on its own sums
            tile(count, (a, a_stride, panel, depth, out, out_stride, resume, ahead, pace))
            a += count * a_stride
            out += count * out_stride
            ahead += depth * pace // 4
            rows -= count

    return multiply


multiply, multiply_int16, multiply_int8 = map(_product, (32, 16, 8))
