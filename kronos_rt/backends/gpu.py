"""Opening the Triton backend: whether a card can run it, and a check that it gives the right numbers there."""

import torch

from kronos_kernels.reference import ReferenceKernels
from kronos_rt.engine.compare import compare, random_window
from kronos_rt.engine.core import Engine
from kronos_rt.engine.forward import Forward
from kronos_rt.engine.graph_cache import out_of_memory_errors
from kronos_rt.errors import BackendError, OptionError
from kronos_rt.model.checkpoint import Checkpoint

PRECISIONS = ("float32", "float16")
OLDEST_CARD = (8, 0)
OLDEST_TRITON = (3, 6)
_INSTEAD = 'Use backend="torch"'
# Enough for several blocks of keys, for more rows than a step has, and for a step that reads its path's own cache.
_CHECK_LOOKBACK, _CHECK_HORIZON, _CHECK_PATHS = 100, 3, 3


def default_backend(device: str) -> str:
    if device == "auto" and not torch.cuda.is_available():
        return "cpu"
    chosen = _device("cuda" if device == "auto" else device)
    return "triton" if chosen.type == "cuda" and not _obstacle(chosen) else "torch"


def open_triton(checkpoint: Checkpoint, device: str, precision: str) -> Engine:
    if precision not in PRECISIONS:
        raise OptionError(f"precision must be {' or '.join(PRECISIONS)} on backend 'triton', not {precision!r}")
    chosen = _device("cuda" if device == "auto" else device)
    if obstacle := _obstacle(chosen):
        raise BackendError(f"backend 'triton' can't run on device {str(chosen)!r}: {obstacle}. {_INSTEAD}")
    from kronos_kernels.triton import TritonKernels

    with out_of_memory_errors():
        kernels = TritonKernels(chosen, half=precision == "float16")
        engine = Engine(Forward(checkpoint, kernels), "triton")
        with kernels.entered():
            oracle = Engine(Forward(checkpoint, ReferenceKernels(kernels.device)), "torch")
            card, horizon = kernels.card, min(_CHECK_HORIZON, engine.context)
            window = random_window(_CHECK_LOOKBACK, horizon)
            for kernels.card in card.variants():
                found = compare(engine, oracle, window, horizon=horizon, paths=_CHECK_PATHS, precision=precision)
                if found.failures:
                    raise BackendError(
                        f"backend 'triton' in {precision} disagrees with PyTorch on this device and model: "
                        f"{', '.join(found.failures)}. {_INSTEAD}"
                    )
            kernels.card = card
    return engine


def _device(name: str) -> torch.device:
    try:
        return torch.device(name)
    except RuntimeError:
        raise OptionError(f"device must be auto, cpu, cuda or the like of cuda:1, not {name!r}") from None


def _obstacle(device: torch.device) -> str | None:
    """Why the kernels can't run there, if they can't."""
    try:
        import triton
    except ImportError:
        return "Triton is not installed"
    if tuple(int(part) for part in triton.__version__.split(".")[:2]) < OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than {'.'.join(map(str, OLDEST_TRITON))}"
    from kronos_kernels.triton import INTERPRETED

    if INTERPRETED:
        return None if device.type == "cpu" else 'TRITON_INTERPRET is set, and the interpreter needs device="cpu"'
    if device.type != "cuda":
        return "it needs an NVIDIA GPU (or TRITON_INTERPRET=1, which is for tests)"
    if not torch.cuda.is_available() or torch.version.hip or (device.index or 0) >= torch.cuda.device_count():
        return "PyTorch finds no such NVIDIA GPU"
    if (capability := torch.cuda.get_device_capability(device)) < OLDEST_CARD:
        return "its compute capability is {}.{}, under {}.{}".format(*capability, *OLDEST_CARD)
    try:
        triton.runtime.driver.active  # noqa: B018 (it builds a launcher, for which it needs a C compiler)
    except Exception as error:
        return f"Triton can't start ({' '.join(str(error).split())})"
    return None
