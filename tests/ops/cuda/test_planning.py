"""Plans for arrays too large to run in a test."""

from math import prod

import numpy as np
import pytest

from optest_ops.cuda.broadcasting import broadcast
from optest_ops.cuda.layout import Layout, Operand, divisor_word
from optest_ops.cuda.planning import View, axis_order, new_view, schedule
from optest_ops.cuda.source import Structure
from optest_ops.cuda.tile import TURNED, WHOLE
from optest_ops.cuda.tiling import stepped
from optest_ops.elementwise import OPERATORS

HALF = np.dtype("float16")
ADD = OPERATORS["elementwise_add"].kernels


def plan(kernel, *operands):
    """The schedule for inputs given as views, or as the shapes of row-major arrays."""
    views = [o if isinstance(o, View) else View(o, np.empty(o, HALF).strides, HALF) for o in operands]
    frame = broadcast("add", dict(enumerate(view.shape for view in views)), -1)
    order = axis_order(frame, views)
    shapes = [view.shape for view in views[1:]] if kernel.sum_to else [frame.shape]
    outputs = [new_view(frame, order, shape, HALF) for shape in shapes]
    return schedule(kernel.functor, frame, order, views, outputs, [True] * len(outputs))


@pytest.mark.parametrize(
    ("x", "y", "structure"),
    [
        ((10, 20, 30), (10, 20, 30), Structure.DENSE),
        (View((1 << 33,), (2,), HALF), View((1 << 33,), (2,), HALF), Structure.DENSE),
        (View((500, 400), (2, 1000), HALF), View((500, 400), (2, 1000), HALF), Structure.DENSE),
        ((500, 400), (400,), Structure.STRIDED),
        ((500,), View((500,), (2,), HALF, 2), Structure.STRIDED),
        ((500, 400), View((500, 400), (2, 1000), HALF), Structure.TILED),
        ((1001, 999, 101), (101,), Structure.STRIDED),
        ((1001, 999, 101), (1001, 1, 101), Structure.TILED),
        ((1 << 16, 1), (1 << 15,), Structure.TILED),
        ((3,), View((3,), (1 << 31,), HALF), Structure.TILED),
    ],
)
def test_a_forward_is_one_launch_of_the_simplest_kernel_that_fits(x, y, structure):
    (launch,) = plan(ADD.forward, x, y).launches
    assert launch.instantiation.structure is structure


def test_partial_sums_stay_small_and_every_kernel_is_a_listed_one():
    rng = np.random.default_rng(0)
    listed = set(ADD.backward.instantiations([HALF] * 5))
    for _ in range(150):
        shape = tuple(rng.choice([2, 3, 17, 40, 100, 1000], 3).tolist())
        x, y = (tuple(size if rng.random() < 0.6 else 1 for size in shape) for _ in range(2))
        work = plan(ADD.backward, shape, shape if rng.random() < 0.7 else x, y)
        assert max(work.scratch_bytes, default=0) <= prod(shape) * HALF.itemsize / 8, (shape, x, y)
        assert {launch.instantiation._replace(accesses=()) for launch in work.launches} <= listed


@pytest.mark.parametrize(
    ("shape", "y"),
    [
        ((1001, 999, 101), (101,)),
        ((1001, 999, 101), (1001, 1, 101)),
        ((1001, 999, 101), (1001, 999, 1)),
        ((128, 512, 512, 3), (3,)),
        ((10_001, 9999), (9999,)),
    ],
)
def test_odd_and_short_rows_move_in_whole_packs(shape, y):
    g, x, _, dx, _ = plan(ADD.backward, shape, shape, y).launches[0].instantiation.accesses
    assert g & x & dx & WHOLE


@pytest.mark.parametrize("shape", [(15_123_124, 72), (10_845_877, 100)])
def test_a_turned_tile_spans_under_2_to_the_31_bytes(shape):
    turned, dense = (Operand(HALF, strides) for strides in [(2 * shape[0], 2), (2, 2 * shape[1])])
    for tile in stepped(Layout(shape[::-1], (turned, dense), (dense,)), (4,)):
        if tile.accesses[0] & TURNED:
            assert (tile.run - 1) * turned.strides[0] + (tile.rows - 1) * 2 < 1 << 31


def test_short_summed_axes_leave_no_partial_sums():
    assert not plan(ADD.backward, (10, 7, 9_301_657), (1, 7, 9_301_657), (10, 1, 9_301_657)).scratch_bytes


def test_only_a_large_call_gets_a_kernel_of_its_own():
    small = plan(ADD.backward, (100, 101), (100, 101), (101,))
    assert not any(launch.instantiation.accesses for launch in small.launches)


def test_division_by_multiplication_is_exact_below_2_to_the_31():
    top = (1 << 31) - 1
    for divisor in (*range(1, 300), 65_537, (1 << 30) + 1, top):
        shift, multiplier = divmod(divisor_word(divisor), 1 << 32)
        last_multiple = top - top % divisor
        for numerator in (0, divisor - 1, divisor, last_multiple - 1, last_multiple, top):
            assert numerator * multiplier >> shift == numerator // divisor
