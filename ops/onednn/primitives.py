"""Primitives: compiled once for a problem, then run on whichever buffers each call brings."""

import ctypes
import threading
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any

from .descriptors import Descriptor, describe
from .library import Handle, Unimplemented, api, engine, stream
from .memory import Scratch

FORWARD_TRAINING = 64
_STRICT_ARITHMETIC, _USER_SCRATCHPAD = 0, 1
_IMPLEMENTATION_NAME, _ARGUMENT_DESCRIPTOR = 8, 255

# Memory objects, the stream and the scratch are shared, and ctypes lets other threads run during a call.
_RUNNING = threading.Lock()
_SCRATCH = Scratch()

cached = lru_cache(maxsize=256)
"""For functions that make primitives. One that drops out is destroyed."""


class Role(IntEnum):
    """What an array is to a primitive: oneDNN's DNNL_ARG_ numbers."""

    SRC = 1
    SRC_1 = 2
    DST = 17
    WEIGHTS = 33
    BIAS = 41
    SCRATCHPAD = 80
    DIFF_SRC = 129
    DIFF_DST = 145
    DIFF_WEIGHTS = 161
    DIFF_BIAS = 169
    SECOND_POST_OP_SRC_1 = 2 * 32768 | 2


class _Binding(ctypes.Structure):
    _fields_ = [("role", ctypes.c_int), ("memory", ctypes.c_void_p)]


class Primitive:
    """`arguments` are those of `dnnl_<kind>_primitive_desc_create`, between the result and the attributes."""

    def __init__(
        self,
        kind: str,
        inputs: Sequence[Role],
        outputs: Sequence[Role],
        arguments: Sequence[Any],
        post_ops: Handle | None = None,
        *,
        clear_scratch: bool = False,
    ) -> None:
        self._clear_scratch = clear_scratch
        handles = [item.handle if isinstance(item, Descriptor) else item for item in arguments]
        self.plan = Handle("primitive_desc", f"{kind}_primitive_desc_create", *handles, _attributes(post_ops))
        self.inputs = [self._descriptor(role) for role in inputs]
        self.outputs = [self._descriptor(role) for role in outputs]
        self._scratch_bytes = api().memory_desc_get_size(self._query(Role.SCRATCHPAD))
        self._roles = [*inputs, *outputs] + [Role.SCRATCHPAD] * bool(self._scratch_bytes)

    @property
    def implementation(self) -> str:
        """Such as "jit:avx2", "x64:gemm:jit" or "ref:any"."""
        name = ctypes.c_char_p()
        api().primitive_desc_query(self.plan, _IMPLEMENTATION_NAME, 0, ctypes.byref(name))
        return (name.value or b"").decode()

    def execute(self, addresses: list[int]) -> None:
        """Run on the buffers at `addresses`, inputs first. The caller keeps them alive."""
        library, queue = api(), stream()
        with _RUNNING:
            if self._scratch_bytes:
                scratch, address = _SCRATCH.borrow(self._scratch_bytes)
                if self._clear_scratch:
                    scratch[: self._scratch_bytes] = 0
                addresses = [*addresses, address]
            compiled, memories, bindings = self._compiled
            for memory, address in zip(memories, addresses, strict=True):
                library.memory_set_data_handle(memory, address)
            library.primitive_execute(compiled, queue, len(bindings), bindings)
            library.stream_wait(queue)

    @cached_property
    def _compiled(self) -> tuple[Handle, list[Handle], Any]:
        memories = [
            Handle("memory", "memory_create", self._query(role), engine(), None) for role in self._roles
        ]
        bindings = (_Binding * len(memories))()
        for binding, role, memory in zip(bindings, self._roles, memories, strict=True):
            binding.role, binding.memory = role, memory.value
        return Handle("primitive", "primitive_create", self.plan), memories, bindings

    def _query(self, role: Role) -> int:
        return api().primitive_desc_query_md(self.plan, _ARGUMENT_DESCRIPTOR, role)

    def _descriptor(self, role: Role) -> Descriptor:
        return describe("memory_desc_clone", self._query(role))


def first_fast(
    make: Callable[..., Primitive], choices: Iterable[Sequence[Any]], slow: Sequence[str] = ("ref",)
) -> Primitive:
    """`make(*choice)` for the first choice of formats that oneDNN has a fast implementation for.

    `slow` names the other implementations, from the better to the worse; the best is used if need be.
    """
    fallbacks: dict[int, Primitive] = {}
    for choice in choices:
        try:
            primitive = make(*choice)
        except Unimplemented:
            continue
        words = primitive.implementation.replace("_", ":").split(":")
        ranks = [rank for rank, word in enumerate(slow) if word in words]
        if not ranks:
            return primitive
        fallbacks.setdefault(max(ranks), primitive)
    if not fallbacks:
        raise Unimplemented("oneDNN has no implementation in any format.")
    return fallbacks[min(fallbacks)]


def _attributes(post_ops: Handle | None) -> Handle:
    attributes = Handle("primitive_attr", "primitive_attr_create")
    # Otherwise ONEDNN_DEFAULT_FPMATH_MODE could turn float32 arithmetic into bfloat16.
    api().primitive_attr_set_fpmath_mode(attributes, _STRICT_ARITHMETIC)
    # The library's own scratchpad belongs to the thread that made the primitive.
    api().primitive_attr_set_scratchpad_mode(attributes, _USER_SCRATCHPAD)
    if post_ops:
        api().primitive_attr_set_post_ops(attributes, post_ops)
    return attributes
