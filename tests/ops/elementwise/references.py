"""The operators on wide arrays, written from their definitions and not from the kernels."""

import numpy as np


def aligned(x, y, axis=-1):
    """x and y with the operand of lower rank moved to start at `axis`."""

    def padded(array, rank):
        return array.reshape((array.shape + (1,) * rank)[: rank - axis]) if array.ndim < rank else array

    return (x, y) if axis == -1 else (padded(x, y.ndim), padded(y, x.ndim))


def exactly(function, x, y):
    """`function` on Python's integers, wrapped into the dtype of x."""
    half = 1 << (8 * x.itemsize - 1)
    wrapped = np.frompyfunc(lambda a, b: (function(int(a), int(b)) + half) % (2 * half) - half, 2, 1)
    return np.asarray(wrapped(x, y)).astype(x.dtype)


def divide(x, y):
    if x.dtype.kind == "i":
        return exactly(lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1), x, y)
    return x / y


def power(x, y):
    if x.dtype.kind == "i":
        return exactly(lambda a, b: pow(a, abs(b), 1 << 64) if b >= 0 or abs(a) == 1 else 0, x, y)
    # One exponent would let NumPy take short cuts, such as a square root, that differ at -0 and -inf.
    return np.power(x, y * np.ones_like(x))


def modulo(x, y):
    if x.dtype.kind == "i":
        return exactly(lambda a, b: a % b, x, y)
    rest = np.fmod(x, y)
    return np.copysign(np.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest), y)


def skipping_nan(function):
    return lambda x, y: np.where(np.isnan(x), y, np.where(np.isnan(y), x, function(x, y)))


def larger(x, y):
    return np.where(np.isnan(x) | (x > y), x, y)


def smaller(x, y):
    return np.where(np.isnan(x) | (x < y), x, y)


REFERENCES = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": divide,
    "pow": power,
    "mod": modulo,
    "max": larger,
    "min": smaller,
    "fmax": skipping_nan(larger),
    "fmin": skipping_nan(smaller),
    "heaviside": lambda x, y: np.where(x == 0, y, (np.sign(x) + 1) // 2),
}


@np.errstate(all="ignore")
def reference(name, x, y, axis=-1):
    return REFERENCES[name](*aligned(x, y, axis))
