"""The engine on every kind of layout. Values are small whole numbers, so every result is exact."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from optest import UsageError
from optest_ops import ElementwiseKernel
from optest_ops.cuda import planning, tiled, tiling

PAIR = ElementwiseKernel("pair", ["x", "y", "z"], ["x + y * z", "x - z"])
SUMS = ElementwiseKernel("sums", ["g", "x", "y"], ["g * y", "g + x"], sum_to=["x", "y"])
SIZES = [1, 2, 3, 5, 8, 16, 17, 24, 33, 64, 100, 129, 256, 1000, 4099]


def whole_numbers(rng, shape, dtype):
    return np.asarray(rng.integers(-3, 4, shape)).astype(dtype)


def scrambled(rng, array):
    """The same values with their axes in any order, stepped, reversed, or starting off a boundary."""
    if rng.random() < 0.4 or not array.ndim:
        return array
    order = rng.permutation(array.ndim) if rng.random() < 0.5 else np.arange(array.ndim)
    steps = rng.choice([1, 1, 1, 1, 2, -1], array.ndim)
    spares = rng.choice([0, 0, 0, 1, 8], array.ndim)
    stored = np.array(array.shape)[order] * abs(steps) + spares
    offset = rng.choice([0, 0, 1, 3])
    memory = np.full(stored.prod() + offset, 99, array.dtype)[offset:].reshape(stored)
    view = memory[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view = view[tuple(map(slice, array.shape))]
    view[...] = array
    return view


def random_shape(rng, most):
    while True:
        shape = tuple(rng.choice(SIZES, rng.integers(1, 5)).tolist())
        if np.prod(shape) <= most:
            return shape


def partner(rng, shape):
    """A shape that broadcasts to `shape`."""
    if rng.random() < 0.3:
        return shape
    return tuple(size if rng.random() < 0.5 else 1 for size in shape)[rng.integers(0, 2) :]


def summed(terms, like):
    padded = (1,) * (terms.ndim - like.ndim) + like.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return terms.sum(axes).reshape(like.shape).astype(like.dtype)


def check_pair(machine, x, y, z):
    first, second = machine.run(PAIR, x, y, z)
    assert_array_equal(first, x + y * z, strict=True)
    assert_array_equal(second, np.broadcast_to(x - z, first.shape), strict=True)


def check_sums(machine, g, x, y, wanted=(True, True)):
    results = machine.run(SUMS, g, x, y, wanted=wanted)
    wide = g.astype(np.complex128 if g.dtype.kind == "c" else np.float64)
    for result, terms, like, is_wanted in zip(results, (wide * y, wide + x), (x, y), wanted, strict=True):
        if is_wanted:
            assert_array_equal(result, summed(terms, like), strict=True)
        else:
            assert result is None


@pytest.mark.parametrize("dtype", ["float16", "int64"])
def test_random_layouts(engine_machine, dtype):
    rng = np.random.default_rng(0)
    for _ in range(120):
        shape = random_shape(rng, 30_000)
        shapes = [shape, partner(rng, shape), partner(rng, shape)]
        check_pair(engine_machine, *(scrambled(rng, whole_numbers(rng, s, dtype)) for s in shapes))


@pytest.mark.parametrize("dtype", ["float16", "complex128"])
def test_random_sums(engine_machine, dtype):
    rng = np.random.default_rng(1)
    for _ in range(60):
        shape = random_shape(rng, 20_000 if dtype == "float16" else 2_000)
        arrays = [whole_numbers(rng, s, dtype) for s in (shape, partner(rng, shape), partner(rng, shape))]
        wanted = [(True, True), (True, True), (True, False), (False, True)][rng.integers(4)]
        check_sums(engine_machine, *(scrambled(rng, array) for array in arrays), wanted)


@pytest.fixture
def replanning():
    """Forgets the plans of earlier calls, and in the end those of the test."""

    def forget():
        PAIR._plan.cache_clear()
        SUMS._plan.cache_clear()

    forget()
    yield forget
    forget()


def operands(shape, y_shape, dtype="float16"):
    """A `y_shape` of None is x's shape, with its last two axes swapped in memory."""
    rng = np.random.default_rng(11)
    g, x, y = (whole_numbers(rng, s, dtype) for s in (shape, shape, shape if y_shape is None else y_shape))
    return g, x, y.swapaxes(-1, -2).copy().swapaxes(-1, -2) if y_shape is None else y


@pytest.mark.parametrize(
    ("shape", "y_shape"),
    [
        ((3, 45, 101), (3, 1, 101)),
        ((3, 45, 101), (45, 1)),
        ((2500, 3), (2500, 1)),
        ((90, 7, 5, 3), (7, 1, 3)),
        ((90, 7, 5, 3), (90, 1, 5, 1)),
        ((5, 2101), (2101,)),
        ((2, 72, 80), None),
        ((2, 67, 77), None),
    ],
)
def test_tiles_that_the_planner_passes_over_are_right_too(
    engine_machine, replanning, monkeypatch, shape, y_shape
):
    arrays, rng, choose = operands(shape, y_shape), np.random.default_rng(12), tiled.choose_tile

    def any_tile(layout):
        if len(layout.inputs) == 1:
            return choose(layout)
        tiles = [tile for tile in tiling.stepped(layout, (1, 3, 8)) if tile.run * tile.rows > 100]
        return tiles[rng.integers(len(tiles))]

    monkeypatch.setattr(tiled, "choose_tile", any_tile)
    for _ in range(12):
        replanning()
        check_sums(engine_machine, *arrays)


