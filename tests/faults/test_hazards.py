"""Faults of memory, layout and state, in kernels that work on raw addresses as a C extension does."""

import ctypes
import itertools
import math

import numpy as np
import pytest

import optest

from .planted import both_twins, sample, verdict


class NumPyKit:
    array = staticmethod(np.array)
    dense = staticmethod(np.ascontiguousarray)

    def empty(self, shape, like):
        return np.empty(shape, like.dtype)

    def address(self, x):
        return x.ctypes.data

    def strides(self, x):
        return tuple(stride // x.itemsize for stride in x.strides)

    def check_grad(self, forward, backward, *inputs, **options):
        return optest.check_grad(forward, inputs, backward=backward, reference=forward, **options)


class TorchKit:
    def __init__(self):
        self.torch = pytest.importorskip("torch")

    def array(self, values):
        return self.torch.tensor(values)

    def dense(self, x):
        return x.contiguous()

    def empty(self, shape, like):
        return self.torch.empty(shape, dtype=like.dtype)

    def address(self, x):
        return x.data_ptr()

    def strides(self, x):
        return x.stride()

    def check_grad(self, forward, backward, *inputs, **options):
        class Kernel(self.torch.autograd.Function):
            @staticmethod
            def forward(ctx, *arrays):
                ctx.save_for_backward(*arrays)
                return forward(*arrays)

            @staticmethod
            def backward(ctx, grad):
                # `.data` hides a write from autograd's version counter, as a compiled kernel does.
                return backward(grad, *(x.data for x in ctx.saved_tensors))

        return optest.check_grad(lambda *arrays: Kernel.apply(*arrays), inputs, reference=forward, **options)


@pytest.fixture(params=[NumPyKit, TorchKit], ids=["numpy", "torch"])
def kit(request):
    return request.param()


def memory(kit, x, extra=0, shift=0):
    """The elements that follow the address of `x` (less `shift` bytes), whatever its strides."""
    size = (math.prod(x.shape) + extra) * x.itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(kit.address(x) - shift), f"f{x.itemsize}")


def doubled(kit, x, source=None):
    """Twice `source`, which defaults to the memory of `x`, in a new array of the shape of `x`."""
    result = kit.empty(x.shape, x)
    memory(kit, result)[:] = 2 * (memory(kit, x) if source is None else source)
    return result


def double(x):
    return 2 * x


def check_doubles(kit, op, *shape, **options):
    return optest.check_output(op, (kit.array(sample(*shape)),), reference=double, **options)


@both_twins
class TestStrides:
    def test_ignored(self, kit, faulty):
        with verdict(faulty):
            check_doubles(kit, lambda x: doubled(kit, x if faulty else kit.dense(x)), 6, 10)

    def test_step_of_a_vector_ignored(self, kit, faulty):
        with verdict(faulty):
            check_doubles(kit, lambda x: doubled(kit, x if faulty else kit.dense(x)), 40)

    def test_only_the_last_stride_looked_at(self, kit, faulty):
        def op(x):
            return doubled(kit, x if faulty and kit.strides(x)[-1] == 1 else kit.dense(x))

        with verdict(faulty):
            check_doubles(kit, op, 3, 4, 8)

    def test_second_input_taken_as_dense(self, kit, faulty):
        def op(x, y):
            return x + doubled(kit, y if faulty else kit.dense(y))

        inputs = (kit.array(sample(6, 10)), kit.array(sample(10, 6).T.copy()))
        with verdict(faulty):
            optest.check_output(op, inputs, reference=lambda x, y: x + 2 * y)

    def test_cotangent_taken_as_dense(self, kit, faulty):
        def backward(grad, x):
            return (doubled(kit, grad if faulty else kit.dense(grad)),)

        with verdict(faulty):
            kit.check_grad(double, backward, kit.array(sample(6, 10)))

    def test_stride_zero_cotangent_taken_as_dense(self, kit, faulty):
        def backward(grad, x):
            return (doubled(kit, grad if faulty and 0 in kit.strides(grad) else kit.dense(grad)),)

        with verdict(faulty):
            kit.check_grad(double, backward, kit.array(sample(6, 10)))

    def test_misaligned_address_rounded_down(self, kit, faulty):
        def op(x):
            x = kit.dense(x)
            return doubled(kit, x, memory(kit, x, shift=kit.address(x) % 16 if faulty else 0))

        with verdict(faulty):
            check_doubles(kit, op, 6, 16)


@both_twins
class TestState:
    def test_plan_cached_without_strides(self, kit, faulty):
        plans = {}

        def op(x):
            key = x.shape if faulty else (x.shape, kit.strides(x))
            needs_copy = plans.setdefault(key, kit.strides(x) != (x.shape[1], 1))
            return doubled(kit, kit.dense(x) if needs_copy else x)

        with verdict(faulty):
            check_doubles(kit, op, 6, 10)

    def test_packed_weights_cached_by_shape(self, kit, faulty):
        packed = {}

        def op(x, w):
            if not faulty:
                packed.clear()
            return x @ packed.setdefault((w.shape, w.dtype), w * 1)

        with verdict(faulty):
            optest.check_output(
                op, (kit.array(sample(4, 6)), kit.array(sample(6, 5))), reference=lambda x, w: x @ w
            )

    def test_backward_keeps_its_first_input(self, kit, faulty):
        saved = {}

        def backward(grad, x):
            if not faulty:
                saved.clear()
            return (grad * saved.setdefault((x.shape, x.dtype), 2 * x),)

        with verdict(faulty):
            kit.check_grad(lambda x: x * x, backward, kit.array(sample(6, 10)))

    def test_autotuner_accumulates_on_the_first_call(self, kit, faulty):
        tuned = set()

        def op(x):
            result = x * 0
            if x.shape not in tuned:
                tuned.add(x.shape)
                result += 2 * x
                if not faulty:
                    result[...] = 0
            return result + 2 * x

        with verdict(faulty):
            check_doubles(kit, op, 6, 10)

    def test_race_loses_an_update_now_and_then(self, kit, faulty):
        """The twin adds its partial sums in another order each time, as atomics do."""
        calls = itertools.count()

        def op(x):
            call = next(calls)
            order = np.random.default_rng(call).permutation(8)
            arrived = order[1:] if faulty and call % 2 else order
            return sum(x[:, 32 * warp : 32 * warp + 32].sum(-1) for warp in arrived)

        with verdict(faulty):
            optest.check_output(op, (kit.array(sample(6, 256)),), reference=lambda x: x.sum(-1))


