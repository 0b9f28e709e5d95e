"""The NVIDIA driver, asked directly. Importing PyTorch to ask it would take seconds and 500 MB."""

import ctypes
import sys

_OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA


def cuda_version() -> int | None:
    """Return the newest CUDA that the driver supports, such as 12040 for 12.4, or None if there is no driver."""
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    failed = library.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else version.value


def too_old_for(library: str, cuda_major: int) -> str | None:
    """Return why the driver can't run `library`, which is built for CUDA `cuda_major`, or None if it is not too old."""
    version = cuda_version()
    if version is None or version // 1000 >= cuda_major:
        return None
    newer = f"driver {_OLDEST_DRIVERS[cuda_major]} or later" if cuda_major in _OLDEST_DRIVERS else "a newer driver"
    return (
        f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, and {library} is built for CUDA "
        f"{cuda_major}: install {newer}, or a build for CUDA {version // 1000}"
    )
