"""Ways to build the PyTorch kernels of this batch."""

from inspect import signature
from types import SimpleNamespace

import torch
from torch.autograd.function import once_differentiable

from ..first.torch_tools import widen
from .family import Family


def family(kernel, reference, *inputs):
    return Family("torch", kernel, reference, inputs)


def steps(count, like):
    return torch.arange(count, device=like.device)


def rounded(x, dtype):
    """`x` after a store in `dtype` and a load."""
    return x.to(dtype).to(x.dtype)


def call(function, arrays, options):
    """Call `function` with the options that it names."""
    names = signature(function).parameters
    return function(*arrays, **{name: value for name, value in options.items() if name in names})


def hand_written(forward, backward, out_dtype=None):
    """An `autograd.Function` that computes in float32 or wider and rounds on the way out.

    `forward(kept, *inputs)` may leave statistics on `kept`. `backward(kept, grad, *inputs)` also finds the
    rounded output there as `y`. Both find the dtype of the first input as `kept.dtype`.
    """

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, options, *inputs):
            ctx.options, ctx.kept = options, SimpleNamespace(dtype=inputs[0].dtype)
            y = call(forward, (ctx.kept, *map(widen, inputs)), options)
            y = y.to(torch.promote_types(out_dtype or inputs[0].dtype, inputs[0].dtype))
            ctx.save_for_backward(y, *inputs)
            return y

        @staticmethod
        @once_differentiable
        def backward(ctx, grad):
            y, *inputs = ctx.saved_tensors
            kept = SimpleNamespace(**vars(ctx.kept), y=widen(y))
            grads = call(backward, (kept, widen(grad), *map(widen, inputs)), ctx.options)
            return None, *(g if g is None else g.to(x.dtype) for g, x in zip(grads, inputs, strict=True))

    return lambda *inputs, **options: Kernel.apply(options, *inputs)
