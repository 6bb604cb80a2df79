"""The class that users subclass."""

import unittest
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from ..calls.call import Call
from ..calls.contract import Contract
from ..numerics.dtypes import BFLOAT16, FLOAT16, as_dtype
from ..numerics.errors import Unsupported, UsageError, unknown_name
from ..numerics.tolerances import Tolerance
from ..registry.places import Place, as_place, selected_place
from ..results.findings import Finding
from ..results.messages import KernelError
from ..results.records import Record, publish
from ..results.settings import settings
from .boundary import conclude, entry_point, outcome_of, seed_for
from .builders import Registered
from .declared import declares_late
from .explicit.checks import Names, as_listed, custom_findings, gradient_findings, output_findings
from .explicit.seeding import seeded, seeded_test
from .explicit.slots import holds_dtype, stored_dtype
from .explicit.stated import Stated, read_test
from .explicit.vocabulary import EXECUTOR_KEYWORDS, Executors

if TYPE_CHECKING:
    from os import PathLike

    from ..results.cases import Case

Check = Callable[[Call, Stated], list[Finding]]
Where = Place | str | None
_CLASS_SEED = 0


class GradOptions(Executors, total=False):
    """The keywords of `OpTest.check_grad`, but for `order`."""

    no_grad_set: Names
    numeric_grad_delta: float | None
    in_place: bool
    max_relative_error: float | None
    user_defined_grads: Sequence[Any] | None
    user_defined_grad_outputs: Sequence[Any] | None
    atol: float | None
    numeric_place: Where


