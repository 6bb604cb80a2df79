"""The oneDNN array: formats, reorders and shared memory."""

import copy
import gc
import itertools
import pickle

import numpy as np
import pytest

from optest import UsageError
from optest_ops import onednn

FORMATS = ["nchw", "nhwc", "nChw4c", "nChw8c", "nChw16c"]
CHANNELS = [1, 3, 8, 9, 16, 19, 33]


def counting(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def laid_out(values, format):
    """The buffer that oneDNN's manual describes for the format."""
    if not format[-2].isdigit():
        return values.transpose(["nchw".index(letter) for letter in format]).ravel()
    block = int(format[4:-1])
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % block), (0, 0), (0, 0)])
    return np.moveaxis(padded.reshape(len(values), -1, block, *values.shape[2:]), 2, -1).ravel()


@pytest.mark.parametrize("channels", CHANNELS)
@pytest.mark.parametrize(("source", "target"), list(itertools.product(FORMATS, FORMATS)))
def test_a_reorder_puts_each_element_in_its_place(source, target, channels):
    values = counting(2, channels, 3, 5)
    array = onednn.asarray(values, source).to_format(target)
    assert array.shape == values.shape
    assert np.array_equal(array.memory.ravel("K"), laid_out(values, target))
    assert np.array_equal(array.to_numpy(), values)
    assert array.to_numpy().flags.c_contiguous


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int32", "int8", "uint8"])
@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_round_trip_keeps_the_dtype_and_the_bits(draw, format, dtype):
    values = (np.abs(draw(2, 11, 3, 2)) * (2**28 if dtype == "int32" else 30)).astype(draw(dtype=dtype).dtype)
    array = onednn.asarray(values, format)
    assert (array.format, array.dtype) == (format, values.dtype)
    assert array.to_numpy().tobytes() == values.tobytes()


@pytest.mark.parametrize(
    ("view", "format"),
    [
        (counting(4, 6), "nc"),
        (counting(4, 6).T, "cn"),
        (counting(2, 3, 4, 5), "nchw"),
        (counting(2, 4, 5, 3).transpose(0, 3, 1, 2), "nhwc"),
        (counting(4, 6)[:, 1::2], "strided"),
    ],
)
def test_a_numpy_view_is_shared_in_its_own_format(view, format):
    with onednn.record_conversions() as conversions:
        array = onednn.asarray(view)
        back = np.asarray(array)
    assert (array.format, conversions) == (format, [])
    assert (back.ctypes.data, back.strides) == (view.ctypes.data, view.strides)
    assert np.array_equal(array.to_numpy(), view)


@pytest.mark.parametrize("format", FORMATS)
def test_a_matching_format_shares_memory_and_another_does_not(format):
    array = onednn.asarray(counting(2, 19, 3, 5), format)
    for target in FORMATS:
        assert np.shares_memory(array.to_format(target).memory, array.memory) == (target == format)
    assert np.shares_memory(array.to_numpy(), array.memory) == (format == "nchw")


@pytest.mark.parametrize("shape", [(2, 1, 3, 5), (2, 7, 1, 1)])
def test_formats_that_coincide_share_memory(shape):
    values = counting(*shape)
    assert np.shares_memory(onednn.asarray(values, "nhwc").to_numpy(), values)


@pytest.mark.parametrize(
    "view",
    [
        counting(4, 6)[::-1],
        np.broadcast_to(counting(6), (4, 6)),
        np.lib.stride_tricks.sliding_window_view(counting(9), 4),
        np.frombuffer(b"\0" + counting(6).tobytes(), np.float32, offset=1),
    ],
    ids=["reversed", "broadcast", "overlapping", "misaligned"],
)
def test_a_view_that_onednn_cannot_describe_is_copied(view):
    array = onednn.asarray(view)
    assert np.array_equal(array.to_numpy(), view)
    assert not np.shares_memory(array.memory, view)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (2, 0, 3, 3)])
def test_empty_and_0d_arrays(shape):
    values = np.full(shape, -2, np.float32)
    assert np.array_equal(onednn.asarray(values).to_numpy(), values)
    assert np.array_equal(onednn.relu(values).to_numpy(), np.zeros(shape))


@pytest.mark.parametrize(("left", "right"), list(itertools.product(FORMATS, FORMATS)))
def test_arrays_in_any_formats_add_up(left, right):
    values = counting(2, 19, 3, 5)
    total = onednn.asarray(values, left) + onednn.asarray(2 * values, right)
    assert np.array_equal(total.to_numpy(), 3 * values)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda array: pickle.loads(pickle.dumps(array))])
def test_a_clone_has_memory_of_its_own(clone):
    array = onednn.asarray(counting(2, 3, 4, 5))
    cloned = clone(array)
    array.to_numpy()[...] = 0
    assert np.array_equal(onednn.relu(cloned).to_numpy(), counting(2, 3, 4, 5))


def test_an_array_keeps_its_buffer_alive():
    array = onednn.asarray(counting(64, 64).T)
    gc.collect()
    _reusing_any_freed_memory = [np.zeros((64, 64), np.float32) for _ in range(8)]
    assert np.array_equal(array.to_numpy(), counting(64, 64).T)


def test_blocks_cannot_be_viewed_without_a_copy():
    with pytest.raises(ValueError, match="nChw8c cannot become a NumPy array without a copy"):
        np.asarray(onednn.asarray(counting(2, 3, 4, 5), "nChw8c"), copy=False)


@pytest.mark.parametrize("format", ["nc", "NCHW", "nchh", "nChw7c", "any", "", 8])
def test_an_unknown_format_is_refused(format):
    with pytest.raises(UsageError, match=rf"no format {format!r} for an array of shape \(2, 3, 4, 5\)"):
        onednn.asarray(counting(2, 3, 4, 5), format)
