"""Faults that show only when a kernel is run as in production. Each has a right twin."""

import subprocess
import sys
import threading

import numpy as np
import pytest

import optest
from optest import Contract, KernelError, Size, Tensor, UsageError, check_grad, check_output
from optest.calls import contract
from optest.checks.hazards import HAZARDS

from ..harness.declaring import GRAD, call, declare, failure
from .planted import both_twins, run_declared, sample, verdict

X, Y, Z = sample(6, 10), sample(10, 6).T.copy(), sample(60).reshape(6, 10)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def shown_by(hazard, faulty, check, **fields):
    """The twin passes. The planted kernel fails by this hazard, and by no other."""
    if not faulty:
        return check(Contract(**fields))
    with pytest.raises(KernelError) as caught:
        check(Contract(**fields))
    assert {finding.hazard for finding in caught.value.findings} == {hazard}
    assert "advice" in str(caught.value)
    assert f"skip={(hazard,)!r}" in check(Contract(skip=hazard, **fields)).loosened
    return str(caught.value)


def function(torch, **methods):
    members = {name: staticmethod(x) if callable(x) else x for name, x in methods.items()}
    return type("Toy", (torch.autograd.Function,), members).apply


def test_each_hazard_has_one_name():
    assert [*(hazard.name for hazard in HAZARDS), "launch limits"] == list(contract.HAZARDS)
    with pytest.raises(UsageError, match="Did you mean 'graph'"):
        Contract(skip="graphs")


@both_twins
@pytest.mark.parametrize("counted", [True, False], ids=["seen by torch", "through a pointer"])
def test_backward_writes_into_a_saved_value(torch, counted, faulty):
    def forward(ctx, x, y):
        ctx.save_for_backward(x.clone(), y.clone())
        return x * y

    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y, (x if counted else x.data).mul_(grad) if faulty else x * grad

    op, inputs = function(torch, forward=forward, backward=backward), (torch.tensor(X), torch.tensor(Y))
    shown_by("backward twice", faulty, lambda c: check_grad(op, inputs, contract=c))


@both_twins
def test_stated_backward_writes_into_a_saved_value(faulty):
    def backward(grad, x, y, saved):
        return grad * y, np.multiply(saved[0], grad, out=saved[0] if faulty else None)

    op = lambda x, y: optest.Saved(x * y, x.copy())  # noqa: E731
    shown_by("backward twice", faulty, lambda c: check_grad(op, (X, Y), backward=backward, contract=c))


@both_twins
def test_backward_reads_a_global(torch, faulty):
    latest = []

    def forward(ctx, x, y):
        latest[:] = ctx.own = x, y
        return x * y

    op = function(
        torch,
        forward=forward,
        backward=lambda ctx, g: tuple(g * x for x in (latest if faulty else ctx.own)[::-1]),
    )
    shown_by("two forwards", faulty, lambda c: check_grad(op, (torch.tensor(X), torch.tensor(Y)), contract=c))


@both_twins
@pytest.mark.parametrize("saved", ["mask", "indices"])
def test_a_global_that_holds_a_mask_or_indices(torch, saved, faulty):
    latest = []

    def forward(ctx, x, index):
        latest[:] = ctx.own = x > 0, index
        return x.relu() if saved == "mask" else x[index]

    def backward(ctx, grad):
        mask, index = latest if faulty else ctx.own
        return grad * mask if saved == "mask" else grad.new_zeros(6, 10).index_add(0, index, grad), None

    op = function(torch, forward=forward, backward=backward)
    inputs = torch.tensor(X), torch.tensor([4, 0, 2])
    shown_by("two forwards", faulty, lambda c: check_grad(op, inputs, contract=c))


@both_twins
def test_the_forward_that_saves_values_is_judged_too(torch, faulty):
    op = function(torch, forward=lambda ctx, x: x * (3 if faulty and ctx.needs_input_grad[0] else 2))
    shown_by(
        "training",
        faulty,
        lambda c: check_output(op, (torch.tensor(X),), reference=lambda x: 2 * x, contract=c),
    )


