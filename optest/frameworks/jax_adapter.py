from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params, primitives

from ..numerics.errors import Unsupported
from .base import Array, Device, Framework, Tracer
from .jax_tracer import JaxTracer
from .modes import Function, Modes

_JAX_FOLDER = str(Path(jax.__file__).parent / "_src")
_callers_x64: ContextVar[bool] = ContextVar("callers_x64")


class JaxModes(Modes):
    """A custom_jvp rule is what the gradient check differentiates, and a custom_vjp has no forward mode."""

    names = frozenset(["tracked", "vmap"])

    def own_rules(self, function: Function, inputs: Sequence[Array], registered: bool) -> set[str]:
        program = jax.make_jaxpr(function)(*inputs).jaxpr
        found = {"vjp": _custom_rules(program), "vmap": _is_batched_by_hand(program)}
        return {name for name, present in found.items() if present}

    def tracked(self, function: Function, inputs: Sequence[Array]) -> Sequence[Array]:
        return jax.vjp(function, *inputs)[0]

    def vmap(self, function: Function, inputs: Sequence[Array], axes: Sequence[int | None]) -> list[Array]:
        return list(jax.vmap(function, tuple(axes))(*inputs))


class Adapter(Framework):
    modes = JaxModes()
    name = "jax"
    differentiates = True
    compiles_each_shape = True

    def owns(self, value: object) -> bool:
        # A random key has no NumPy form, so it is passed on as a constant.
        return isinstance(value, jax.Array) and not jnp.issubdtype(value.dtype, jax.dtypes.extended)

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def from_numpy(self, array: np.ndarray, device: Device) -> Array:
        return jax.device_put(array, _device(device))

    def devices(self, place: str) -> Sequence[str]:
        try:
            return [device.device_kind for device in jax.devices(place)]
        except RuntimeError:
            raise Unsupported(f"JAX finds no {place} device.") from None

    def device_of(self, array: Array) -> Device:
        device = min(array.devices(), key=lambda device: device.id)
        place = "cuda" if device.platform == "gpu" else device.platform
        return Device(place, jax.devices(place).index(device))

    @contextmanager
    def activate(self, device: Device, *, wide: bool) -> Iterator[None]:
        # Without this JAX silently makes float32 of float64.
        x64 = wide or _callers_x64.get(jax.config.jax_enable_x64)
        with jax.enable_x64(x64), jax.default_device(_device(device)):
            yield

    def vjp(
        self, function: Callable[..., Sequence[Array]], inputs: Sequence[Array], cotangents: Sequence[Array]
    ) -> list[Array]:
        def differentiable(*arrays: Array) -> list[Array]:
            return [out for out, c in zip(function(*arrays), cotangents, strict=True) if c is not None]

        outputs, pull_back = jax.vjp(differentiable, *inputs)
        seeds = zip(outputs, [c for c in cotangents if c is not None], strict=True)
        return [_conjugate(grad) for grad in pull_back([_like(_conjugate(c), out) for out, c in seeds])]

    def restorer(self, array: Array) -> Callable[[Array], Array] | None:
        weak, sharding = array.weak_type, array.sharding if len(array.devices()) > 1 else None

        def restore(copy: Array) -> Array:
            copy = copy if sharding is None else jax.device_put(copy, sharding)
            convert = primitives.convert_element_type_p
            return convert.bind(copy, new_dtype=copy.dtype, weak_type=True, sharding=None) if weak else copy

        return restore if weak or sharding else None

    def custom_rules(self, function: Callable[..., Sequence[Array]], inputs: Sequence[Array]) -> set[object]:
        return _custom_rules(jax.make_jaxpr(function)(*inputs).jaxpr)

    def computes_on(self, array: Array) -> bool:
        return self.device_of(array).place == "cuda"

    @contextmanager
    def computing(self, device: Device) -> Iterator[None]:
        token = _callers_x64.set(_callers_x64.get(jax.config.jax_enable_x64))
        try:
            with self.activate(device, wide=True):
                yield
        finally:
            _callers_x64.reset(token)

    def free_memory(self, device: Device) -> int:
        held = _device(device).memory_stats() or {}
        return held["bytes_limit"] - held["bytes_in_use"] if held else super().free_memory(device)

    def tracer(self, function: Callable[[Sequence[Array]], Sequence[Array]]) -> Tracer:
        return JaxTracer(function)


def _custom_rules(jaxpr: Any) -> set[object]:
    """Each is known by where its forward was written."""
    found: set[object] = set()
    for eqn in jaxpr.eqns:
        for inner in jaxprs_in_params(eqn.params):
            source = str(inner.debug_info.func_src_info)
            is_own = eqn.primitive.name.startswith(("custom_vjp", "custom_jvp")) and _JAX_FOLDER not in source
            found |= {source} if is_own else _custom_rules(inner)
    return found


def _is_batched_by_hand(jaxpr: Any) -> bool:
    return any(
        eqn.primitive.name in ("custom_vmap_call", "ffi_call", "pure_callback")
        or any(map(_is_batched_by_hand, jaxprs_in_params(eqn.params)))
        for eqn in jaxpr.eqns
    )


def _device(device: Device) -> Any:
    return jax.devices(device.place)[device.number]


def _like(cotangent: Array, output: Array) -> Array:
    sharded = not isinstance(output, jax.core.Tracer) and len(output.devices()) > 1
    return (jax.device_put(cotangent, output.sharding) if sharded else cotangent).astype(output.dtype)


def _conjugate(array: Array) -> Array:
    return array.conj() if jnp.iscomplexobj(array) else array