@pytest.mark.parametrize(
    ("shape", "y_shape"), [((1003, 5), (1003, 1)), ((3, 45, 101), (3, 1, 101)), ((72, 136), None)]
)
def test_a_kernel_compiled_for_its_accesses(engine_machine, replanning, monkeypatch, shape, y_shape):
    monkeypatch.setattr(planning, "LARGE", 0)
    check_sums(engine_machine, *operands(shape, y_shape))


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8", "float64"])
@pytest.mark.parametrize(
    ("shape", "y_shape"),
    [((91, 999, 101), (91, 1, 101)), ((1000, 1040), None), ((3, 601, 555), None), ((300_000, 3), None)],
)
def test_large_layouts(gpu, shape, y_shape, dtype):
    check_pair(gpu, *operands(shape, y_shape, dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "y_shape"),
    [
        ((61, 99, 101), (61, 99, 1)),
        ((61, 99, 101), (61, 1, 101)),
        ((200_001, 3), (200_001, 1)),
        ((3000, 200), (200,)),
        ((3000, 200), (3000, 1)),
        ((300, 130, 17), (130, 1)),
        ((30, 500, 40), (30, 1, 40)),
        ((7, 100_003), (7, 1)),
        ((1_000_003,), ()),
    ],
)
def test_large_sums(gpu, shape, y_shape, dtype):
    check_sums(gpu, *operands(shape, y_shape, dtype))


def test_every_tail_and_offset(engine_machine):
    memory = whole_numbers(np.random.default_rng(3), 9000, "float16")
    for size in (*range(1, 18), 2047, 2048, 2049, 4095, 4096, 4097, 8193):
        for offset in (0, 1, 4, 8):
            check_pair(engine_machine, memory[offset : offset + size], memory[:size], memory[8 : 8 + size])


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (0,), (3, 0), (0, 3, 1)])
def test_empty_and_single(engine_machine, shape):
    x = np.full(shape, 2, "float16")
    check_pair(engine_machine, x, x, np.array(3, "float16"))
    check_sums(engine_machine, x, x, np.array(3, "float16"))


def test_more_axes_than_the_usual_kernel_has_room_for(engine_machine):
    rng = np.random.default_rng(4)
    g, x, y = (whole_numbers(rng, shape, "float16") for shape in [(2,) * 10, (2, 1) * 5, (1, 2) * 5])
    check_pair(engine_machine, g, x, y)
    check_sums(engine_machine, g, x, y)


def test_axis_says_where_the_lower_rank_starts(engine_machine):
    rng = np.random.default_rng(5)
    g, y = whole_numbers(rng, (2, 3, 4), "float16"), whole_numbers(rng, (3,), "float16")
    assert_array_equal(engine_machine.run(PAIR, g, y, g, axis=1)[0], g + y[:, None] * g)
    assert_array_equal(engine_machine.run(SUMS, g, g, y, axis=1)[1], (2 * g).sum((0, 2)), strict=True)


def test_outputs_follow_the_order_that_the_inputs_share(engine_machine):
    x = whole_numbers(np.random.default_rng(6), (4, 5, 6), "float16").transpose(2, 0, 1)
    first, _ = PAIR(*map(engine_machine.put, (x, x, x[0, 0])))
    assert first.strides == x.strides
    assert_array_equal(engine_machine.get(first), x + x * x[0, 0])


def test_buffers_of_any_layout_and_in_place(engine_machine):
    rng = np.random.default_rng(7)
    for _ in range(30):
        shape = random_shape(rng, 10_000)
        x, y, z = (whole_numbers(rng, s, "float16") for s in (shape, partner(rng, shape), shape))
        expected = x + y * z, x - z
        *inputs, spare = (engine_machine.put(scrambled(rng, a)) for a in (x, y, z, np.zeros_like(x)))
        results = PAIR(*inputs, out=[spare, inputs[0]])
        assert results[0] is spare and results[1] is inputs[0]
        assert_array_equal([engine_machine.get(result) for result in results], expected)


def test_mixed_dtypes_setup_and_preamble(engine_machine):
    kernel = ElementwiseKernel(
        "masked",
        ["x", "keep"],
        ["kept", "kept > 0", "twice(kept)"],
        setup="const T kept = keep ? x : 0;",
        preamble="template <class T> __device__ T twice(T x) { return 2 * x; }",
    )
    x = whole_numbers(np.random.default_rng(8), 5000, ml_dtypes.bfloat16)
    keep = np.arange(5000) % 3 > 0
    results = engine_machine.run(kernel, x, keep, out_dtypes=["float64", "bool", "int8"])
    kept = np.where(keep, x.astype(np.float64), 0)
    for result, expected in zip(results, (kept, kept > 0, (2 * kept).astype(np.int8)), strict=True):
        assert_array_equal(result, expected, strict=True)


