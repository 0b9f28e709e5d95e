"""How work is cut into programs. The rules come from counting bytes and programs; none has been timed on a card.

They depend on shapes and the card alone, never on a timing, so the same call rounds the same way in every process.
"""

from typing import NamedTuple

HEAD_CHUNK = 64  # a wider head is multiplied in chunks, and each chunk of its output has programs of its own
MOST_SPLITS = 16
_FAST_TF32 = (80, 90, 100, 103)  # data-centre chips; on the others TF32 is no faster than float32
_ALL_REGISTERS = 255  # with no limit named, the assembler spills a few to reach a rounder number


class GpuInfo(NamedTuple):
    capability: int  # 90 for sm 90; 0 for the interpreter
    processors: int
    blas_rows: int | None = None  # float32 products of this many rows go to cuBLAS

    @classmethod
    def of(cls, capability: int, processors: int) -> "GpuInfo":
        return cls(capability, processors, None if capability in _FAST_TF32 else 1024)

    def variants(self) -> list["GpuInfo"]:
        """This card, then others on which a small job takes the kernels that a large one takes on this."""
        crowded = self._replace(processors=1)
        return list(
            dict.fromkeys([self, crowded, *([crowded._replace(blas_rows=MEDIUM.ROWS)] if self.blas_rows else [])])
        )

    @property
    def starts_early(self) -> bool:
        return self.capability >= 90

    def is_cramped(self, half: bool) -> bool:
        """Hopper alone multiplies from shared memory. Elsewhere both parts of each float32 operand take registers."""
        return not half and self.capability != 90


class ProductTile(NamedTuple):
    """Named as the kernels and Triton take them."""

    ROWS: int
    COLUMNS: int
    DEPTH: int
    PARTS: int  # warps that each take DEPTH of the inputs, or 1 where the warps share out the tile instead
    num_warps: int
    num_stages: int
    maxnreg: int = _ALL_REGISTERS


class AttentionTile(NamedTuple):
    ROWS: int
    KEYS: int
    SPLITS: int  # the most programs that may share a tile's keys
    num_warps: int
    num_stages: int
    maxnreg: int = _ALL_REGISTERS


# A few rows are bound by latency: many narrow programs, each with 256 inputs in flight at once. Four warps take at
# most half of a processor's registers, so the next kernel can start beside them and fetch its weights.
FEW = ProductTile(16, 16, 64, 4, 4, 1)
FEW_NARROW = FEW._replace(COLUMNS=8)
MEDIUM = ProductTile(64, 32, 32, 1, 4, 1)
LARGE = ProductTile(128, 64, 32, 1, 8, 1)
LARGE_SHALLOW = LARGE._replace(DEPTH=16)
THIN = ProductTile(32, 32, 32, 1, 4, 1)  # to or from bars and bits
FINISH = ProductTile(16, 128, 128, 1, 4, 1)  # what follows a product by cuBLAS

STEP = AttentionTile(16, 64, MOST_SPLITS, 4, 2)
STEP_SHORT = STEP._replace(KEYS=32)  # more keys spill on a cramped card
STEP_WIDE = STEP_SHORT._replace(num_stages=1)  # the loop over a head's chunks has no registers for a second stage
FLASH = AttentionTile(64, 32, 1, 4, 2)
FLASH_SHORT = FLASH._replace(ROWS=32)


def parts(total: int, size: int) -> int:
    return -(-total // size)


def product_tile(card: GpuInfo, rows: int, inputs: int, outputs: int, paired: bool, half: bool) -> ProductTile:
    if min(inputs, outputs) < 16:
        return THIN
    if rows <= MEDIUM.ROWS:
        return FEW if paired or rows > FEW.ROWS or outputs > FEW_NARROW.COLUMNS * card.processors else FEW_NARROW
    if parts(rows, LARGE.ROWS) * parts(outputs, LARGE.COLUMNS) < card.processors:
        return MEDIUM
    return LARGE_SHALLOW if card.is_cramped(half) else LARGE


def attention_tile(card: GpuInfo, series_heads: int, paths: int, count: int, size: int, half: bool) -> AttentionTile:
    """Each row of a tile multiplies all its paths' keys, so single positions keep to the small tile."""
    flash = FLASH_SHORT if card.is_cramped(half) else FLASH
    fills = series_heads * parts(paths * count, flash.ROWS) >= card.processors
    if size > HEAD_CHUNK:
        return STEP_WIDE
    if count > STEP.ROWS and fills:
        return flash
    return STEP_SHORT if card.is_cramped(half) else STEP


def attention_splits(card: GpuInfo, tile: AttentionTile, tiles: int) -> int:
    """Programs for each of `tiles`, so that they about fill the card."""
    return max(1, min(tile.SPLITS, card.processors // tiles))
