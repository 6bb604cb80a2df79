"""Small registered operators, and a way to run one explicit test."""

import itertools

import numpy as np

import optest

FLOATS = ["float64", "float32", "float16", "bfloat16"]
_numbers = itertools.count()


def in_wide(function, wide=np.float64):
    """A kernel that computes in `wide`, and rounds to the dtype of its last array."""

    def kernel(*arrays, **attrs):
        results = function(*(x.astype(wide) for x in arrays), **attrs)
        if isinstance(results, tuple):
            return tuple(np.asarray(x).astype(arrays[-1].dtype) for x in results)
        return np.asarray(results).astype(arrays[-1].dtype)

    return kernel


def register(
    forward, backward=None, inputs=("X",), dtypes=FLOATS, place="cpu", infer=None, attrs=None, **options
):
    """Register an operator whose output is like its first input, and return its name."""
    name = f"toy_{next(_numbers)}"
    like_first = infer or (lambda x, *others, **attrs: optest.ArraySpec(x.shape, x.dtype))
    optest.register_operator(name, inputs=inputs, outputs=["Out"], infer=like_first, attrs=attrs)
    optest.register_kernel(name, place=place, dtypes=dtypes, forward=forward, backward=backward, **options)
    return name


def explicit(op_type, inputs, outputs, **members):
    """An explicit test after its setUp."""
    test = optest.OpTest()
    vars(test).update(op_type=op_type, inputs=inputs, outputs=outputs, **members)
    return test


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(optest.as_dtype(dtype))


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return powers / powers.sum(-1, keepdims=True)


def softmax_backward(grad, x):
    return softmax(x) * (grad - (grad * softmax(x)).sum(-1, keepdims=True))
