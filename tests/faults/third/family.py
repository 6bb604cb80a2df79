"""A kernel whose keyword options plant faults, and the cases made from it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ..corpus import GRAD, OUTPUT, Case


def bind(function, options):
    return lambda *arrays: function(*arrays, **options)


@dataclass(frozen=True)
class Family:
    """The kernel is right with no options, so a wrong case with its fault left out is its mended twin."""

    framework: str
    kernel: Callable
    reference: Callable
    inputs: tuple
    backward: Callable | None = None

    def on(self, *inputs):
        return replace(self, inputs=inputs)

    def case(self, name, check, is_right, fault, **options):
        op, backward = bind(self.kernel, fault), None
        if self.backward and check == "grad":
            op, backward = bind(self.kernel, {}), bind(self.backward, fault)
        options.setdefault("takes_float64", self.framework != "numpy")
        return Case(
            name, op, self.reference, self.inputs, self.framework, check, is_right, backward, **options
        )

    def right(self, name, checks=OUTPUT + GRAD, **options):
        return [self.case(name, check, True, {}, **options) for check in checks]

    def wrong_output(self, name, fault, **options):
        return self.case(name, "output", False, fault, **options)

    def wrong_grad(self, name, fault, **options):
        return self.case(name, "grad", False, fault, **options)