@both_twins
def test_the_value_of_a_jax_fwd_rule(faulty):
    jax = pytest.importorskip("jax")
    op = jax.custom_vjp(lambda x: 2 * x)
    op.defvjp(lambda x: ((2 + faulty) * x, None), lambda _, grad: (2 * grad,))
    inputs = (jax.numpy.asarray(X),)
    shown_by("training", faulty, lambda c: check_output(op, inputs, reference=lambda x: 2 * x, contract=c))


def test_a_slip_in_a_frozen_path_is_no_refusal():
    def backward(grad, x, y, needs_grad):
        if needs_grad[0]:
            of_x = grad * y
        return of_x, grad * x

    with pytest.raises(KernelError, match="UnboundLocalError"):
        check_grad(lambda x, y: x * y, (X, Y), backward=backward)


@both_twins
@pytest.mark.parametrize("missing", [True, False])
def test_wrong_only_with_the_first_input_frozen(torch, missing, faulty):
    def forward(ctx, x, y, z):
        ctx.save_for_backward(x, y)
        return x * y + z

    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        wrong = faulty and ctx.needs_input_grad == (False, True, True)
        return grad * y, grad * x, (None if missing else 2 * grad) if wrong else grad

    op, inputs = function(torch, forward=forward, backward=backward), [*map(torch.tensor, (X, Y, Z))]
    message = shown_by("some gradients", faulty, lambda c: check_grad(op, inputs, contract=c))
    assert not faulty or (
        "with only input 1 and input 2 requiring" in message and ("is None" in message) == missing
    )


@both_twins
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_jvp_with_a_term_left_out(torch, dtype, faulty):
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y), ctx.save_for_forward(x, y)
        return x.relu() * y

    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y * (x > 0), grad * x.relu()

    def jvp(ctx, along_x, along_y):
        x, y = ctx.saved_tensors
        return along_x * y * (x > 0) + (0 if faulty else x.relu() * along_y)

    inputs = [torch.tensor(x).to(getattr(torch, dtype)) for x in (X, Y)]
    op = function(torch, forward=forward, backward=backward, jvp=jvp)
    shown_by("forward mode", faulty, lambda c: check_grad(op, inputs, contract=c))
    without = function(torch, forward=forward, backward=backward)
    assert any("forward mode" in note for note in check_grad(without, inputs).notes)


@both_twins
def test_batching_rule_on_the_wrong_axis(torch, faulty):
    def vmap(info, axes, x):
        return x.cumsum(-1) if faulty else x.movedim(axes[0], 0).cumsum(-1), axes[0] if faulty else 0

    op = function(torch, forward=lambda x: x.cumsum(-1), setup_context=lambda *_: None, vmap=vmap)
    options = {"reference": lambda x: x.cumsum(-1)}
    shown_by("vmap", faulty, lambda c: check_output(op, (torch.tensor(X),), contract=c, **options))


@both_twins
def test_jax_batching_rule(faulty):
    jax = pytest.importorskip("jax")
    op = jax.custom_batching.custom_vmap(lambda x: x.sum(0))
    op.def_vmap(lambda size, batched, x: (x.sum(0 if faulty else 1), True))
    inputs = (jax.numpy.asarray(sample(3, 4)),)
    shown_by("vmap", faulty, lambda c: check_output(op, inputs, reference=lambda x: x.sum(0), contract=c))


@both_twins
def test_backward_after_autocast(torch, faulty):
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x @ w.T

    def backward(ctx, grad):
        (x, w), grad = ctx.saved_tensors, grad if faulty else grad.to(ctx.saved_tensors[0].dtype)
        return grad @ w, grad.T @ x

    op, inputs = function(torch, forward=forward, backward=backward), (torch.tensor(X), torch.tensor(Y))
    check_grad(op, inputs)
    shown_by("autocast", faulty, lambda c: check_grad(op, inputs, contract=c), autocast=True)