class OpTest(unittest.TestCase):
    """The tests of one operator, for pytest or unittest.

    Declare the operator, and get an output, a gradient and a fuzz test for each dtype and place:

        class TestSoftmax(OpTest):
            op = my_softmax
            framework = reference_framework = "torch"
            inputs = {"x": Tensor("rows", "cols")}
            dtypes = ["float32", "bfloat16"]

            def reference(self, x):
                return x.softmax(-1)

    Or, as in Paddle, set `op_type`, `inputs`, `attrs` and `outputs` in `setUp`, and call `check_output` and
    `check_grad` from tests of your own.

    Attributes:
        op, reference: The kernel and its truth: functions or modules. Like each function below, one is a
            method if its first parameter is `self`.
        backward, double_backward: For a framework with no automatic differentiation.
        op_type: A registered operator, in place of `op`, the backwards and `framework`.
        framework: The arrays that `op` takes: "numpy", "cupy", "torch" or "jax". By default "numpy", or
            "torch" for a module. `reference_framework` says the same of the reference.
        inputs: A `Tensor` for each input, by name. They may nest.
        sizes: A `Size`, `OneOf`, number or function of other sizes, for each size that is restricted.
        attrs: A value, `OneOf`, `Between` or function of sizes, for each keyword of the op.
        cases: Sizes and attributes for further tests, by title; or a file of signatures from `watch`.
        prepare: Makes the op's inputs from the drawn ones, where they depend on each other.
        dtypes: By default ["float32"].
        places: By default all of the framework's.
        order: 2 adds `test_double_grad`.
        huge: True adds `test_huge`, a case past 2^31 elements that runs under --optest-huge.
        no_need_check_grad: True skips the gradient tests.
        contract, canonical, draws, chances, wrt, out_dtype, max_ulp, exhaustive, rtol, atol: As for the
            functions `optest.check_output` and `optest.check_grad`.
    """

    op_type: str | None = None
    inputs: Any = None
    attrs: Any  # It has no default, because Paddle's tests ask hasattr(self, "attrs").
    outputs: Any = None
    dtype: Any = None
    inputs_fp32: Any = None
    places: Sequence[Place | str] | None = None
    contract: Contract | None = None
    uint16_is_bfloat16 = True
    no_need_check_grad = False
    no_grad_reason = "The class sets no_need_check_grad."
    check_pir = check_pir_onednn = check_prim = check_prim_pir = False
    _cpu_only = False
    _outputs_apply = True
    _is_running = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(set_up := vars(cls).get("setUpClass"), classmethod):

            def seeded_set_up(own: type) -> None:
                # Not the tests' seeds, or the class's arrays would repeat in each setUp.
                seed = _CLASS_SEED if hasattr(own, "_declaration") else seed_for(own.__qualname__)
                with seeded(seed, seed):
                    set_up.__func__(own)

            cls.setUpClass = classmethod(seeded_set_up)  # type: ignore[method-assign,assignment]
        if cls.inputs is not None or hasattr(cls, "op") or hasattr(cls, "reference") or declares_late(cls):
            from .declared.suite import add_tests

            add_tests(cls)

    def run(self, result: unittest.TestResult | None = None) -> unittest.TestResult | None:
        if self.outputs is None:
            self.outputs = {}  # Paddle's tests add to it without making it first.
        # A saved case must meet the same setUp again, and a declared class has other data for other seeds.
        with seeded_test(None if hasattr(self, "_declaration") else self._seed()):
            type(self)._is_running = True
            try:
                return super().run(result)
            finally:
                type(self)._is_running = False

    def check_output(
        self,
        atol: float | None = None,
        rtol: float | None = None,
        no_check_set: Names = None,
        equal_nan: bool | None = None,
        *,
        max_ulp: float | None = None,
        **executors: Unpack[Executors],
    ) -> None:
        """Compare the kernel's results with `outputs`, on every place that can run it.

        Args:
            atol, rtol: Replace the limits that optest works out. You should need neither.
            no_check_set: The names of outputs to leave out.
            equal_nan: False forbids NaN. Otherwise it must sit where `outputs` has it.
            max_ulp: A bound in units in the last place.
            executors: Paddle's `check_pir` and the like, which are ignored.

        Raises:
            KernelError: The kernel is wrong on some place.
            Unsupported: No place can run it, so the test is skipped.
        """
        __tracebackhide__ = True
        self.check_output_with_place(None, atol, rtol, no_check_set, equal_nan, max_ulp=max_ulp, **executors)

    @entry_point
    def check_output_with_place(
        self,
        place: Where,
        atol: float | None = None,
        rtol: float | None = None,
        no_check_set: Names = None,
        equal_nan: bool | None = None,
        *,
        max_ulp: float | None = None,
        **executors: Unpack[Executors],
    ) -> None:
        """`check_output` on one place."""

        def check(call: Call, stated: Stated) -> list[Finding]:
            return output_findings(call, stated, no_check_set, equal_nan)

        self._check("output", place, check, executors, tolerance=Tolerance(rtol, atol, max_ulp=max_ulp))

    def check_output_customized(
        self, checker: Callable[[list[Any]], object], **executors: Unpack[Executors]
    ) -> None:
        """Pass the outputs, in the order of their slots, to `checker`, which raises or returns False."""
        __tracebackhide__ = True
        self.check_output_with_place_customized(checker, None, **executors)

    @entry_point
    def check_output_with_place_customized(
        self, checker: Callable[[list[Any]], object], place: Where, **executors: Unpack[Executors]
    ) -> None:
        """`check_output_customized` on one place."""
        self._check("output", place, lambda call, stated: custom_findings(call, stated, checker), executors)

    def check_grad(
        self,
        inputs_to_check: Names,
        output_names: Names,
        no_grad_set: Names = None,
        numeric_grad_delta: float | None = None,
        in_place: bool = False,
        max_relative_error: float | None = None,
        user_defined_grads: Sequence[Any] | None = None,
        user_defined_grad_outputs: Sequence[Any] | None = None,
        atol: float | None = None,
        numeric_place: Where = None,
        *,
        order: int = 1,
        **executors: Unpack[Executors],
    ) -> None:
        """Check the kernel's gradients with random cotangents, on every place that can run it.

        Args:
            inputs_to_check: The names of the inputs whose gradients to check.
            output_names: The outputs that get a cotangent.
            no_grad_set: Inputs that get no gradient.
            numeric_grad_delta: Not used: each step is chosen by measurement.
            in_place: The kernel may overwrite its inputs.
            max_relative_error, atol: Replace the limits that optest works out. You should need neither.
            user_defined_grads: The expected gradients: of the outputs' mean, or for the cotangents below.
            user_defined_grad_outputs: Cotangents of your own, for `output_names`.
            numeric_place: Where the wide kernel runs that gives the true gradient.
            order: 2 checks the gradients of the backward too.
            executors: Paddle's `check_pir` and the like, which are ignored.

        Raises:
            KernelError: A gradient is wrong on some place.
            Unsupported: No place can run it, so the test is skipped.
        """
        __tracebackhide__ = True
        self.check_grad_with_place(
            None,
            inputs_to_check,
            output_names,
            no_grad_set,
            numeric_grad_delta,
            in_place,
            max_relative_error,
            user_defined_grads,
            user_defined_grad_outputs,
            atol,
            numeric_place,
            order=order,
            **executors,
        )

    @entry_point
    def check_grad_with_place(
        self,
        place: Where,
        inputs_to_check: Names,
        output_names: Names,
        no_grad_set: Names = None,
        numeric_grad_delta: float | None = None,
        in_place: bool = False,
        max_relative_error: float | None = None,
        user_defined_grads: Sequence[Any] | None = None,
        user_defined_grad_outputs: Sequence[Any] | None = None,
        atol: float | None = None,
        numeric_place: Where = None,
        *,
        order: int = 1,
        **executors: Unpack[Executors],
    ) -> None:
        """`check_grad` on one place."""

        def check(call: Call, stated: Stated) -> list[Finding]:
            if numeric_grad_delta is not None:
                call.record.note("numeric_grad_delta was not needed: each step is chosen by measurement.")
            if in_place:
                call = replace(call, contract=replace(call.contract, in_place=tuple(call.names)))
            asked = _inputs_to_check(stated, inputs_to_check, no_grad_set)
            return gradient_findings(
                call, stated, asked, output_names, order, user_defined_grads, user_defined_grad_outputs
            )

        self._check(
            "grad" if order == 1 else "double_grad",
            place,
            check,
            executors,
            tolerance=Tolerance(atol=atol, max_relative_error=max_relative_error),
            numeric_place=None if numeric_place is None else as_place(numeric_place),
        )

    def check_double_grad(
        self, inputs_to_check: Names, output_names: Names, **options: Unpack[GradOptions]
    ) -> None:
        """Check the gradients, and then the gradients of the backward itself."""
        __tracebackhide__ = True
        self.check_double_grad_with_place(None, inputs_to_check, output_names, **options)

    def check_double_grad_with_place(
        self, place: Where, inputs_to_check: Names, output_names: Names, **options: Unpack[GradOptions]
    ) -> None:
        """`check_double_grad` on one place."""
        __tracebackhide__ = True
        self.check_grad_with_place(place, inputs_to_check, output_names, order=2, **options)

    @entry_point
    def calc_output(self, place: Place | str) -> list[np.ndarray]:
        """The kernel's results on `place`, unchecked, as NumPy arrays in the order of their slots."""
        stated = read_test(self)
        where = self._candidates(stated, place)[0]
        subject = Registered(operator=stated.operator, contract=self.contract or Contract())
        record = Record(subject.name, "output", where.name, stated.arguments.dtype.name)
        call = subject.call(stated.arguments, where, record, self._seed())
        return as_listed(call.kernel(call.args), stated.bfloat16_bits)

    @classmethod
    @entry_point
    def replay(cls, case: "Case | str | PathLike[str]", place: Where = None) -> Record:
        """Run a declared class on one `Case`, or on the file that a failure saved.

        The class is set up as for its own tests. `place` is by default the first of its places.

        Raises:
            KernelError: The kernel is wrong on this case.
            UsageError: The case is damaged, or no longer fits the class.
        """
        from .declared.replaying import replay

        return replay(cls, case, place)

    @staticmethod
    def np_dtype_to_base_dtype(value: Any) -> Any:
        return value

    np_dtype_to_fluid_dtype = np_dtype_to_base_dtype

    def is_bfloat16_op(self) -> bool:
        return self._uses(BFLOAT16)

    def is_float16_op(self) -> bool:
        return self._uses(FLOAT16)

    def _uses(self, dtype: np.dtype) -> bool:
        bits = self.uint16_is_bfloat16
        named = self.dtype is not None and as_dtype(self.dtype) in (dtype, stored_dtype(dtype, bits))
        return named or holds_dtype(dtype, bits, self.inputs, self.outputs)

    def _check_grad_helper(self) -> None:
        """Set `dtype` to that of the inputs, as Paddle's tests ask before they build an op by hand."""
        stated = read_test(self)
        self.dtype = stored_dtype(stated.arguments.dtype, stated.bfloat16_bits)

    def _get_places(self) -> list[Place]:
        """The places where this test can run now."""
        stated, usable = read_test(self), []
        for place in self._candidates(stated, None):
            try:
                Registered(operator=stated.operator).kernel(stated.arguments, place)
            except Unsupported:
                continue
            usable.append(place)
        return usable

    def _seed(self) -> int:
        # Without the module, whose name depends on how the tests were started.
        return seed_for(f"{type(self).__qualname__}.{self._testMethodName}")

    def _candidates(self, stated: Stated, place: Where) -> list[Place]:
        if place is not None:
            return [selected_place(as_place(place), stated.arguments.attrs)]
        wanted = ["cpu"] if self._cpu_only and self.places is None else self.places
        return stated.operator.places(stated.arguments.attrs, wanted)

    def _check(
        self, kind: Any, place: Where, check: Check, executors: Mapping[str, Any], **options: Any
    ) -> None:
        for keyword in executors:
            if keyword not in EXECUTOR_KEYWORDS:
                raise unknown_name("keyword", keyword, _KEYWORDS[kind != "output"], "This check")
        stated = read_test(self)
        subject = Registered(operator=stated.operator, contract=self.contract or Contract(), **options)
        skips, failures, places = [], [], self._candidates(stated, place)
        for where in places:
            try:
                self._check_on(kind, where, subject, stated, check)
            except Unsupported as skip:
                skips.append(str(skip))
            except KernelError as failure:
                failures.append((where, failure))
        if failures:
            message = "\n".join(
                f"On {where}, {error}" if len(places) > 1 else str(error) for where, error in failures
            )
            raise KernelError(message, [finding for _, error in failures for finding in error.findings])
        if len(skips) == len(places):
            raise Unsupported(" ".join(dict.fromkeys(skips)))

    def _check_on(self, kind: Any, place: Place, subject: Registered, stated: Stated, check: Check) -> None:
        record = Record(subject.name, kind, place.name, stated.arguments.dtype.name)

        def run() -> Any:
            call = subject.call(stated.arguments, place, record, self._seed())
            stated.require_dtype(call)
            for note in stated.notes:
                record.note(note)
            return outcome_of(call, check(call, stated), settings.seed)

        conclude(record, run, self.id())
        if self.no_need_check_grad and kind == "output":
            unchecked = Record(record.operator, "grad", record.place, record.dtype, record.library)
            publish(replace(unchecked, status="skipped", message=self.no_grad_reason))


