"""The function form: checks for a test that already has its arrays."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..calls.contract import Contract
from ..calls.signatures import Function
from ..calls.trees import flatten
from ..checks.close import close_findings
from ..checks.gradient import gradients_to_check
from ..frameworks import framework_of
from ..frameworks.torch_modules import module_of
from ..inputs.exhaustive import every_value
from ..numerics.dtypes import as_dtype
from ..numerics.errors import UsageError
from ..numerics.tolerances import Tolerance
from ..results.records import Record
from ..results.settings import settings
from .boundary import Outcome, conclude, entry_point, outcome_of, seed_for
from .builders import Functions
from .layers import model_outcome
from .reading import Given, owner_of, read_inputs
from .real.bound import Bind, Bound

Limit = float | Mapping[int | str, float] | None


@entry_point
def check_output(
    op: Function,
    inputs: Given,
    *,
    reference: Function | None = None,
    attrs: Mapping[str, Any] | None = None,
    canonical: Function | None = None,
    draws: Function | None = None,
    chances: Function | None = None,
    max_ulp: Limit = None,
    exhaustive: bool = False,
    out_dtype: Any = None,
    contract: Contract | None = None,
    reference_framework: str | None = None,
    rtol: Limit = None,
    atol: Limit = None,
    layers: bool = True,
    seed: int | None = None,
) -> Record:
    """Check `op(*inputs, **attrs)` against `reference`, which gets float64 copies of the inputs.

    Args:
        op: The kernel: a function, or a `torch.nn.Module`.
        inputs: A tuple, passed by position, or a dict, passed by keyword. Arrays may nest.
        reference: The same in plain array operations, or another module. Only a sampler needs none.
        attrs: Keyword arguments for both.
        canonical: `canonical(out, *inputs, **attrs)` gives what to compare, where several answers are right.
        draws: For a random op, the flags or outcomes that it draws. The reference gets them as `draws`.
        chances: For a random op, the chance of each flag, or of each outcome along a last axis.
        max_ulp: A bound in units in the last place, for every output or by position. 0.5 is correct rounding.
        exhaustive: Try every value of the dtype of the one input, which has 16 bits or fewer.
        out_dtype: The dtype of the output, or a tuple for several, where it is narrower than the inputs'.
        contract: What the kernel does on purpose, such as working in place.
        reference_framework: The arrays that the reference takes, if they are not the inputs' kind.
        rtol: With `atol`, replaces the limits that optest works out. You should need neither.
        atol: See `rtol`.
        layers: Where op and reference are both modules, also judge each pair of submodules on its real
            inputs, and name the one that is wrong. False judges only the whole.
        seed: For optest's own choices. By default it follows from the test's id.

    Returns:
        What was checked, and what could not be.

    Raises:
        KernelError: The kernel is wrong.
        UsageError: The call is, which says nothing about the kernel.

    Example:
        >>> check_output(my_softmax, (x,), reference=lambda x: x.softmax(-1))
    """
    if reference is None and (chances is None or draws is not None):
        raise UsageError("check_output needs reference=, a function that computes the outputs in float64.")
    subject = Functions(
        op=op,
        reference=reference,
        reference_framework=reference_framework,
        canonical=canonical,
        draws=draws,
        chances=chances,
        out_dtype=out_dtype,
        contract=contract or Contract(),
        tolerance=Tolerance(rtol, atol, max_ulp=max_ulp),
    )
    given, seed = read_inputs(op, inputs, attrs), _seed(seed)
    arguments = (
        replace(given.arguments, args=every_value(given.arguments.args)) if exhaustive else given.arguments
    )
    record = Record(subject.name, "output", given.device.place, arguments.dtype.name)

    def bound(subject: Functions, record: Record) -> Bound:
        call = subject.call(arguments, given.framework, given.device, record, seed)
        layouts = () if exhaustive else given.layouts_for(call)
        return Bound(replace(call, layouts=layouts, generated=exhaustive, exhaustive=exhaustive))

    return conclude(record, lambda: _outcome(subject, bound, record, layers))


@entry_point
def check_grad(
    op: Function,
    inputs: Given,
    *,
    backward: Function | None = None,
    reference: Function | None = None,
    attrs: Mapping[str, Any] | None = None,
    canonical: Function | None = None,
    draws: Function | None = None,
    chances: Function | None = None,
    wrt: Iterable[str | int] | str | int | None = None,
    order: int = 1,
    double_backward: Function | None = None,
    contract: Contract | None = None,
    reference_framework: str | None = None,
    rtol: Limit = None,
    atol: Limit = None,
    max_relative_error: Limit = None,
    layers: bool = True,
    seed: int | None = None,
) -> Record:
    """Check `backward(grad_out, *inputs, **attrs)`, or the gradient that torch or JAX finds for `op`.

    The true function is `reference` if it is given, and otherwise `op` itself in float64 or float32.
    The arguments that are not listed here are those of `check_output`.

    Args:
        backward: Returns a gradient for each input. None is right only where the true gradient is zero.
        wrt: The inputs whose gradients to check, by name or position. By default these are the tensors that
            require a gradient, or else every float input, and a module's parameters.
        order: 2 checks the gradients of the backward too.
        double_backward: `double_backward(grad_grads, grad_out, *inputs, **attrs)`, for `order=2`.
        max_relative_error: Replaces the limits that optest works out. You should not need it.

    Returns:
        What was checked, and what could not be.

    Raises:
        KernelError: A gradient is wrong or missing.
        UsageError: The call is wrong, which says nothing about the kernel.

    Example:
        >>> check_grad(FusedRMSNorm(4096), (x,), reference=torch.nn.RMSNorm(4096))
    """
    if order not in (1, 2):
        raise UsageError(f"order={order!r} is not supported: give 1 or 2.")
    if double_backward is not None and order == 1:
        raise UsageError("double_backward would not be called: give order=2.")
    subject = Functions(
        op=op,
        backward=backward,
        double_backward=double_backward,
        canonical=canonical,
        draws=draws,
        chances=chances,
        for_gradients=True,
        reference=reference,
        reference_framework=reference_framework,
        contract=contract or Contract(),
        tolerance=Tolerance(rtol, atol, max_relative_error),
    )
    given, seed = read_inputs(op, inputs, attrs), _seed(seed)
    record = Record(
        subject.name, "grad" if order == 1 else "double_grad", given.device.place, given.arguments.dtype.name
    )

    def bound(subject: Functions, record: Record) -> Bound:
        call = subject.call(given.arguments, given.framework, given.device, record, seed)
        call = replace(call, layouts=given.layouts_for(call))
        asked = None if wrt is None else given.arguments.positions(wrt, "wrt")
        varied = gradients_to_check(call, asked) if asked is not None else given.wanted(call)
        return Bound(call, varied, order)

    return conclude(record, lambda: _outcome(subject, bound, record, layers))


@entry_point
def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_ulp: float | None = None,
) -> Record:
    """Compare two arrays, or two tuples of them, by the limits of their coarser dtype.

    This is for a precomputed `expected`. With a reference, `check_output` knows the rounding better.

    Args:
        actual, expected: Arrays of any framework. Large GPU arrays that pass stay on their device.
        rtol, atol: Limits of your own, in place of the dtype's.
        max_ulp: A limit in steps of the dtype. 0.5 asks for correct rounding.

    Raises:
        KernelError: They differ in shape, or by more than the limits.
    """
    tolerance, found, wanted = Tolerance(rtol, atol, max_ulp=max_ulp), flatten(actual), flatten(expected)
    for keyword, whole, leaves in (("actual", actual, found), ("expected", expected, wanted)):
        scalar = isinstance(whole, int | float | complex)
        if not leaves or not (scalar or all(map(framework_of, leaves))):
            raise UsageError(
                f"assert_close takes arrays, but {keyword} is a {type(whole).__name__}: write np.array(...)."
            )
        for leaf in () if scalar else leaves:
            _require_values(keyword, leaf)
    found, wanted = ([x if framework_of(x) else np.asarray(x) for x in side] for side in (found, wanted))
    place = owner_of(found[0]).device_of(found[0]).place
    record = Record("assert_close", "close", place, as_dtype(found[0].dtype).name)
    return conclude(record, lambda: Outcome(close_findings(found, wanted, tolerance, record)))


def _require_values(keyword: str, array: Any) -> None:
    owner = owner_of(array)
    if what := owner.peculiarity(array):
        raise UsageError(f"assert_close takes plain arrays, but {keyword} is {what}: compare its parts.")
    if owner.device_of(array).place == "meta":
        raise UsageError(f"assert_close compares values, but {keyword} is a meta tensor, which has none.")


def _outcome(subject: Functions, bind: Bind, record: Record, layers: bool) -> Outcome:
    if module_of(subject.op) is not None:
        return model_outcome(subject, bind, record, layers)
    bound = bind(subject, record)
    return outcome_of(bound.call, bound.findings(), bound.call.seed)


def _seed(seed: int | None) -> int:
    if seed is None:
        return seed_for(os.path.basename((settings.node_id or "").replace("::", " ")))
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise UsageError(f"seed={seed!r} is not a seed: give a whole number, 0 or more.")
    return seed