@both_twins
def test_out_written_densely(faulty):
    def double(x, out):
        target = np.lib.stride_tricks.as_strided(out, strides=(40, 4)) if faulty else out
        target[...] = 2 * x

    shown_by(
        "buffer layout", faulty, lambda c: check_output(double, (X,), reference=lambda x: 2 * x, contract=c)
    )


def test_a_write_into_the_gaps_of_out():
    def double(x, out):
        if out.strides == (80, 8):
            np.lib.stride_tricks.as_strided(out, (6, 19), (80, 4))[...] = 0
        out[...] = 2 * x

    with pytest.raises(KernelError, match="between or around the elements"):
        check_output(double, (X,), reference=lambda x: 2 * x)


@both_twins
def test_out_that_is_an_input(faulty):
    def shift(x, out):
        for k in range(len(x))[:: 1 if faulty else -1]:
            out[k] = x[k] + (x[k - 1] if k else 0)

    def check(c):
        return check_output(shift, (X,), reference=lambda x: x + np.pad(x, [(1, 0), (0, 0)])[:-1], contract=c)

    check(Contract())
    shown_by("alias", faulty, check, may_alias="x")
    with pytest.raises(UsageError, match="takes no buffer"):
        check_output(np.sin, (X,), reference=np.sin, contract=Contract(may_alias=0))


@both_twins
def test_a_rows_bits_follow_the_batch(faulty):
    def total(x):
        return (x[:, ::-1] if faulty and len(x) == 1 else x).cumsum(-1)[:, -1]

    def check(c):
        return check_output(total, (sample(4, 999),), reference=lambda x: x.sum(-1), contract=c)

    shown_by("batch", faulty, check, batch_invariant="x")


@both_twins
@pytest.mark.parametrize("max_ulp", [None, 0.5])
def test_negation_as_a_subtraction(max_ulp, faulty):
    op, x = (lambda x: 0 - x) if faulty else np.negative, np.float32([1.5, 0, -0.0])
    shown_by(
        "sign of zero",
        faulty,
        lambda c: check_output(op, (x,), reference=np.negative, max_ulp=max_ulp, contract=c),
    )
    with verdict(faulty):
        run_declared(op, np.negative, {"x": Tensor(40)}, max_ulp=max_ulp)


def test_a_maximum_may_take_either_of_two_zeros_but_not_lose_one():
    x, y = np.float32([-0.0, 0, -0.0]), np.float32([0, -0.0, -1])
    for op in (lambda x, y: np.where(x > y, x, y), lambda x, y: np.where(x >= y, x, y)):
        check_output(op, (x, y), reference=np.maximum, max_ulp=0)
    check_output(lambda x: x * (x > 0), (y,), reference=lambda x: np.maximum(x, 0), max_ulp=0)
    with pytest.raises(KernelError, match=r"wrong sign in 1 of 3 elements, first at \[2\]"):
        check_output(lambda x, y: np.maximum(x, y) + 0, (x, y), reference=np.maximum)


def doubling(rows):
    def double(x):
        y = np.zeros_like(x)
        y[:rows] = 2 * x[:rows]
        return y

    return double


MATRIX = {"x": Tensor("rows", "cols")}
NARROW = {"cols": Size(1, 3)}


def test_a_doubling_that_stops_at_row_65535():
    members = {"sizes": NARROW, "backward": lambda grad, x: doubling(65535)(grad)}
    assert "rows=65535 passes, rows=65536 fails" in failure(
        declare(doubling(65535), doubling(None), MATRIX, **members)
    )
    assert "launch limits" in failure(declare(doubling(None), doubling(None), MATRIX, **members), GRAD)
    call(
        declare(
            doubling(65535), doubling(None), MATRIX, sizes=NARROW, contract=Contract(skip="launch limits")
        )
    )


