"""CUDA C++ to loaded kernels, through NVRTC and a cache on disk.

CuPy's own compile flushes subnormals to zero and needs a GPU. This route does neither.
"""

import hashlib
import os
import re
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from optest import Unsupported

# How a source refuses a card: an `#error` with these words, under a test of `__CUDA_ARCH__`.
_REFUSAL = re.compile(r"#error directive: (.* needs compute capability [\d.]+ or later)")


class CompileError(Exception):
    """NVRTC refused the source. The message holds its log."""


def cache_directory() -> Path:
    """Where compiled kernels are kept. Deleting it is always safe."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("OPTEST_CACHE_DIR") or user_cache / "optest") / "kernels"


def compile_source(source: str, arch: str = "sm_90", *, toolkit_headers: bool = False) -> bytes:
    """The cubin of `source`, compiled now. No GPU is needed.

    `toolkit_headers` lets the source include the toolkit's headers, such as cuda_fp16.h. Raises
    `Unsupported` if NVRTC or the source rules `arch` out, and `CompileError` if the source is wrong.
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
        if reason := _unsupported_reason(arch, str(error)):
            raise Unsupported(reason) from None
        raise CompileError(f"NVRTC could not compile the kernel for {arch}. {error}") from None


def _unsupported_reason(arch: str, log: str) -> str | None:
    """Why a compilation failed, if the card is the cause."""
    from cuda.bindings import nvrtc

    # As major * 10 + minor. A letter may follow, as in sm_90a.
    capability = int(re.sub(r"\D", "", arch))
    (_, supported), (_, major, minor) = nvrtc.nvrtcGetSupportedArchs(), nvrtc.nvrtcVersion()
    compiler, card = f"NVRTC {major}.{minor}", f"this card has {capability / 10}"
    if capability < min(supported):
        return (
            f"{compiler} needs compute capability {min(supported) / 10} or later, but {card}. "
            "An older CUDA compiles for older cards."
        )
    if capability not in supported:
        return f"{compiler} does not know compute capability {capability / 10}. Install a CUDA that does."
    refusal = _REFUSAL.search(log)
    return f"{refusal[1]}, but {card}." if refusal else None


def cached_cubin(source: str, arch: str = "sm_90", *, toolkit_headers: bool = False) -> Path:
    """The path of the cubin of `source`, which is compiled unless the cache has it."""
    try:
        from cuda.bindings import nvrtc

        version = nvrtc.nvrtcVersion()[1:]
    except (ImportError, RuntimeError) as error:
        raise Unsupported(
            f"NVRTC cannot be loaded ({error}). Install optest[cuda13] or optest[cuda12]."
        ) from None
    digest = hashlib.sha256(repr((source, arch, toolkit_headers, version)).encode()).hexdigest()
    path = cache_directory() / f"{digest}.cubin"
    if os.path.exists(path):
        return path
    cubin = compile_source(source, arch, toolkit_headers=toolkit_headers)
    try:
        return _write_whole(path, cubin)
    except OSError:
        # A container's home is often read-only.
        return _write_whole(Path(_process_directory().name, path.name), cubin)


def _write_whole(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Workers may compile the same source at once: a rename shows each of them a whole file or none.
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)
    return path


@cache
def _process_directory() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="optest-kernels-")


def load_kernel(source: str, name: str, *, toolkit_headers: bool = False) -> Any:
    """The `extern "C"` kernel `name` of `source` on the current device, as a `cupy.RawKernel`."""
    import cupy

    return _load_module(source, toolkit_headers, cupy.cuda.runtime.getDevice()).get_function(name)


@cache
def _load_module(source: str, toolkit_headers: bool, device: int) -> Any:
    import cupy

    arch = f"sm_{cupy.cuda.Device(device).compute_capability}"
    return cupy.RawModule(path=str(cached_cubin(source, arch, toolkit_headers=toolkit_headers)))
