"""Runs a channels-last plan on arrays in another layout, for which cuDNN lacks some of its best kernels."""

from pathlib import Path

import cupy
import numpy as np

from ..cuda.compiler import load_kernel
from ..cuda.launching import bind
from .cudnn_graphs import Plan
from .problem import Problem

_SOURCE = Path(__file__).with_name("transpose.cu").read_text()
_ITEMS = {2: "unsigned short", 4: "unsigned", 8: "unsigned long long"}
_TILE_ELEMENTS, _THREADS = 4096, 256


class TransposedPlan:
    """A plan for `problem`, from one for `problem.all_channels_last()`."""

    def __init__(self, problem: Problem, inner: Plan) -> None:
        self._inner = inner
        self.name = f"{inner.name}, transposed"
        *self._before, self._after = (
            _Transposition(problem, role) if role in transposed_roles(problem) else None
            for role in problem.roles
        )

    def run(self, handle: int, first: int, second: int, result: int) -> None:
        addresses, scratch = [first, second, result], []
        for index, step in enumerate(self._before):
            if step:
                scratch.append(cupy.cuda.alloc(step.nbytes))
                step.run(addresses[index], scratch[-1].ptr)
                addresses[index] = scratch[-1].ptr
        if self._after:
            scratch.append(cupy.cuda.alloc(self._after.nbytes))
            addresses[2] = scratch[-1].ptr
        self._inner.run(handle, *addresses)
        if self._after:
            self._after.run(addresses[2], result)


def transposed_roles(problem: Problem) -> list[str]:
    """The arrays whose elements would have to move to lie channels last."""
    moving = [role for role in problem.roles if 1 not in _matrices(problem, role)[1:]]
    return [role for role in moving if not problem.is_channels_last(role)]


def transpose_source(item_bytes: int, tile_rows: int, tile_columns: int) -> str:
    sizes = f"constexpr int ROWS = {tile_rows}, COLUMNS = {tile_columns};"
    return f"using Item = {_ITEMS[item_bytes]};\n{sizes}\n{_SOURCE}"


class _Transposition:
    """Moves an operand to channels last, or the result back."""

    def __init__(self, problem: Problem, role: str) -> None:
        batch, channels, pixels = _matrices(problem, role)
        rows, columns = (pixels, channels) if role == problem.result else (channels, pixels)
        item_bytes = problem.geometry.dtype.itemsize
        self.nbytes = batch * rows * columns * item_bytes
        short = next(side for side in (16, 32, 64) if side == 64 or side >= min(rows, columns))
        tile = (short, _TILE_ELEMENTS // short) if rows <= columns else (_TILE_ELEMENTS // short, short)
        grid = (batch * -(-rows // tile[0]) * -(-columns // tile[1]),)
        kernel = load_kernel(transpose_source(item_bytes, *tile), "transpose")
        self._launch = bind(kernel, grid, _THREADS, 2, np.array(rows, np.int64), np.array(columns, np.int64))

    def run(self, source: int, target: int) -> None:
        self._launch(cupy.cuda.get_current_stream().ptr, (source, target))


def _matrices(problem: Problem, role: str) -> tuple[int, int, int]:
    batch, channels, height, width = problem.shape(role)
    return batch, channels, height * width