_KEYWORDS = (
    ["atol", "rtol", "no_check_set", "equal_nan", "max_ulp", *EXECUTOR_KEYWORDS],
    [*GradOptions.__annotations__],
)


def _inputs_to_check(stated: Stated, names: Names, no_grad_set: Names) -> list[int]:
    arguments = stated.arguments
    listed: Iterable[str] = [names] if isinstance(names, str) else names or ()
    if not listed:
        raise UsageError("inputs_to_check is empty: name the inputs whose gradients to check.")
    asked = [k for name in listed for k in arguments.positions(name, stated.operator.op_type)]
    # Paddle's tests often write set("X") or set("Filter"), which is a set of letters.
    letters = isinstance(no_grad_set, set) and next(
        (n for n in arguments.names if set(n) == no_grad_set), None
    )
    if both := set(asked) & set(arguments.positions(letters or no_grad_set or (), stated.operator.op_type)):
        raise UsageError(
            f"{arguments.names[min(both)]} is in both inputs_to_check and no_grad_set: choose one."
        )
    if absent := [arguments.names[k] for k in asked if arguments.args[k] is None]:
        raise UsageError(f"inputs_to_check names {absent[0]}, which is not among this test's inputs.")
    return sorted(asked) if isinstance(names, set | frozenset) else asked
