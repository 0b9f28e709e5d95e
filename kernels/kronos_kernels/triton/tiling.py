"""How work is cut into programs. The rules come from counting bytes and programs; none has been timed on a card.

They depend on shapes and the card alone, never on a timing, so the same call rounds the same way in every process.
"""

from typing import NamedTuple

HEAD_CHUNK = 64  # a wider head is multiplied in chunks, and each chunk of its output has programs of its own
MOST_SPLITS = 16
_FAST_TF32 = (80, 90, 100, 103)  # data-centre chips; on the others TF32 is no faster than float32


class Card(NamedTuple):
    capability: int  # 90 for sm 90; 0 for the interpreter
    processors: int
    blas_rows: int | None = None  # float32 products of this many rows go to cuBLAS

    @classmethod
    def of(cls, capability: int, processors: int) -> "Card":
        return cls(capability, processors, None if capability in _FAST_TF32 else 1024)

    def variants(self) -> list["Card"]:
        """This card, then others on which a small job takes the kernels that a large one takes on this."""
        crowded = self._replace(processors=1)
        return list(dict.fromkeys([self, crowded, *([crowded._replace(blas_rows=MEDIUM.ROWS)] if self.blas_rows else [])]))

    @property
    def starts_early(self) -> bool:
        return self.capability >= 90


class ProductTile(NamedTuple):
    """Named as the kernels and Triton take them."""

    ROWS: int
    COLUMNS: int
    DEPTH: int
    PARTS: int  # warps that each take DEPTH of the inputs, or 1 where the warps share out the tile instead
    num_warps: int
    num_stages: int


class AttentionTile(NamedTuple):
    ROWS: int
    KEYS: int
    SPLITS: int  # the most programs that may share a tile's keys
    num_warps: int
    num_stages: int


# A few rows are bound by latency: many narrow programs, each with 512 inputs in flight at once.
FEW = ProductTile(16, 16, 64, 8, 8, 2)
FEW_NARROW = FEW._replace(COLUMNS=8)
MEDIUM = ProductTile(64, 32, 64, 1, 4, 3)
LARGE = ProductTile(128, 64, 32, 1, 8, 3)
THIN = ProductTile(32, 32, 32, 1, 4, 3)  # to or from bars and bits
FINISH = ProductTile(16, 256, 128, 1, 8, 1)  # what follows a product by cuBLAS

STEP = AttentionTile(16, 64, MOST_SPLITS, 8, 2)
FLASH = AttentionTile(64, 32, 1, 4, 2)


def parts(total: int, size: int) -> int:
    return -(-total // size)


def product_tile(card: Card, rows: int, inputs: int, outputs: int, paired: bool) -> ProductTile:
    if min(inputs, outputs) < 16:
        return THIN
    if rows <= MEDIUM.ROWS:
        return FEW if paired or rows > FEW.ROWS or outputs > FEW_NARROW.COLUMNS * card.processors else FEW_NARROW
    return LARGE if parts(rows, LARGE.ROWS) * parts(outputs, LARGE.COLUMNS) >= card.processors else MEDIUM


def attention_tile(card: Card, series_heads: int, paths: int, count: int, size: int) -> AttentionTile:
    """Each row of a tile multiplies all its paths' keys, so single positions keep to the small tile."""
    fills = series_heads * parts(paths * count, FLASH.ROWS) >= card.processors
    return FLASH if count > STEP.ROWS and size <= HEAD_CHUNK and fills else STEP


def attention_splits(card: Card, tile: AttentionTile, tiles: int) -> int:
    """Programs for each of `tiles`, so that they about fill the card."""
    return max(1, min(tile.SPLITS, card.processors // tiles))