@both_twins
class TestOverwriting:
    def test_input_used_as_scratch(self, kit, faulty):
        def op(x):
            scratch = x if faulty else x * 1
            scratch *= 2
            return scratch * 1

        with verdict(faulty):
            check_doubles(kit, op, 6, 10)

    def test_cotangent_reused_for_the_gradient(self, kit, faulty):
        def backward(grad, x):
            result = kit.dense(grad) if faulty else grad * 1
            result *= 2
            return (result,)

        with verdict(faulty):
            kit.check_grad(double, backward, kit.array(sample(6, 10)))

    def test_input_reused_for_the_gradient(self, kit, faulty):
        def backward(grad, x):
            result = x if faulty else x * 1
            result *= 2 * grad
            return (result,)

        with verdict(faulty):
            kit.check_grad(lambda x: x * x, backward, kit.array(sample(6, 10)))


@both_twins
class TestUnwritten:
    def test_last_three_elements(self, kit, faulty):
        def op(x):
            result = kit.empty(x.shape, x)
            end = len(x) // 4 * 4 if faulty else len(x)
            result[:end] = 2 * x[:end]
            return result

        with verdict(faulty):
            check_doubles(kit, op, 4099)

    def test_zeros_left_to_fresh_memory(self, kit, faulty):
        """An array this large comes zeroed from the operating system, which hides the fault."""

        def op(x):
            result = kit.empty(x.shape, x)
            if not faulty:
                result[...] = 0
            result[x > 0] = x[x > 0]
            return result

        with verdict(faulty):
            optest.check_output(op, (kit.array(sample(512, 512)),), reference=lambda x: x.clip(0))

    def test_product_over_nothing(self, kit, faulty):
        def op(a, b):
            result = kit.empty((4, 4), a)
            if a.shape[1] or not faulty:
                result[...] = a @ b
            return result

        with verdict(faulty):
            optest.check_output(
                op, (kit.array(sample(4, 0)), kit.array(sample(0, 4))), reference=lambda a, b: a @ b
            )

    def test_given_buffer_added_to(self, kit, faulty):
        def op(x, out):
            out[...] = out + 2 * x if faulty else 2 * x

        with verdict(faulty):
            check_doubles(kit, op, 6, 10)

    def test_gradient_of_unused_rows(self, kit, faulty):
        def backward(grad, x):
            result = kit.empty(x.shape, x)
            result[:4] = 2 * grad
            if not faulty:
                result[4:] = 0
            return (result,)

        with verdict(faulty):
            kit.check_grad(lambda x: 2 * x[:4], backward, kit.array(sample(6, 10)))


@both_twins
class TestOutOfBounds:
    """33 float32 elements leave malloc room for one more, so a stray write harms nothing if unfenced."""

    def test_write_past_own_output(self, kit, faulty):
        def op(x):
            result = doubled(kit, kit.dense(x))
            memory(kit, result, extra=int(faulty))[33:] = 0
            return result

        with verdict(faulty):
            check_doubles(kit, op, 33)

    def test_write_past_given_buffer(self, kit, faulty):
        def op(x, out):
            out[...] = 2 * x
            memory(kit, out, extra=int(faulty))[33:] = 0

        with verdict(faulty):
            check_doubles(kit, op, 33)

    def test_read_past_input_masked_by_zero(self, kit, faulty):
        def op(x):
            x = kit.dense(x)
            loaded = memory(kit, x, extra=int(faulty))
            return doubled(kit, x, loaded[:33] + (loaded[33:] * 0).sum())

        with verdict(faulty):
            check_doubles(kit, op, 33)


@both_twins
def test_only_first_element_of_cotangent_used(kit, faulty):
    def backward(grad, x):
        return (2 * x * (grad[0, 0] if faulty else grad),)

    with verdict(faulty):
        kit.check_grad(lambda x: x * x, backward, kit.array(sample(6, 10)))


def test_refusing_a_layout_is_not_a_fault(kit):
    def op(x):
        if kit.strides(x) != (10, 1):
            raise ValueError("x must be contiguous.")
        return doubled(kit, x)

    assert check_doubles(kit, op, 6, 10).status == "passed"


@both_twins
def test_tolerance_that_accepts_zeros(faulty):
    expected = np.full((2, 4096), 1 / 4096)
    with verdict(faulty):
        optest.assert_close(expected.astype(np.float32), expected, atol=1e-2 if faulty else 1e-9)


@both_twins
def test_wrong_output_in_the_memory_of_the_expected_one(faulty):
    workspace = np.zeros((6, 10))

    def op(x):
        return np.multiply(x, 3, out=workspace) if faulty else 2 * x

    with verdict(faulty):
        optest.check_output(
            op, (sample(6, 10, dtype=np.float64),), reference=lambda x: np.multiply(x, 2, out=workspace)
        )
