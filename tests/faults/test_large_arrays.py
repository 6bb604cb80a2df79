"""Arrays large enough to be judged where they lie, in each framework that can do that.

Without a GPU, torch and JAX are made to take the same path on the CPU.
"""

import math
from importlib import import_module

import numpy as np
import pytest

import optest
from optest import KernelError, Tensor, UsageError
from optest.frameworks import get_framework, transfers
from optest.results.records import progress_listeners

from .corpus import require_device, to_framework
from .planted import both_twins, run_declared, sample, verdict

HOMES = [("torch", "cpu"), ("jax", "cpu"), ("torch", "cuda"), ("jax", "cuda"), ("cupy", "cuda")]
ROWS, COLUMNS = 300, 1024


class Home:
    def __init__(self, framework, place):
        self.framework, self.place = framework, place
        self.xp = import_module("jax.numpy" if framework == "jax" else framework)

    def array(self, values, dtype="bfloat16"):
        values = values.astype(optest.as_dtype(dtype))
        return (
            self.xp.asarray(values)
            if self.framework == "cupy"
            else to_framework(values, self.framework, self.place)
        )

    def cast(self, x, dtype):
        return (
            x.to(getattr(self.xp, dtype)) if self.framework == "torch" else x.astype(optest.as_dtype(dtype))
        )

    def fused(self, function, dtype="bfloat16"):
        def kernel(*arrays):
            results = function(*(self.cast(x, "float32") for x in arrays))
            return (
                tuple(self.cast(y, dtype) for y in results)
                if type(results) is tuple
                else self.cast(results, dtype)
            )

        return kernel


@pytest.fixture(params=HOMES, ids="-".join)
def home(request, monkeypatch):
    framework, place = request.param
    require_device(framework, place)
    pytest.importorskip(framework)
    if place == "cpu":
        monkeypatch.setattr(get_framework(framework), "computes_on", lambda array: True)
    return Home(framework, place)


def rms_norm(x, w):
    return x * ((x * x).mean(-1, keepdims=True) + 1e-6) ** -0.5 * w


def rms_norm_backward(grad, x, w, factor=1):
    scale = ((x * x).mean(-1, keepdims=True) + 1e-6) ** -0.5
    return scale * (grad * w - x * scale**2 * (grad * w * x).mean(-1, keepdims=True)), (grad * x * scale).sum(
        0
    ) * factor


@both_twins
def test_a_loss_that_works_in_float32_whatever_it_is_given(home, faulty):
    def mean_square(x):
        return (home.cast(x, "float32") ** 2).mean(-1)

    def backward(grad, x):
        return home.cast(grad[:, None] * x * (2.1 if faulty else 2) / COLUMNS, "float32")

    with verdict(faulty):
        optest.check_grad(
            mean_square, (home.array(sample(ROWS, COLUMNS) / 99, "float32"),), backward=backward
        )


@both_twins
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_output_that_is_an_epsilon_out(home, faulty, dtype):
    error = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-19}[dtype] * faulty
    inputs = home.array(sample(ROWS, COLUMNS), dtype), home.array(sample(COLUMNS), dtype)
    with verdict(faulty):
        record = optest.check_output(
            home.fused(lambda x, w: rms_norm(x, w) * (1 + error), dtype), inputs, reference=rms_norm
        )
        assert not any("traced" in note for note in record.notes)


@both_twins
def test_gradient_that_is_an_epsilon_out(home, faulty):
    inputs = home.array(sample(ROWS, COLUMNS)), home.array(sample(COLUMNS))
    backward = home.fused(lambda *arrays: rms_norm_backward(*arrays, 1 + 2**-7 * faulty))
    with verdict(faulty):
        optest.check_grad(home.fused(rms_norm), inputs, backward=backward, reference=rms_norm)


@both_twins
def test_op_as_its_own_reference(home, faulty):
    inputs = home.array(sample(ROWS, COLUMNS), "float32"), home.array(sample(COLUMNS), "float32")
    with verdict(faulty):
        optest.check_grad(
            rms_norm, inputs, backward=lambda *arrays: rms_norm_backward(*arrays, 1 + 1e-3 * faulty)
        )