def test_a_long_size_may_be_refused_and_is_not_tried_where_it_costs_its_square():
    def short(x):
        assert len(x) < 9999, "Too long."
        return 2 * x

    assert any(
        "Too long" in note for note in call(declare(short, doubling(None), MATRIX, sizes=NARROW)).notes
    )
    pairs = declare(lambda x: (x[:, None] < x).sum(1), lambda x: (x[:, None] < x).sum(1), {"x": Tensor("n")})
    assert any("n past 65,535" in note for note in call(pairs).notes)


@both_twins
def test_a_block_of_zeros_among_others(faulty):
    def scaled(x, guard=True):
        largest = abs(x).max(-1, keepdims=True)
        return x / np.where(largest > 0, largest, 1) if guard or not x.any() else x / largest

    with verdict(faulty):
        run_declared(lambda x: scaled(x, not faulty), scaled, {"x": Tensor(4, 32)})


@both_twins
def test_the_lowest_index_as_a_sentinel(faulty):
    def take(table, index, skips=True):
        return np.where((index >= 0) | (not skips), table[index], 0)

    inputs = {"table": Tensor(5000), "index": Tensor(3, low=-1, high=5000, dtype="int64")}
    with verdict(faulty):
        run_declared(lambda table, index: take(table, index, not faulty), take, inputs)


@pytest.mark.parametrize("lie", [None, "no fake", "mutates", "shape", "dtype", "strides"])
def test_a_registered_op_against_its_schema(torch, lie):
    name = f"optest_modes::op_{str(lie).replace(' ', '_')}"

    @torch.library.custom_op(name, mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return (x.mul_(2) + 0 if lie == "mutates" else 2 * x).contiguous()

    fakes = {"shape": lambda x: x.new_empty(1), "dtype": lambda x: x.new_empty(x.shape, dtype=torch.half)}
    fakes |= {"strides": torch.empty_like}
    if lie != "no fake":
        double.register_fake(fakes.get(lie, lambda x: x.new_empty(x.shape)))

    # Older releases of torch compare strides only on a GPU.
    x = torch.tensor(X, device="cuda" if lie == "strides" and torch.cuda.is_available() else "cpu")

    def check(c):
        return check_output(lambda x: double(x.clone()), (x,), reference=lambda x: 2 * x, contract=c)

    outcome = shown_by("schema", lie not in (None, "no fake"), check)
    assert lie != "no fake" or any("fake kernel" in note for note in outcome.notes)


def test_checks_in_several_threads_leave_torch_as_it_was(torch):
    failures, flash = [], torch.backends.cuda.flash_sdp_enabled()

    def check(factor):
        for _ in range(3):
            try:
                check_grad(lambda x: x.tanh() * factor, (torch.tensor(X),), reference=torch.tanh)
            except KernelError:
                failures.append(factor)

    threads = [threading.Thread(target=check, args=(factor,)) for factor in (1, 2, 1)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert failures == [2] * 3 and torch.backends.cuda.flash_sdp_enabled() == flash
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


FUZZED = """
import hashlib, sys, optest
if sys.argv[1:]:
    import constants
seen = hashlib.sha256()
class TestToy(optest.OpTest):
    inputs, attrs = {"x": optest.Tensor("n")}, {"k": optest.Between(0, 10**6)}
    op = lambda x, k: seen.update(repr((x.shape, k)).encode()) or x.copy()
    reference = lambda x, k: x
from optest.results.settings import settings
settings.fuzz = 100
getattr(TestToy(name := "test_fuzz[cpu-float32]"), name)()
print(seen.hexdigest())
"""


def test_fuzzed_data_does_not_follow_what_is_imported(tmp_path):
    (tmp_path / "constants.py").write_text(f"NUMBERS = {list(range(101, 4000, 7))}")
    (tmp_path / "fuzzed.py").write_text(FUZZED)
    command = [sys.executable, "fuzzed.py"]
    first, second = (subprocess.check_output(command + more, cwd=tmp_path) for more in ([], ["import"]))
    assert first == second
