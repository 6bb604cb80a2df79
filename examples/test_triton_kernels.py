"""Triton softmax, layer norm and matmul, each tested by declaring its inputs and a reference.

The kernels loop over blocks of one fixed size and leave their sizes unspecialised. Each is then compiled
once for a dtype and alignment, however many shapes optest generates.
"""

import numpy as np
import pytest

from optest import OpTest, Tensor

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

DTYPES = ["float32", "float16", "bfloat16"]


@triton.jit
def load_block(row, start, cols, padding: tl.constexpr):
    """Columns `start` to `start + 512` of a row in float32, their indices, and which of them exist."""
    at = start + tl.arange(0, 512)
    return tl.load(row + at, at < cols, other=padding).to(tl.float32), at, at < cols


@triton.jit(do_not_specialize=["cols"])
def softmax_kernel(x, y, cols):
    row = tl.program_id(0).to(tl.int64) * cols
    tops = tl.full([512], float("-inf"), tl.float32)
    for start in range(0, cols, 512):
        values, at, inside = load_block(x + row, start, cols, float("-inf"))
        tops = tl.maximum(tops, values)
    top = tl.max(tops)
    totals = tl.zeros([512], tl.float32)
    for start in range(0, cols, 512):
        values, at, inside = load_block(x + row, start, cols, float("-inf"))
        totals += tl.exp(values - top)
    total = tl.sum(totals)
    for start in range(0, cols, 512):
        values, at, inside = load_block(x + row, start, cols, float("-inf"))
        tl.store(y + row + at, tl.exp(values - top) / total, inside)


def softmax(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, y, x.shape[1])
    return y


@triton.jit(do_not_specialize=["cols"])
def softmax_backward_kernel(grad, y, dx, cols):
    row = tl.program_id(0).to(tl.int64) * cols
    products = tl.zeros([512], tl.float32)
    for start in range(0, cols, 512):
        shares, at, inside = load_block(y + row, start, cols, 0.0)
        products += shares * tl.load(grad + row + at, inside, other=0.0).to(tl.float32)
    shift = tl.sum(products)
    for start in range(0, cols, 512):
        shares, at, inside = load_block(y + row, start, cols, 0.0)
        tl.store(dx + row + at, shares * (tl.load(grad + row + at, inside).to(tl.float32) - shift), inside)


def softmax_backward(grad, x):
    y = softmax(x)
    dx = torch.empty_like(y)
    softmax_backward_kernel[(len(y),)](grad.contiguous(), y, dx, y.shape[1])
    return (dx,)


@triton.jit
def row_statistics(row, cols, eps):
    """The mean and the inverse deviation, in two passes: one pass cancels when the mean is large."""
    totals = tl.zeros([512], tl.float32)
    for start in range(0, cols, 512):
        values, _at, inside = load_block(row, start, cols, 0.0)
        totals += values
    mean = tl.div_rn(tl.sum(totals), cols.to(tl.float32))
    squares = tl.zeros([512], tl.float32)
    for start in range(0, cols, 512):
        values, _at, inside = load_block(row, start, cols, 0.0)
        squares += tl.where(inside, (values - mean) * (values - mean), 0.0)
    return mean, tl.rsqrt(tl.sum(squares) / cols + eps)


@triton.jit(do_not_specialize=["cols"])
def layer_norm_kernel(x, w, b, y, cols, eps):
    row = tl.program_id(0).to(tl.int64) * cols
    mean, scale = row_statistics(x + row, cols, eps)
    for start in range(0, cols, 512):
        values, at, inside = load_block(x + row, start, cols, 0.0)
        gain, bias = tl.load(w + at, inside).to(tl.float32), tl.load(b + at, inside).to(tl.float32)
        tl.store(y + row + at, (values - mean) * scale * gain + bias, inside)


