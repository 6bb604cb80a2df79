"""A case's results beside their float64 values, computed without optest."""

from contextlib import nullcontext
from inspect import signature

import numpy as np

from .corpus import draw, to_framework


def as_tuple(value):
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def is_inexact(array):
    return array.dtype.kind not in "iub"


def widen(array):
    if not is_inexact(array):
        return array
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def to_numpy(array):
    if not hasattr(array, "detach"):
        return np.asarray(array)
    import torch

    bits = array.detach().cpu().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    return bits.view(torch.uint8).numpy().view(str(array.dtype).removeprefix("torch.")).reshape(array.shape)


def float64_enabled(framework):
    if framework != "jax":
        return nullcontext()
    import jax

    return jax.enable_x64(True)


def of_floats(function, case, arrays, device):
    """`function` as one of its float inputs alone, and those inputs as the framework's arrays."""
    inputs = [to_framework(x, case.framework, device) for x in arrays]
    positions = [position for position, x in enumerate(arrays) if is_inexact(x)]

    def bound(*floats):
        given = dict(zip(positions, floats, strict=True))
        return as_tuple(function(*(given.get(at, x) for at, x in enumerate(inputs)), **case.attrs))

    return bound, [inputs[position] for position in positions]


def outputs(function, case, arrays, device):
    bound, floats = of_floats(function, case, arrays, device)
    return [to_numpy(y) for y in bound(*floats)]


def differentiated(function, case, arrays, cotangents, device):
    bound, floats = of_floats(function, case, arrays, device)
    cotangents = tuple(to_framework(g, case.framework, device) for g in cotangents)
    if case.framework == "torch":
        import torch

        grads = torch.autograd.grad(bound(*(x.requires_grad_() for x in floats)), floats, cotangents)
    else:
        import jax

        grads = jax.vjp(bound, *floats)[1](cotangents)
    return [to_numpy(g) for g in grads]


def stated(case, arrays, cotangents, device):
    def arguments(values):
        converted = tuple(to_framework(x, case.framework, device) for x in values)
        return converted if len(converted) > 1 else converted[0]

    inputs = [to_framework(x, case.framework, device) for x in arrays]
    extras = {}
    if "out" in signature(case.backward).parameters:
        extras["out"] = arguments(outputs(case.op, case, arrays, device))
    grads = as_tuple(case.backward(arguments(cotangents), *inputs, **case.attrs, **extras))
    return [to_numpy(g) for g, x in zip(grads, arrays, strict=True) if is_inexact(x)]


def differenced(case, arrays, cotangents):
    """Central differences of a NumPy reference, one element at a time."""
    bound, floats = of_floats(case.reference, case, arrays, "cpu")
    grads = [np.zeros_like(x) for x in floats]
    for x, grad in zip(floats, grads, strict=True):
        typical = np.median(np.abs(x)) or 1.0
        for index in np.ndindex(x.shape):
            value, sides = x[index], []
            step = 1e-6 * max(abs(value), typical)
            for moved in (value + step, value - step):
                x[index] = moved
                sides.append([np.array(y) for y in bound(*floats)])
            x[index] = value
            changes = (np.vdot(g, up - down) for g, up, down in zip(cotangents, *sides, strict=True))
            grad[index] = sum(changes) / (2 * step)
    return grads


def results(case, dtype, seed=0, device="cpu"):
    """A pair of NumPy arrays, (actual, expected), for each output or each gradient."""
    arrays = draw(case, dtype, seed)
    wide = [widen(x) for x in arrays]
    actual = outputs(case.op, case, arrays, device)
    if case.check == "output":
        with float64_enabled(case.framework):
            return list(zip(actual, outputs(case.reference, case, wide, device), strict=True))

    rng = np.random.default_rng([seed, 1])
    cotangents = [np.asarray(rng.normal(size=y.shape)).astype(y.dtype) for y in actual]
    if case.backward:
        actual = stated(case, arrays, cotangents, device)
    else:
        actual = differentiated(case.op, case, arrays, cotangents, device)
    cotangents = [widen(g) for g in cotangents]
    if case.framework == "numpy":
        return list(zip(actual, differenced(case, wide, cotangents), strict=True))
    with float64_enabled(case.framework):
        return list(zip(actual, differentiated(case.reference, case, wide, cotangents, device), strict=True))
