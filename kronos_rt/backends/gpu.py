"""Opening the backends that need PyTorch: whether a device can run them, and a check of their numbers on a GPU."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from kronos_kernels.reference import ReferenceKernels
from kronos_rt.backends import driver
from kronos_rt.engine.compare import compare, random_window
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.graph_cache import first_line, out_of_memory_errors
from kronos_rt.errors import BackendError, KronosError, OptionError
from kronos_rt.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    from kronos_kernels.triton import TritonKernels

TRITON_PRECISIONS = ("float32", "float16")
OLDEST_CAPABILITY = (8, 0)
OLDEST_TRITON = (3, 6)
NO_GPU = "PyTorch finds no such NVIDIA GPU"
# The check at load is just large enough to have several blocks of keys, more rows than a step has, and a step that
# reads the suffix of its path.
_CHECK_LOOKBACK, _CHECK_HORIZON, _CHECK_PATHS = 100, 3, 3


@contextlib.contextmanager
def _as_backend_errors(backend: str) -> Iterator[None]:
    """Turn any failure of PyTorch, Triton or CUDA inside the block into a BackendError that names the `backend`."""
    try:
        with out_of_memory_errors():
            yield
    except Exception as error:  # Their errors have no common base class.
        cause = str(error) if isinstance(error, KronosError) else first_line(error)
        raise BackendError(f"backend {backend!r} failed to start: {cause}") from error


def open_torch(checkpoint: Checkpoint, device: str, precision: str) -> Engine:
    """Open an engine on PyTorch's operators. On a GPU its passes are CUDA graphs, which are checked against plain runs.

    Args:
        checkpoint: the weights.
        device: "auto" or any device of PyTorch.
        precision: "float32".

    Raises:
        OptionError: for an unknown device or precision.
        BackendError: if PyTorch can't use the device, the device is full, or a capture or the check fails.
    """
    if precision != "float32":
        raise OptionError(f"precision must be float32 on backend 'torch', not {precision!r}")
    chosen = torch_device("cpu" if device == "auto" and not torch.cuda.is_available() else device)
    if chosen.type == "cuda" and (obstacle := cuda_obstacle(chosen)):
        raise BackendError(f"backend 'torch' can't run on device {str(chosen)!r}: {obstacle}")
    with _as_backend_errors("torch"):
        kernels = ReferenceKernels(chosen, graphs=True)
        engine = Engine(Forward(checkpoint, kernels), "torch")
        if kernels.budget.buckets:
            with kernels.entered():
                _require_agreement(engine, _oracle(checkpoint, kernels.device), precision)
    return engine


def open_triton(checkpoint: Checkpoint, device: str, precision: str) -> Engine:
    """Open an engine on the Triton kernels, and check its numbers against plain PyTorch on the same device.

    Args:
        checkpoint: the weights.
        device: "auto", "cuda" or the like of "cuda:1". Triton's interpreter takes "cpu".
        precision: "float32" or "float16".

    Raises:
        OptionError: for an unknown device or precision.
        BackendError: if Triton can't run there, the device is full, or compiling, a capture or the check fails.
    """
    if precision not in TRITON_PRECISIONS:
        raise OptionError(f"precision must be {' or '.join(TRITON_PRECISIONS)} on backend 'triton', not {precision!r}")
    chosen = torch_device(device)
    with _as_backend_errors("triton"):
        obstacle = _triton_obstacle(chosen)
    if obstacle:
        raise BackendError(f"backend 'triton' can't run on device {str(chosen)!r}: {obstacle}")
    with _as_backend_errors("triton"):
        from kronos_kernels.triton import TritonKernels

        kernels = TritonKernels(chosen, half=precision == "float16")
        engine = Engine(Forward(checkpoint, kernels), "triton")
        with kernels.entered():
            _check_against_torch(engine, kernels, checkpoint, precision)
    return engine


def _oracle(checkpoint: Checkpoint, device: torch.device) -> Engine:
    return Engine(Forward(checkpoint, ReferenceKernels(device)), "torch")


def _require_agreement(engine: Engine, oracle: Engine, precision: str) -> None:
    horizon = min(_CHECK_HORIZON, engine.context)
    window = random_window(min(_CHECK_LOOKBACK, engine.context), horizon)
    comparison = compare(engine, oracle, window, horizon=horizon, paths=_CHECK_PATHS, precision=precision)
    if comparison.failures:
        raise BackendError(
            f"in {precision} it disagrees with plain PyTorch on this device and model: {', '.join(comparison.failures)}"
        )


def _check_against_torch(engine: Engine, kernels: "TritonKernels", checkpoint: Checkpoint, precision: str) -> None:
    """Score one short forecast with each family of tiles, and raise BackendError if any disagrees with PyTorch."""
    oracle = _oracle(checkpoint, kernels.device)
    for variant in kernels.gpu.variants():
        # Scoring records its passes anew each time and then drops them, so no later call gets a variant's tiles.
        with kernels.tiled_for(variant):
            _require_agreement(engine, oracle, precision)


def torch_device(name: str) -> torch.device:
    """Return the device of this `name`, where "auto" is "cuda". Raises OptionError if PyTorch knows no such device."""
    try:
        return torch.device("cuda" if name == "auto" else name)
    except RuntimeError:
        raise OptionError(f"device must be auto, cpu, cuda or the like of cuda:1, not {name!r}") from None


def cuda_obstacle(device: torch.device) -> str | None:
    """Return why PyTorch can't use a CUDA `device`, or None if it can."""
    if not (torch.version.cuda or torch.version.hip):
        return f"PyTorch {torch.__version__} is built without CUDA: install a CUDA build of it"
    # The driver is asked first, because PyTorch would give a warning of its own.
    if torch.version.cuda and (old := driver.too_old_for("this PyTorch", int(torch.version.cuda.split(".")[0]))):
        return old
    if not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
        return NO_GPU
    return None


def _dotted(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def _triton_obstacle(device: torch.device) -> str | None:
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
    if obstacle := NO_GPU if torch.version.hip else cuda_obstacle(device):
        return obstacle
    capability = torch.cuda.get_device_capability(device)
    if capability < OLDEST_CAPABILITY:
        return f"its compute capability is {_dotted(capability)}, under {_dotted(OLDEST_CAPABILITY)}"
    try:
        # Reading this starts Triton's driver, which builds a launcher and needs a C compiler for that.
        triton.runtime.driver.active  # noqa: B018
    except Exception as error:
        return f"Triton can't start ({' '.join(str(error).split())})"
    return None