def test_one_wrong_element_is_named(home):
    spike = np.zeros((ROWS, COLUMNS))
    spike[123, 456] = 1
    spike = home.array(spike, "float32")
    with pytest.raises(KernelError, match="wrong in 1 of") as caught:
        optest.check_output(
            home.fused(lambda x: x * x + spike),
            (home.array(sample(ROWS, COLUMNS)),),
            reference=lambda x: x * x,
        )
    assert caught.value.findings[0].index == (123, 456)


@both_twins
def test_masks_and_integers(home, faulty):
    def op(x):
        return (
            home.xp.where(x > 0, x, -math.inf),
            (x >= 0) if faulty else (x > 0),
            home.cast(x, "float32").argmax(-1),
        )

    x = home.array(np.round(sample(ROWS, COLUMNS) * 8) / 8)
    with verdict(faulty):
        optest.check_output(
            op, (x,), reference=lambda x: (home.xp.where(x > 0, x, -math.inf), x > 0, x.argmax(-1))
        )


@both_twins
def test_ties_may_go_to_any_element(home, faulty):
    def backward(grad, x):
        tied = x == home.xp.amax(x, -1)[:, None]
        return grad[:, None] * (tied if faulty else tied & (tied.cumsum(-1) == 1))

    x = home.array(np.round(sample(ROWS, COLUMNS) * 4) / 4, "float32")
    with verdict(faulty):
        optest.check_grad(
            lambda x: home.xp.amax(x, -1), (x,), backward=backward, reference=lambda x: home.xp.amax(x, -1)
        )


def test_nothing_large_comes_to_the_host(home, monkeypatch):
    adapter, sizes = get_framework(home.framework), [0]
    fetch = adapter.to_numpy
    monkeypatch.setattr(adapter, "to_numpy", lambda array: sizes.append(array.nbytes) or fetch(array))
    inputs = home.array(sample(ROWS, COLUMNS)), home.array(sample(COLUMNS))
    optest.check_output(home.fused(rms_norm), inputs, reference=rms_norm)
    assert max(sizes) < inputs[0].nbytes


def test_overwritten_input(home):
    if home.framework == "jax":
        pytest.skip("JAX arrays cannot be overwritten.")

    def op(x):
        x[-1, -1] = 7
        return x * 1

    with pytest.raises(KernelError, match="overwritten by the kernel, in 1 of"):
        optest.check_output(op, (home.array(sample(ROWS, COLUMNS), "float32"),), reference=lambda x: x)


@both_twins
def test_declared_class_repeats_a_stretch_of_values(home, faulty, monkeypatch):
    monkeypatch.setattr("optest.inputs.space._DRAWN_WHOLE", transfers.ON_DEVICE_FROM)

    def relu(x):
        return home.xp.where(x < 0, 0, x)

    declaration = {"framework": home.framework, "reference_framework": home.framework, "places": [home.place]}
    with verdict(faulty):
        op = (lambda x: home.xp.where(x > 0, x, 0)) if faulty else relu
        run_declared(op, relu, {"x": Tensor(ROWS, COLUMNS)}, no_need_check_grad=True, **declaration)


def test_numpy_reference_of_a_gpu_case_says_that_it_is_slow(home, monkeypatch):
    monkeypatch.setattr("optest.checks.capacity._WORTH_ASKING", ROWS)
    shown = []
    monkeypatch.setattr(
        "optest.results.records.progress_listeners",
        [*progress_listeners, lambda text, *_: shown.append(text)],
    )
    inputs = home.array(sample(ROWS, COLUMNS)), home.array(sample(COLUMNS))
    optest.check_output(home.fused(rms_norm), inputs, reference=rms_norm, reference_framework="numpy")
    assert shown and all(("far quicker" in text) == (home.place == "cuda") for text in shown)


def test_check_that_cannot_fit_says_so_first(home, monkeypatch):
    monkeypatch.setattr("optest.checks.capacity._WORTH_ASKING", ROWS)
    monkeypatch.setattr(get_framework(home.framework), "free_memory", lambda device: 10**6)
    with pytest.raises(UsageError, match=r"does not fit.* Up to about [\d,]+ elements would fit"):
        optest.check_output(pytest.fail, (home.array(sample(ROWS, COLUMNS)),), reference=lambda x: x)


def test_reference_that_runs_out_of_memory_is_not_the_kernels_fault():
    def reference(x):
        raise MemoryError

    with pytest.raises(UsageError, match="does not fit"):
        run_declared(np.sin, reference, {"x": Tensor("n")})