@triton.jit(do_not_specialize=["cols"])
def layer_norm_backward_kernel(grad, x, w, dx, dw, db, cols, eps):
    row = tl.program_id(0).to(tl.int64) * cols
    mean, scale = row_statistics(x + row, cols, eps)
    totals, products = tl.zeros([512], tl.float32), tl.zeros([512], tl.float32)
    for start in range(0, cols, 512):
        values, at, inside = load_block(x + row, start, cols, 0.0)
        unit = (values - mean) * scale
        incoming = tl.load(grad + row + at, inside, other=0.0).to(tl.float32)
        weighted = incoming * tl.load(w + at, inside, other=0.0).to(tl.float32)
        totals += weighted
        products += weighted * unit
        tl.atomic_add(dw + at, incoming * unit, inside)
        tl.atomic_add(db + at, incoming, inside)
    shift, slope = tl.sum(totals) / cols, tl.sum(products) / cols
    for start in range(0, cols, 512):
        values, at, inside = load_block(x + row, start, cols, 0.0)
        weighted = tl.load(grad + row + at, inside).to(tl.float32) * tl.load(w + at, inside).to(tl.float32)
        tl.store(dx + row + at, scale * (weighted - shift - (values - mean) * scale * slope), inside)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b, eps):
        x, w, b = x.contiguous(), w.contiguous(), b.contiguous()
        y = torch.empty_like(x)
        layer_norm_kernel[(len(x),)](x, w, b, y, x.shape[1], eps)
        ctx.save_for_backward(x, w)
        ctx.eps = eps
        return y

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        dx = torch.empty_like(x)
        # Sums over all rows need float32, whatever the dtype of the weights.
        dw, db = torch.zeros_like(w, dtype=torch.float32), torch.zeros_like(w, dtype=torch.float32)
        layer_norm_backward_kernel[(len(x),)](grad.contiguous(), x, w, dx, dw, db, x.shape[1], ctx.eps)
        return dx, dw.to(w.dtype), db.to(w.dtype), None


def layer_norm(x, w, b, eps):
    return LayerNorm.apply(x, w, b, eps)


@triton.jit(do_not_specialize=["m", "n", "k"])
def matmul_kernel(a, b, c, m, n, k):
    rows = (tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32))[:, None]
    cols = (tl.program_id(1).to(tl.int64) * 32 + tl.arange(0, 32))[None, :]
    total = tl.zeros([32, 32], tl.float32)
    for start in range(0, k, 32):
        inner = start + tl.arange(0, 32).to(tl.int64)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), other=0.0)
        right = tl.load(b + inner[:, None] * n + cols, (inner[:, None] < k) & (cols < n), other=0.0)
        # The default for float32 is TF32, which would have to be declared in a contract.
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(c + rows * n + cols, total, (rows < m) & (cols < n))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    matmul_kernel[triton.cdiv(m, 32), triton.cdiv(n, 32)](a.contiguous(), b.contiguous(), c, m, n, k)
    return c


def matmul_backward(grad, a, b):
    return matmul(grad, b.T), matmul(a.T, grad)


class TestSoftmax(OpTest):
    op = softmax
    backward = softmax_backward
    framework = "torch"
    places = ["cuda"]
    inputs = {"x": Tensor("rows", "cols")}
    dtypes = DTYPES

    def reference(self, x):
        powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
        return powers / powers.sum(-1, keepdims=True)


class TestLayerNorm(OpTest):
    op = layer_norm
    framework = "torch"
    places = ["cuda"]
    inputs = {"x": Tensor("rows", "cols"), "w": Tensor("cols"), "b": Tensor("cols")}
    attrs = {"eps": 1e-5}
    dtypes = DTYPES
    reference_framework = "torch"

    def reference(self, x, w, b, eps):
        centred = x - x.mean(-1, keepdim=True)
        return centred / ((centred * centred).mean(-1, keepdim=True) + eps).sqrt() * w + b


class TestMatmul(OpTest):
    op = matmul
    backward = matmul_backward
    framework = "torch"
    places = ["cuda"]
    inputs = {"a": Tensor("m", "k"), "b": Tensor("k", "n")}
    dtypes = DTYPES
    reference_framework = "torch"

    def reference(self, a, b):
        return a @ b
