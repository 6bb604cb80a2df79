"""Loads cuDNN and cuBLAS, and says which versions they are."""

import ctypes
import os
import sys
from functools import cache
from importlib import import_module
from pathlib import Path

from optest import Unsupported

_INSTALL = "Install optest[cuda13] or optest[cuda12]."
_CUDNN_IN_WHEEL = "nvidia/cudnn/lib/libcudnn.so.9"


def cudnn_version() -> tuple[int, ...]:
    """The version of the cuDNN library that the frontend has loaded."""
    try:
        load_cudnn_dependencies()
        number = import_module("cudnn").backend_version()
    except (ImportError, OSError, RuntimeError) as error:
        raise Unsupported(f"cuDNN cannot be loaded ({error}). {_INSTALL}") from None
    # cuDNN 9 gave the minor version a second digit: 8.9.7 is 8907 and 9.19.0 is 91900.
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return major, *divmod(rest, 100)


def cublas_version() -> tuple[int, ...]:
    cuda = import_module("cupy").cuda
    try:
        number = cuda.cublas.getVersion(cuda.Device().cublas_handle)
    except (ImportError, RuntimeError) as error:
        raise Unsupported(f"cuBLAS cannot be loaded ({error}). {_INSTALL}") from None
    major, rest = divmod(number, 10000)
    return major, *divmod(rest, 100)


@cache
def load_cudnn_dependencies() -> None:
    """Load what the frontend opens by bare name, which finds a library in a wheel only once it is loaded."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    # CuPy does not load this, since it has a copy linked in.
    load_nvidia_dynamic_lib("cudart")
    # The frontend looks for cuDNN's wheel in one folder only, and so misses `pip install --user`. Pathfinder
    # would make the symbols global, where they could displace those of a cuDNN on LD_LIBRARY_PATH.
    copies = (Path(folder, _CUDNN_IN_WHEEL) for folder in sys.path)
    if library := next(filter(os.path.exists, copies), None):
        ctypes.CDLL(str(library))
