import numpy as np
import pytest

from optest.numerics import arrays, bulky

SMALL, BULKY = np.ones(4), np.ones(2**20 + 1)


@pytest.mark.parametrize(("array", "is_kept"), [(SMALL, True), (BULKY, False)])
def test_only_small_arrays_are_kept(array, is_kept):
    cache, args = bulky.SmallArrays(), bulky.replaced([None, array], {1: array.copy})
    assert (cache.made("x", array.copy) is cache.made("x", array.copy)) == is_kept
    assert (args[1] is args[-1]) == is_kept
    assert [x is None for x in args] == [True, False]


@pytest.mark.parametrize(("size", "dtype"), [(1, "float32"), (1e-40, "float64"), (1e38, "float64")])
def test_sizes_are_narrowed_only_inside_the_range(size, dtype):
    assert bulky.narrowed(np.append(BULKY, size)).dtype == dtype


def test_blockwise_broadcasts_and_writes_over_a_spare_array(there, monkeypatch):
    monkeypatch.setattr(arrays, "_HOST_BLOCK", 4)
    monkeypatch.setattr(arrays, "_DEVICE_BLOCK", 4)
    x, column = np.arange(18.0).reshape(3, 6), np.array([[2.0], [7], [14]])
    own = there(x.copy())
    total, more = arrays.blockwise(lambda x, y: (x + y, x > y), own, there(column), spare=[own])
    assert np.array_equal(arrays.on_host(total), x + column)
    assert np.array_equal(arrays.on_host(more), x > column)
    assert (total is own) == arrays.is_mutable(own)
