"""Opening the Triton backend: whether a GPU can run it, and a check that it gives the right numbers there."""

from typing import TYPE_CHECKING

import torch

from kronos_kernels.reference import ReferenceKernels
from kronos_rt.engine.compare import compare, random_window
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.graph_cache import out_of_memory_errors
from kronos_rt.errors import BackendError, OptionError
from kronos_rt.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    from kronos_kernels.triton import TritonKernels

PRECISIONS = ("float32", "float16")
OLDEST_CAPABILITY = (8, 0)
OLDEST_TRITON = (3, 6)
_INSTEAD = 'Use backend="torch"'
# The check at load is just large enough to have several blocks of keys, more rows than a step has, and a step that
# reads the suffix of its path.
_CHECK_LOOKBACK, _CHECK_HORIZON, _CHECK_PATHS = 100, 3, 3


def default_backend(device: str) -> str:
    """The backend that "auto" stands for on `device`: "triton" if it can run there, and otherwise "torch".

    For the device "auto" it is "cpu" if PyTorch finds no GPU.

    Raises:
        OptionError: if PyTorch knows no such device.
    """
    if device == "auto" and not torch.cuda.is_available():
        return "cpu"
    chosen = _torch_device(device)
    return "triton" if chosen.type == "cuda" and not _obstacle(chosen) else "torch"


def open_triton(checkpoint: Checkpoint, device: str, precision: str) -> Engine:
    """Open an engine on the Triton kernels, and check its numbers against plain PyTorch on the same device.

    Args:
        checkpoint: the weights.
        device: "auto", "cuda" or the like of "cuda:1". Triton's interpreter takes "cpu".
        precision: "float32" or "float16".

    Raises:
        OptionError: for an unknown device or precision.
        BackendError: if Triton can't run there, the device is full, or the check fails.
    """
    if precision not in PRECISIONS:
        raise OptionError(f"precision must be {' or '.join(PRECISIONS)} on backend 'triton', not {precision!r}")
    chosen = _torch_device(device)
    obstacle = _obstacle(chosen)
    if obstacle:
        raise BackendError(f"backend 'triton' can't run on device {str(chosen)!r}: {obstacle}. {_INSTEAD}")
    from kronos_kernels.triton import TritonKernels

    with out_of_memory_errors():
        kernels = TritonKernels(chosen, half=precision == "float16")
        engine = Engine(Forward(checkpoint, kernels), "triton")
        with kernels.entered():
            _check_against_torch(engine, kernels, checkpoint, precision)
    return engine


def _check_against_torch(engine: Engine, kernels: "TritonKernels", checkpoint: Checkpoint, precision: str) -> None:
    """Score one short forecast with each family of tiles, and raise BackendError if any disagrees with PyTorch."""
    oracle = Engine(Forward(checkpoint, ReferenceKernels(kernels.device)), "torch")
    horizon = min(_CHECK_HORIZON, engine.context)
    window = random_window(min(_CHECK_LOOKBACK, engine.context), horizon)
    for variant in kernels.gpu.variants():
        # Scoring records its passes anew each time and then drops them, so no later call gets a variant's tiles.
        with kernels.tiled_for(variant):
            comparison = compare(engine, oracle, window, horizon=horizon, paths=_CHECK_PATHS, precision=precision)
        if comparison.failures:
            raise BackendError(
                f"backend 'triton' in {precision} disagrees with PyTorch on this device and model: "
                f"{', '.join(comparison.failures)}. {_INSTEAD}"
            )


def _torch_device(name: str) -> torch.device:
    try:
        return torch.device("cuda" if name == "auto" else name)
    except RuntimeError:
        raise OptionError(f"device must be auto, cpu, cuda or the like of cuda:1, not {name!r}") from None


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _obstacle(device: torch.device) -> str | None:
    """Why the Triton kernels can't run on `device`, or None if they can."""
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than {_dotted(OLDEST_TRITON)}"
    from kronos_kernels.triton import INTERPRETED

    if INTERPRETED:
        return None if device.type == "cpu" else 'TRITON_INTERPRET is set, and the interpreter needs device="cpu"'
    if device.type != "cuda":
        return "it needs an NVIDIA GPU (or TRITON_INTERPRET=1, which is for tests)"
    if not torch.cuda.is_available() or torch.version.hip or (device.index or 0) >= torch.cuda.device_count():
        return "PyTorch finds no such NVIDIA GPU"
    capability = torch.cuda.get_device_capability(device)
    if capability < OLDEST_CAPABILITY:
        return f"its compute capability is {_dotted(capability)}, under {_dotted(OLDEST_CAPABILITY)}"
    try:
        # Reading this starts Triton's driver, which builds a launcher and needs a C compiler for that.
        triton.runtime.driver.active  # noqa: B018
    except Exception as error:
        return f"Triton can't start ({' '.join(str(error).split())})"
    return None
