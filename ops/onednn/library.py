"""Loads oneDNN 3.x and declares the part of its C API that the kernels use."""

import ctypes
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_char_p, c_float, c_int, c_size_t, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any

from optest import Unsupported

_OUT_OF_MEMORY, _INVALID_ARGUMENTS, _UNIMPLEMENTED = 1, 2, 3
_CPU_ENGINE = _IN_ORDER_STREAM = 1

_ARGUMENT_TYPES = {"p": c_void_p, "i": c_int, "f": c_float, "z": c_size_t}
# Functions that return a status, and a letter for each of their arguments unless the caller converts them.
_CHECKED: dict[str, str | None] = {
    "engine_create": "piz",
    "engine_destroy": "p",
    "stream_create": "ppi",
    "stream_wait": "p",
    "stream_destroy": "p",
    "memory_desc_create_with_strides": "pipip",
    "memory_desc_create_with_tag": "pipii",
    "memory_desc_clone": "pp",
    "memory_desc_reshape": "ppip",
    "memory_desc_permute_axes": "ppp",
    "memory_desc_query": "pip",
    "memory_desc_destroy": "p",
    "memory_create": "pppp",
    "memory_set_data_handle": "pp",
    "memory_destroy": "p",
    "post_ops_create": "p",
    "post_ops_append_eltwise": "piff",
    "post_ops_append_binary": "pip",
    "post_ops_destroy": "p",
    "primitive_attr_create": "p",
    "primitive_attr_set_fpmath_mode": "pi",
    "primitive_attr_set_scratchpad_mode": "pi",
    "primitive_attr_set_post_ops": "pp",
    "primitive_attr_destroy": "p",
    "primitive_desc_query": "piip",
    "primitive_desc_destroy": "p",
    "primitive_create": "pp",
    "primitive_execute": "ppip",
    "primitive_destroy": "p",
    "sgemm": None,
    "reorder_primitive_desc_create": "pppppp",
    "binary_primitive_desc_create": "ppipppp",
    "eltwise_backward_primitive_desc_create": "ppipppffpp",
    "inner_product_forward_primitive_desc_create": "ppippppp",
    "inner_product_backward_data_primitive_desc_create": "ppppppp",
    "inner_product_backward_weights_primitive_desc_create": "pppppppp",
    "convolution_forward_primitive_desc_create": "ppiippppppppp",
    "convolution_backward_data_primitive_desc_create": "ppippppppppp",
    "convolution_backward_weights_primitive_desc_create": "ppipppppppppp",
}
# Functions that return a value and cannot fail.
_UNCHECKED = {
    "version": (ctypes.POINTER(c_int * 3), ""),
    "get_effective_cpu_isa": (c_int, ""),
    "cpu_isa2str": (c_char_p, "i"),
    "fmt_tag2str": (c_char_p, "i"),
    "status2str": (c_char_p, "i"),
    "memory_desc_get_size": (c_size_t, "p"),
    "primitive_desc_query_md": (c_void_p, "pii"),
}


class OneDNNError(RuntimeError):
    """A oneDNN call returned a status other than success."""


class InvalidArguments(OneDNNError):
    """oneDNN refused the arguments of a call."""


class Unimplemented(OneDNNError):
    """oneDNN has no implementation of a primitive for this processor."""


class Handle(c_void_p):
    """A oneDNN object, made by the function `create` and destroyed when Python drops it."""

    alive = 0
    """How many exist now."""

    def __init__(self, kind: str, create: str, *arguments: Any) -> None:
        getattr(api(), create)(ctypes.byref(self), *arguments)
        Handle.alive += 1
        # Not at exit: other exit handlers may still run kernels.
        weakref.finalize(self, _destroy, getattr(api(), f"{kind}_destroy"), self.value).atexit = False


@cache
def api() -> SimpleNamespace:
    """The library's functions, without their `dnnl_` prefix. Each raises on a status that is not success."""
    path = os.environ.get("OPTEST_ONEDNN_LIBRARY") or _wheel_library()
    try:
        library = ctypes.CDLL(path)
        major, minor, _ = _declare(library, "version", *_UNCHECKED["version"])().contents
    except (OSError, AttributeError) as error:
        raise Unsupported(f"oneDNN cannot be loaded from {path}: {error}.") from None
    if major != 3:
        raise Unsupported(f"The place onednn needs oneDNN 3.x, but {path} is {major}.{minor}.")
    functions = {name: _declare(library, name, *signature) for name, signature in _UNCHECKED.items()}
    for name, letters in _CHECKED.items():
        functions[name] = _declare(library, name, c_int, letters)
        functions[name].errcheck = _check_status
    return SimpleNamespace(**functions)


@cache
def engine() -> Handle:
    return Handle("engine", "engine_create", _CPU_ENGINE, 0)


@cache
def stream() -> Handle:
    return Handle("stream", "stream_create", engine(), _IN_ORDER_STREAM)


def version() -> tuple[int, ...]:
    return tuple(api().version().contents)


def instruction_set() -> str:
    """The best instruction set that oneDNN will use here, such as "avx2"."""
    return api().cpu_isa2str(api().get_effective_cpu_isa()).decode().removeprefix("cpu_isa_")


@contextmanager
def requiring_support(op_type: str, dtype: object) -> Iterator[None]:
    """Turn oneDNN's "unimplemented" into `Unsupported`, which is a skip in a test."""
    try:
        yield
    except Unimplemented:
        raise Unsupported(
            f"{op_type} has no {dtype} kernel in oneDNN {'.'.join(map(str, version()))} "
            f"on this processor ({instruction_set()})."
        ) from None


def _wheel_library() -> str:
    from importlib import metadata

    try:
        files = metadata.files("onednn-cpu-gomp") or []
    except metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.name == "libdnnl.so.3":
            return str(file.locate())
    raise Unsupported(
        "oneDNN is not installed. Install optest's onednn extra, or set OPTEST_ONEDNN_LIBRARY "
        "to the path of a oneDNN 3.x library."
    )


def _declare(library: ctypes.CDLL, name: str, result: Any, letters: str | None) -> Any:
    function = getattr(library, f"dnnl_{name}")
    function.restype = result
    if letters is not None:
        function.argtypes = [_ARGUMENT_TYPES[letter] for letter in letters]
    return function


def _check_status(status: int, function: Any, arguments: tuple[Any, ...]) -> None:
    if status:
        known = {
            _OUT_OF_MEMORY: MemoryError,
            _INVALID_ARGUMENTS: InvalidArguments,
            _UNIMPLEMENTED: Unimplemented,
        }
        message = f"oneDNN's {function.__name__} returned the status {api().status2str(status).decode()!r}."
        raise known.get(status, OneDNNError)(message)


def _destroy(destroy: Any, pointer: int | None) -> None:
    Handle.alive -= 1
    destroy(pointer)
