from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from ..errors import Unsupported
from ..numerics.arrays import on_host
from .base import Allocate, Array, Device, Framework, Tracer
from .patching import patched
from .streams import hold_stream

_EMPTIES = [(torch, "empty"), (torch, "empty_like"), (torch, "empty_strided"), (torch.Tensor, "new_empty")]
_empty = torch.empty


class Adapter(Framework):
    name = "torch"
    differentiates = True
    has_views = True
    unfenced = "torch memory not made by torch.empty, empty_like, empty_strided or new_empty"

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def to_numpy(self, array: Array) -> np.ndarray:
        return on_host(self.detached(array))

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        if _is_native(array.dtype):
            tensor = torch.from_numpy(array)
        else:
            tensor = torch.from_numpy(array.view(f"i{array.itemsize}")).view(_torch_dtype(array.dtype))
        return tensor if device.place == "cpu" else tensor.to(torch.device(*device))

    def devices(self, place: str) -> Sequence[str]:
        if place == "cpu":
            return super().devices(place)
        if not torch.cuda.is_available():
            raise Unsupported("torch finds no CUDA device.")
        return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]

    def device_of(self, array: Array) -> Device:
        return Device(array.device.type, array.device.index or 0)

    @contextmanager
    def activate(self, device: Device, *, wide: bool) -> Iterator[None]:
        # In inference mode every gradient would be missing.
        tracking = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
        with tracking, torch.cuda.device(device.number) if device.place == "cuda" else nullcontext():
            yield

    def vjp(
        self, function: Callable[..., Sequence[Array]], inputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> list[Array]:
        # Arguments that are in a graph already belong to a second-order check, which needs it to go on.
        nested = any(array is not None and array.requires_grad for array in (*inputs, *cotangents))
        leaves = [array if array.requires_grad else array.detach().requires_grad_() for array in inputs]
        with torch.enable_grad():
            pairs = zip(function(*leaves), cotangents, strict=True)
            linked = [(out, c) for out, c in pairs if c is not None and getattr(out, "requires_grad", False)]
            if not linked:
                return [None] * len(leaves)
            outputs, seeds = zip(*linked, strict=True)
            root = _Seeded.apply(seeds, *outputs)
            return list(torch.autograd.grad(root, leaves, allow_unused=True, create_graph=nested))

    def custom_rules(self, function: Callable[..., Sequence[Array]], inputs: Sequence[Array]) -> set[object]:
        with torch.enable_grad():
            outputs = function(*(x.detach().requires_grad_() for x in inputs))
        pending, nodes = [getattr(y, "grad_fn", None) for y in outputs], set()
        while pending:
            if (node := pending.pop()) is not None and node not in nodes:
                nodes.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
        written = (
            n
            for n in nodes
            if isinstance(n, torch.autograd.function.BackwardCFunction) or "CppNode" in n.name()
        )
        return {type(node) if "CppNode" not in node.name() else node.name() for node in written}

    def wants_grad(self, array: Array) -> bool:
        return array.requires_grad

    def view(
        self, memory: Array, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int], start: int
    ) -> Array:
        return _over(memory, _torch_dtype(dtype), shape, strides, start)

    def layout(self, array: Array) -> tuple[Sequence[int], int]:
        return [stride * array.itemsize for stride in array.stride()], array.data_ptr()

    def filled(self, size: int, word: int, device: Device) -> Array:
        if device.place == "cpu":
            return super().filled(size, word, device)
        signed = int(np.uint16(word).view(np.int16))
        return torch.full((size // 2,), signed, dtype=torch.int16, device=torch.device(*device)).view(
            torch.uint8
        )

    def intercept_allocations(self, device: Device, allocate: Allocate) -> AbstractContextManager[object]:
        def stand_in(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            tensor = original(*args, **kwargs)
            if torch.compiler.is_compiling() or type(tensor) is not torch.Tensor or "out" in kwargs:
                return tensor
            plain = (
                tensor.layout == torch.strided and not tensor.requires_grad and not kwargs.get("pin_memory")
            )
            if not plain or not tensor.numel() or self.device_of(tensor) != device:
                return tensor
            if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
                return tensor
            memory, start = allocate(tensor.untyped_storage().nbytes())
            return _over(memory, tensor.dtype, tensor.shape, tensor.stride(), start)

        return patched(_EMPTIES, stand_in)

    def side_stream(self, device: Device, delay: float) -> AbstractContextManager[object] | None:
        return _held_stream(device.number, delay) if device.place == "cuda" else None

    def computes_on(self, array: Array) -> bool:
        # torch has next to no operations on the wider unsigned types.
        return array.is_cuda and (array.dtype.is_signed or array.itemsize == 1)

    def detached(self, array: Array) -> Array:
        dense = array if array.layout == torch.strided else array.to_dense()
        return dense.detach().resolve_conj().resolve_neg()

    def computing(self, device: Device) -> AbstractContextManager[object]:
        return self.activate(device, wide=True)

    def free_memory(self, device: Device) -> int:
        if device.place == "cpu":
            return super().free_memory(device)
        cached = torch.cuda.memory_reserved(device.number) - torch.cuda.memory_allocated(device.number)
        return torch.cuda.mem_get_info(device.number)[0] + cached

    def tracer(self, function: Callable[[Sequence[Array]], Sequence[Array]]) -> Tracer:
        from .torch_tracer import trace

        return partial(trace, function)


class _Seeded(torch.autograd.Function):
    """A scalar whose backward gives the cotangents. Passed directly, they make torch import SymPy."""

    @staticmethod
    def forward(ctx: Any, cotangents: Sequence[Array], *outputs: Array) -> Array:
        ctx.cotangents = cotangents
        return _empty((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, _: Array) -> tuple[Array, ...]:
        return None, *ctx.cotangents


def _over(memory: Array, dtype: Any, shape: Sequence[int], strides: Sequence[int], start: int) -> Array:
    # set_ shares the storage without making an autograd view, which custom functions may not change.
    tensor = _empty(0, dtype=dtype, device=memory.device)
    return tensor.set_(memory.untyped_storage(), start // dtype.itemsize, shape, strides)


@contextmanager
def _held_stream(number: int, delay: float) -> Iterator[None]:
    torch.cuda.synchronize(number)
    with torch.cuda.stream(_side_stream(number)):
        hold_stream(_side_stream(number).cuda_stream, delay)
        try:
            yield
        finally:
            torch.cuda.synchronize(number)


@cache
def _side_stream(number: int) -> Any:
    return torch.cuda.Stream(number)


@cache
def _is_native(dtype: np.dtype) -> bool:
    """Whether torch and NumPy exchange this dtype directly."""
    return dtype.isbuiltin == 1


@cache
def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name)
