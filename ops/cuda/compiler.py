"""CUDA C++ to loaded kernels, through NVRTC and a cache on disk.

CuPy's own compile flushes subnormals to zero and needs a GPU. This route does neither.
"""

import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any


class CompileError(Exception):
    """NVRTC refused the source. The message holds its log."""


def cache_directory() -> Path:
    """Where compiled kernels are kept. Deleting it is always safe."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("OPTEST_CACHE_DIR") or user_cache / "optest") / "kernels"


def compile_source(source: str, arch: str = "sm_90", *, toolkit_headers: bool = False) -> bytes:
    """The cubin of `source`, compiled now. No GPU is needed.

    `toolkit_headers` lets the source include the toolkit's headers, such as cuda_fp16.h.
    """
    from cuda.core import Program, ProgramOptions
    from cuda.pathfinder import find_nvidia_header_directory

    headers = find_nvidia_header_directory("cudart") if toolkit_headers else None
    options = ProgramOptions(
        name="kernel.cu", arch=arch, std="c++17", include_path=headers, device_as_default_execution_space=True
    )
    try:
        return bytes(Program(source, "c++", options).compile("cubin").code)
    except Exception as error:
        # cuda-core does not export the class of its compile errors.
        if type(error).__name__ != "NVRTCError":
            raise
        raise CompileError(f"NVRTC could not compile the kernel for {arch}. {error}") from None


def cached_cubin(source: str, arch: str = "sm_90", *, toolkit_headers: bool = False) -> Path:
    """The path of the cubin of `source`, which is compiled unless the cache has it."""
    from cuda.bindings import nvrtc

    key = repr((source, arch, toolkit_headers, nvrtc.nvrtcVersion()[1:]))
    path = cache_directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.cubin"
    if not path.exists():
        cubin = compile_source(source, arch, toolkit_headers=toolkit_headers)
        path.parent.mkdir(parents=True, exist_ok=True)
        # Workers may compile the same source at once: a rename shows each of them a whole file or none.
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(cubin)
            draft.replace(path)
    return path


def load_kernel(source: str, name: str, *, toolkit_headers: bool = False) -> Any:
    """The `extern "C"` kernel `name` of `source` on the current device, as a `cupy.RawKernel`."""
    import cupy

    return _load_module(source, toolkit_headers, cupy.cuda.runtime.getDevice()).get_function(name)


@cache
def _load_module(source: str, toolkit_headers: bool, device: int) -> Any:
    import cupy

    arch = f"sm_{cupy.cuda.Device(device).compute_capability}"
    return cupy.RawModule(path=str(cached_cubin(source, arch, toolkit_headers=toolkit_headers)))