def test_half_sums_accumulate_in_float32(engine_machine):
    ones = np.ones((5000, 8), "float16")
    assert_array_equal(engine_machine.run(SUMS, ones, ones, ones[0])[1], 10_000)


def test_sums_in_other_dtypes(engine_machine):
    kernel = ElementwiseKernel("tally", ["x", "like"], ["x > 2", "x > 0", "x / 64"], sum_to=["like"] * 3)
    x = whole_numbers(np.random.default_rng(10), (3000, 3), "float32").clip(max=[1, 2, 3]).astype("float32")
    dtypes = ["bool", "int16", ml_dtypes.float8_e5m2]
    results = engine_machine.run(kernel, x, x[0], out_dtypes=dtypes)
    for result, terms, dtype in zip(results, (x > 2, x > 0, x / 64), dtypes, strict=True):
        assert_array_equal(result, terms.sum(0).astype(dtype), strict=True)


def test_sums_are_the_same_on_every_run(gpu):
    rng = np.random.default_rng(9)
    g, y = gpu.put(rng.standard_normal((4001, 300), "float32")), gpu.put(np.ones(300, "float32"))
    assert len({gpu.get(SUMS(g, g, y)[1]).tobytes() for _ in range(5)}) == 1


def test_subnormals_are_kept(gpu):
    tiny = np.full(5000, 1e-40, "float32")
    check_pair(gpu, tiny, tiny, np.array(2, "float32"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: PAIR(a(3), a(3)), "pair takes the inputs x, y, z, but got 2 arrays"),
        (lambda a: PAIR(a(3), a(3), 2.0), "pair needs z to be a CuPy array, but it is of type float"),
        (lambda a: PAIR(a(3), a(3), np.ones(3)), "z to be a CuPy array, but it is of type numpy.ndarray"),
        (lambda a: PAIR(a(3), a(4), a(3)), r"cannot broadcast x of shape \(3,\) and y of shape \(4,\)"),
        (lambda a: PAIR(a(3), a(3), a(3), axis=2), "from -1 to 1, but axis=2"),
        (lambda a: PAIR(a(3), a(3), a(3), axis=0.0), "but axis=0.0"),
        (lambda a: PAIR(a(3), a(3), a(3, "int16")), "needs out_dtypes.*z is int16"),
        (lambda a: PAIR(a(3), a(3), a(3), out_dtypes=["int8"]), "out_dtypes to be a list of 2"),
        (lambda a: PAIR(a(3), a(3), a(3), out=a(3)), "out to be a list of 2"),
        (
            lambda a: PAIR(a(3), a(3), a(3), out=[a(3), a(4)]),
            r"out\[1\] to have shape \(3,\), but it has \(4,\)",
        ),
        (lambda a: PAIR(a(3), a(3), a(3), out=[a(3), a(3)], wanted=[True, False]), "takes out alone"),
        (lambda a: PAIR(a(3), a(3), a(3), out=[b := a(3), b]), r"out\[1\].*overlaps that of out\[0\]"),
        (lambda a: PAIR((b := a(4))[:3], a(3), a(3), out=[b[1:], a(3)]), "overlaps that of x"),
    ],
)
def test_a_wrong_call_is_refused(engine_machine, call, message):
    with pytest.raises(UsageError, match=message):
        call(lambda size, dtype="float16": engine_machine.put(np.ones(size, dtype)))


def test_unusable_memory_is_refused(engine_machine):
    x = engine_machine.put(np.ones(3, "float16"))
    repeated = engine_machine.put(np.broadcast_to(np.ones(1, "float16"), 3))
    with pytest.raises(UsageError, match="let its elements overlap"):
        PAIR(x, x, x, out=[repeated, x])
    with pytest.raises(UsageError, match="each element of z at a multiple of its 2 bytes"):
        PAIR(x, x, engine_machine.put(np.zeros(7, "uint8")[1:].view("float16")))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("my op", ["x"], ["x"]), {}, "identifiers, not 'my op'"),
        (("op", ["x); int y = (0"], ["x"]), {}, "identifiers"),
        (("op", "xy", ["x"]), {}, "inputs to be a list of one or more strings, not 'xy'"),
        (("op", ["x"], []), {}, "outputs to be a list of one or more strings"),
        (("op", ["x", "x"], ["x"]), {}, "a different name for each input"),
        (("op", ["x"], ["x"] * 32), {}, "at most 32"),
        (("op", ["x"], ["x"]), {"sum_to": ["y"]}, r"sum_to=\['y'\]"),
    ],
)
def test_a_wrong_definition_is_refused(arguments, options, message):
    with pytest.raises(UsageError, match=message):
        ElementwiseKernel(*arguments, **options)
