"""How the work of a kernel is cut into tiles, each of which is one Triton program.

The rules come from counting bytes and programs, and none has been timed on a GPU. They depend only on the shapes and
the GPU, never on a timing, so the same call rounds the same way in every process.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

HEAD_CHUNK = 64  # A wider head is multiplied in chunks, and each chunk of its output has programs of its own.
_FAST_TF32 = (80, 90, 100, 103)  # These are data-centre chips. On the others, TF32 is no faster than float32.
_BLAS_ROWS = 1024
FEW_ROWS = 64  # Up to this many rows, a product is bound by latency.
_ALL_REGISTERS = 255  # Unless a limit is given, the assembler spills a few registers to reach a rounder number.


class GpuInfo(NamedTuple):
    """What the choice of tiles depends on."""

    capability: int  # 90 for sm 90, and 0 for the interpreter
    multiprocessors: int
    blas_rows: int | None = None  # Float32 products of at least this many rows go to cuBLAS. None means never.

    @classmethod
    def of(cls, capability: int, multiprocessors: int) -> "GpuInfo":
        """Describe a real GPU with this compute `capability` and number of `multiprocessors`."""
        return cls(capability, multiprocessors, None if capability in _FAST_TF32 else _BLAS_ROWS)

    def variants(self) -> list["GpuInfo"]:
        """This GPU, then imaginary ones on which a small job takes the tiles that a large job takes on this one."""
        one_multiprocessor = self._replace(multiprocessors=1)
        variants = [self, one_multiprocessor]
        if self.blas_rows:
            variants.append(one_multiprocessor._replace(blas_rows=MEDIUM.ROWS))
        return list(dict.fromkeys(variants))

    @property
    def has_pdl(self) -> bool:
        """Whether it has programmatic dependent launch, by which a kernel starts before the one before it ends."""
        return self.capability >= 90

    @property
    def has_tensor_memory(self) -> bool:
        """Whether Triton would keep the sums of a tile of 64 rows or more in tensor memory, as on a B200 or a B300.

        There, some versions that we support give wrong results when a loop chains two products through one sum
        (triton-lang/triton#10821). Tiles of fewer rows multiply as on an A100, so we keep to them.
        """
        return 100 <= self.capability < 120

    def is_short_of_registers(self, half: bool) -> bool:
        """Whether a product needs smaller tiles, in float16 if `half` and otherwise in float32.

        Only Hopper multiplies from shared memory. Elsewhere, both TF32 parts of each float32 operand take registers.
        """
        return not half and self.capability != 90


class ProductTile(NamedTuple):
    """The tile of a matrix product. The fields are named like the arguments of the kernels and of Triton's launch."""

    ROWS: int
    COLUMNS: int
    DEPTH: int  # the inputs that one turn of the loop multiplies
    SPLIT_K: int  # the warps that each take DEPTH of the inputs, or 1 if the warps share out the tile instead
    num_warps: int
    num_stages: int = 1  # product.py says why it doesn't use Triton's pipeline.
    maxnreg: int = _ALL_REGISTERS


class AttentionTile(NamedTuple):
    """The tile of attention. The fields are named like the arguments of the kernel and of Triton's launch."""

    ROWS: int
    KEYS: int
    SPLITS: int  # the most programs that may share out a tile's keys
    num_warps: int
    num_stages: int
    maxnreg: int = _ALL_REGISTERS


class TokenTile(NamedTuple):
    """The tile of the kernels that pack, unpack and embed tokens."""

    ROWS: int
    COLUMNS: int
    num_warps: int


class SampleTile(NamedTuple):
    """The tile of the sampler, which is one path's logits."""

    PADDED_VOCABULARY: int
    num_warps: int


# A product of a few rows is bound by latency, so it gets many narrow programs, each with 512 inputs in flight at once.
# Four warps take at most half of a multiprocessor's registers, so the next kernel can start beside them and prefetch
# its weights.
FEW = ProductTile(ROWS=16, COLUMNS=16, DEPTH=128, SPLIT_K=4, num_warps=4)
FEW_NARROW = FEW._replace(COLUMNS=8)
FEW_SHALLOW = FEW._replace(DEPTH=64)
_LONGEST_DEEP_ROW = 1024  # On sm 120, the deeper tile spills when it rotates longer rows in float16.
EMBEDDING = FEW._replace(DEPTH=32, SPLIT_K=8, num_warps=8)  # Each input takes seven loads, which all need registers.
MEDIUM = ProductTile(ROWS=64, COLUMNS=32, DEPTH=32, SPLIT_K=1, num_warps=4)
LARGE = ProductTile(ROWS=128, COLUMNS=64, DEPTH=32, SPLIT_K=1, num_warps=8)
LARGE_SHALLOW = LARGE._replace(DEPTH=16)
MEDIUM_SHORT = MEDIUM._replace(ROWS=32, COLUMNS=64)
LARGE_SHORT = LARGE._replace(ROWS=32, COLUMNS=128)
THIN = ProductTile(ROWS=32, COLUMNS=32, DEPTH=32, SPLIT_K=1, num_warps=4)  # to or from bars and bits
EPILOGUE = ProductTile(ROWS=16, COLUMNS=128, DEPTH=128, SPLIT_K=1, num_warps=4)  # what follows a product by cuBLAS

STEP = AttentionTile(ROWS=16, KEYS=64, SPLITS=16, num_warps=4, num_stages=2)
STEP_SHORT = STEP._replace(KEYS=32)  # More keys would spill on a GPU that is short of registers.
STEP_WIDE = STEP_SHORT._replace(num_stages=1)  # The loop over a head's chunks leaves no registers for a second stage.
FLASH = AttentionTile(ROWS=64, KEYS=32, SPLITS=1, num_warps=4, num_stages=2)
FLASH_SHORT = FLASH._replace(ROWS=32)


def product_tile(gpu: GpuInfo, rows: int, inputs: int, outputs: int, paired: bool, half: bool) -> ProductTile:
    """Choose the tile for [rows, inputs] times [inputs, outputs] on `gpu`.

    `paired` says that outputs are joined in pairs, by SwiGLU or rotation. `half` says that the weights are float16.
    """
    if min(inputs, outputs) < 16:
        return THIN
    if rows <= FEW_ROWS:
        if paired and half and gpu.capability >= 120 and inputs > _LONGEST_DEEP_ROW:
            return FEW_SHALLOW
        is_wide = paired or rows > FEW.ROWS or outputs > FEW_NARROW.COLUMNS * gpu.multiprocessors
        return _no_deeper_than(inputs, FEW if is_wide else FEW_NARROW)
    if cdiv(rows, LARGE.ROWS) * cdiv(outputs, LARGE.COLUMNS) < gpu.multiprocessors:
        return MEDIUM_SHORT if gpu.has_tensor_memory else MEDIUM
    if gpu.has_tensor_memory:
        return LARGE_SHORT
    return LARGE_SHALLOW if gpu.is_short_of_registers(half) else LARGE


def fused_tile(inputs: int, embeds: bool) -> ProductTile:
    """The tile of a kernel in fused.py, for rows of so many `inputs`. `embeds` says that they come from tables."""
    return _no_deeper_than(inputs, EMBEDDING if embeds else FEW)


def _no_deeper_than(inputs: int, tile: ProductTile) -> ProductTile:
    return tile._replace(DEPTH=min(tile.DEPTH, max(next_power_of_2(inputs) // tile.SPLIT_K, 16)))


def attention_tile(gpu: GpuInfo, series_heads: int, paths: int, count: int, size: int, half: bool) -> AttentionTile:
    """Choose the tile for attention.

    Args:
        gpu: the GPU.
        series_heads: the number of series times the number of heads.
        paths: the paths of each series.
        count: the new positions of each path.
        size: the size of a head.
        half: whether the cache is float16.
    """
    if size > HEAD_CHUNK:
        return STEP_WIDE
    flash = FLASH_SHORT if gpu.is_short_of_registers(half) or gpu.has_tensor_memory else FLASH
    fills_gpu = series_heads * cdiv(paths * count, flash.ROWS) >= gpu.multiprocessors
    # Each row of a tile is multiplied by the keys of all the tile's paths, so short paths keep to the small tile.
    if count > STEP.ROWS and fills_gpu:
        return flash
    return STEP_SHORT if gpu.is_short_of_registers(half) else STEP


def token_tile() -> TokenTile:
    """The tile of the kernels that pack, unpack and embed tokens."""
    return TokenTile(ROWS=16, COLUMNS=64, num_warps=4)


def sample_tile(vocabulary: int) -> SampleTile:
    """The tile for drawing from a `vocabulary` of this size, in which a thread has about eight logits."""
    padded = next_power_of_2(vocabulary)
    return SampleTile(padded, num_warps=min(max(padded // 256, 1), 16))


def attention_splits(gpu: GpuInfo, tile: AttentionTile, tiles: int) -> int:
    """How many programs share each of `tiles` tiles like `tile`, so that together they about fill the `gpu`."""
    return max(1, min(tile.SPLITS, gpu.multiprocessors // tiles))
