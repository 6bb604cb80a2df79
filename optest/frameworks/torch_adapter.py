from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from ..numerics.arrays import on_host
from ..numerics.dtypes import FLOAT4
from ..numerics.errors import Unsupported, UsageError
from .base import Allocate, Array, Device, Framework, Tracer
from .compilers import always_compiled
from .gate import Gate
from .streams import held
from .torch_allocations import Allocations
from .torch_autograd import custom_rules, is_checkpoint, vjp
from .torch_modes import TorchModes, side_stream
from .torch_storage import placed

_COMMON = {torch.uint8, torch.float32, torch.float64}


class Adapter(Framework):
    name = "torch"
    differentiates = True
    has_views = True
    unfenced = "torch memory not made by torch.empty or its kin, such as that of compiled code"
    interception_is_intrusive = True
    modes = TorchModes()

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def to_numpy(self, array: Array) -> np.ndarray:
        if array.dtype in _COMMON and array.layout == torch.strided:
            return array.numpy(force=True)  # One call for five, which small checks notice.
        if array.dtype == torch.float4_e2m1fn_x2:
            return _unpacked(array.detach().view(torch.uint8).numpy(force=True))
        return on_host(self.detached(array))

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        if _is_native(array.dtype):
            tensor = torch.from_numpy(array)
        elif array.dtype == FLOAT4:
            tensor = torch.from_numpy(_packed(array)).view(torch.float4_e2m1fn_x2)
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
        return vjp(function, inputs, cotangents)

    def custom_rules(self, function: Callable[..., Sequence[Array]], inputs: Sequence[Array]) -> set[object]:
        return {rule for rule in custom_rules(function, inputs) if not is_checkpoint(rule)}

    def wants_grad(self, array: Array) -> bool:
        return array.requires_grad

    def restorer(self, array: Array) -> Callable[[Array], Array] | None:
        if array.is_conj():
            return lambda copy: copy.conj_physical().conj()
        return (lambda copy: torch._neg_view(-copy)) if array.is_neg() else None

    def peculiarity(self, array: Array) -> str:
        plain = array.layout == torch.strided and not array.is_nested and not array.is_quantized
        return "" if plain else "sparse, nested or quantised"

    def can_view(self, dtype: np.dtype) -> bool:
        return dtype != FLOAT4

    def view(
        self, memory: Array, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int], start: int
    ) -> Array:
        return placed(
            torch.empty(0, dtype=_torch_dtype(dtype), device=memory.device), memory, start, shape, strides
        )

    def layout(self, array: Array) -> tuple[Sequence[int], int]:
        return [stride * array.itemsize for stride in array.stride()], array.data_ptr()

    def filled(self, size: int, word: int, device: Device) -> Array:
        # Torch's own memory on the CPU too, since what is borrowed from NumPy cannot be resized.
        signed, where = int(np.uint16(word).view(np.int16)), torch.device(*device)
        return torch.full((size // 2,), signed, dtype=torch.int16, device=where).view(torch.uint8)

    def overwrite(self, memory: Array, source: Array) -> None:
        memory.copy_(source)

    def intercept_allocations(self, device: Device, allocate: Allocate) -> AbstractContextManager[object]:
        return Allocations(device, allocate)

    def side_stream(self, device: Device, delay: float) -> AbstractContextManager[object] | None:
        return _held_stream(device.number, delay) if device.place == "cuda" else None

    def computes_on(self, array: Array) -> bool:
        # torch has next to no operations on these two, or on the wider unsigned types.
        if not array.is_cuda or array.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu):
            return False
        return array.itemsize == 1 or array.dtype.is_signed

    def detached(self, array: Array) -> Array:
        dense = array if array.layout == torch.strided else array.to_dense()
        return dense.detach().resolve_conj().resolve_neg()

    @contextmanager
    def computing(self, device: Device) -> Iterator[None]:
        with self.activate(device, wide=True), always_compiled():
            yield

    def free_memory(self, device: Device) -> int:
        if device.place == "cpu":
            return super().free_memory(device)
        cached = torch.cuda.memory_reserved(device.number) - torch.cuda.memory_allocated(device.number)
        return torch.cuda.mem_get_info(device.number)[0] + cached

    def tracer(self, function: Callable[[Sequence[Array]], Sequence[Array]]) -> Tracer:
        from .torch_tracer import trace

        return partial(trace, function)


def _packed(values: np.ndarray) -> np.ndarray:
    """Two float4 values in each byte, the first in its low bits."""
    if not values.ndim or values.shape[-1] % 2:
        raise UsageError(
            f"torch holds float4 in pairs, so the shape {list(values.shape)} needs an even last size: "
            "declare Size(multiple_of=2)."
        )
    codes = values.view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _unpacked(pairs: np.ndarray) -> np.ndarray:
    codes = np.stack([pairs & 15, pairs >> 4], -1)
    return codes.reshape(*pairs.shape[:-1], 2 * (pairs.shape[-1] if pairs.ndim else 1)).view(FLOAT4)


@contextmanager
def _held_stream(number: int, delay: float) -> Iterator[Gate]:
    stream = side_stream(number)
    torch.cuda.synchronize(number)
    try:
        with torch.cuda.stream(stream), held(stream.cuda_stream, number, delay) as gate:
            yield gate
    finally:
        torch.cuda.synchronize(number)


@cache
def _is_native(dtype: np.dtype) -> bool:
    """Whether torch and NumPy exchange this dtype directly."""
    return dtype.isbuiltin == 1


@cache
def _torch_dtype(dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name)
