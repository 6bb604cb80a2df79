"""Forward faults that tidy inputs hide. A plain declaration must generate the inputs that show them."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import optest
from optest.results.settings import settings

from .planted import both_twins, run_declared, verdict

pytestmark = [
    both_twins,
    pytest.mark.usefixtures("both_plans"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def check(faulty, op, reference, dtype="float32", shapes=(("rows", "cols"),), **declaration):
    """`op` gets float32 arrays, and its result is rounded to `dtype`."""

    def kernel(*arrays, **named):
        wide = (x.astype(np.float32, order="C") for x in (*arrays, *named.values()))
        return np.asarray(op(*wide)).astype(optest.as_dtype(dtype))

    inputs = {name: optest.Tensor(*dims) for name, dims in zip("xy", shapes, strict=False)}
    with verdict(faulty):
        run_declared(kernel, reference, inputs, [dtype], **declaration)


def row_sum(x):
    return x.sum(-1, keepdims=True)


def row_mean(x):
    return x.mean(-1, keepdims=True)


def shifted(x):
    return x - x.max(-1, keepdims=True, initial=-np.inf)


def softmax(x):
    return np.exp(shifted(x)) / row_sum(np.exp(shifted(x)))


def layer_norm(x):
    centred = x - row_mean(x)
    return centred / np.sqrt(row_mean(centred**2) + 1e-5)


def relu(x):
    return np.maximum(x, 0)


def gelu(x):
    return x / 2 * np.vectorize(math.erfc, otypes=[x.dtype])(-x / math.sqrt(2))


def without_low_bits(x, count):
    return np.where(np.isnan(x), x, (x.view(np.uint32) >> count << count).view(np.float32))


class TestTailShapes:
    def test_columns_past_the_last_whole_warp_dropped(self, faulty):
        def op(x):
            width = x.shape[1]
            return x[:, : width // 32 * 32 if faulty and width > 32 else width].sum(-1)

        check(faulty, op, lambda x: x.sum(-1))

    def test_tail_past_512_taken_from_the_first_row(self, faulty):
        def op(x):
            tail = x[:1, 512:] if faulty else x[:, 512:]
            x[:, 512:] = tail
            return 2 * x

        check(faulty, op, lambda x: 2 * x)

    def test_one_block_of_1024_columns(self, faulty):
        check(faulty, lambda x: x[:, : 1024 if faulty else None].sum(-1), lambda x: x.sum(-1), "bfloat16")


class TestSpecialValues:
    @pytest.mark.parametrize("part", ["body", "tail"])
    def test_nan_becomes_zero(self, faulty, part):
        def op(x):
            in_body = np.arange(len(x)) < len(x) // 16 * 16
            return np.where(faulty & (in_body == (part == "body")), np.fmax(x, 0), relu(x))

        check(faulty, op, relu, shapes=[("n",)])

    def test_infinity_masked_by_multiplying(self, faulty):
        check(faulty, lambda x: x * (x > 0) if faulty else relu(x), relu)

    def test_row_of_nothing_but_minus_infinity(self, faulty):
        def masked_softmax(x):
            return np.where((x == -np.inf).all(-1, keepdims=True), 0, softmax(x))

        def op(x):
            return softmax(x) if faulty and x.shape[1] > 1 else masked_softmax(x)

        check(faulty, op, masked_softmax)

    def test_sign_of_negative_zero_lost(self, faulty):
        def sign(x):
            return np.where(np.signbit(x) & ~np.isnan(x), -1.0, 1.0)

        check(faulty, lambda x: np.where(x < 0, -1, 1) if faulty else sign(x), sign, "float16")

    def test_float16_subnormals_flushed(self, faulty):
        def op(x):
            return 1024 * np.where(faulty & (np.abs(x) < 2**-14), 0, x)

        check(faulty, op, lambda x: 1024 * x, "float16")


class TestEmptyAndSingle:
    def test_sum_of_nothing_from_the_mean(self, faulty):
        check(faulty, lambda x: x.mean(-1) * x.shape[1] if faulty else x.sum(-1), lambda x: x.sum(-1))

    def test_product_over_nothing_left_unwritten(self, faulty):
        def op(x, y):
            result = np.empty((len(x), y.shape[1]), x.dtype)
            if len(y) or not faulty:
                np.matmul(x, y, out=result)
            return result

        check(faulty, op, lambda x, y: x @ y, shapes=[("m", "k"), ("k", "n")])

    def test_no_rows_gives_the_wrong_shape(self, faulty):
        check(faulty, lambda x: np.empty(0) if faulty and not len(x) else 2 * x, lambda x: 2 * x)

    def test_single_row_squeezed_away(self, faulty):
        check(faulty, lambda x: row_sum(x).squeeze(None if faulty else -1), lambda x: x.sum(-1))

    def test_zero_dimensions_become_one(self, faulty):
        check(faulty, lambda x: 2 * (np.atleast_1d(x) if faulty else x), lambda x: 2 * x, shapes=[()])


class TestRange:
    def test_variance_in_one_pass_cancels(self, faulty):
        def one_pass(x):
            return (x - row_mean(x)) / np.sqrt(row_mean(x * x) - row_mean(x) ** 2 + 1e-5)

        check(faulty, one_pass if faulty else layer_norm, layer_norm)

    def test_mean_overflows_float16(self, faulty):
        def op(x):
            return x.sum(-1).astype(np.float16 if faulty else np.float32) / np.float32(x.shape[1])

        check(faulty, op, lambda x: x.mean(-1), "float16")

    def test_softmax_without_the_maximum(self, faulty):
        check(faulty, lambda x: np.exp(x) / row_sum(np.exp(x)) if faulty else softmax(x), softmax)


class TestPrecision:
    def test_softmax_summed_in_bfloat16(self, faulty):
        def op(x):
            powers = np.exp(shifted(x))
            return powers / row_sum(powers.astype(bfloat16) if faulty else powers).astype(np.float32)

        check(faulty, op, softmax, "bfloat16")

    def test_sum_carried_in_bfloat16(self, faulty):
        check(
            faulty, lambda x: (x.astype(bfloat16) if faulty else x).sum(-1), lambda x: x.sum(-1), "bfloat16"
        )

    def test_product_in_tf32(self, faulty):
        def op(x, y):
            return without_low_bits(x, 13) @ without_low_bits(y, 13) if faulty else x @ y

        check(faulty, op, lambda x, y: x @ y, shapes=[("m", "k"), ("k", "n")])

    def test_float16_routed_through_bfloat16(self, faulty):
        def op(x):
            return np.tanh(x).astype(bfloat16 if faulty else np.float32)

        check(faulty, op, np.tanh, "float16")


class TestRounding:
    def test_truncated(self, faulty):
        def op(x):
            return without_low_bits(3 * x, 16) if faulty else 3 * x

        check(faulty, op, lambda x: 3 * x, "bfloat16", max_ulp=0.5)

    def test_one_value_in_65536_wrong(self, faulty):
        def op(x):
            return np.where(faulty & (x == 1000.5), -1000, -x)

        check(faulty, op, np.negative, "float16", shapes=[("n",)], max_ulp=0.5, exhaustive=True)

    def test_rounded_twice(self, faulty):
        def op(x):
            return (x.astype(np.float32) if faulty else x).astype(np.float16)

        inputs = (np.array([3.14, 1 + 2**-11 + 2**-40]),)
        with verdict(faulty):
            optest.check_output(op, inputs, reference=lambda x: x, out_dtype="float16", max_ulp=0.5)


class TestFormula:
    def test_mod_takes_the_sign_of_the_dividend(self, faulty):
        check(faulty, np.fmod if faulty else np.mod, lambda x, y: np.mod(x, y), shapes=[("n",), ("n",)])

    def test_mod_wrong_only_for_a_negative_divisor(self, faulty):
        def op(x, y):
            return np.where(faulty & (x > 0) & (y < 0), np.fmod(x, y), np.mod(x, y))

        check(faulty, op, lambda x, y: np.mod(x, y), "float16", shapes=[("n",), ("n",)])

    def test_n_minus_1_for_n(self, faulty):
        def op(x):
            centred, count = x - row_mean(x), max(x.shape[1] - faulty, 1)
            return centred / np.sqrt(row_sum(centred**2) / count + 1e-5)

        check(faulty, op, layer_norm, "bfloat16")

    def test_epsilon_outside_the_root(self, faulty):
        def rms_norm(x):
            return x / np.sqrt(row_mean(x * x) + 1e-6)

        def op(x):
            return x / (np.sqrt(row_mean(x * x)) + 1e-6) if faulty else rms_norm(x)

        check(faulty, op, rms_norm, "bfloat16")

    def test_tanh_gelu_for_erf(self, faulty):
        def tanh_gelu(x):
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))

        check(faulty, tanh_gelu if faulty else gelu, gelu, shapes=[("n",)])


def test_32_bit_index(faulty):
    if not settings.huge:
        pytest.skip("Cases past 2^31 elements are opt-in: this one needs over 8 GiB of memory.")

    def op(x):
        result = np.zeros(x.shape, x.dtype)
        end = 2**31 if faulty else None
        np.negative(x[:end], out=result[:end])
        return result

    with verdict(faulty):
        run_declared(op, lambda x: -x, {"x": optest.Tensor("n")}, ["float16"], huge=True)
