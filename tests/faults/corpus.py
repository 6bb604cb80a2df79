"""Right and wrong kernels as records, and the call that puts one through optest at default settings.

A batch is a package beside this file. Each of its modules may list cases in `CASES`.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np

import optest

FLOAT32 = ("float32",)
FLOAT16 = ("float16",)
BFLOAT16 = ("bfloat16",)
HALF = FLOAT16 + BFLOAT16
ALL = FLOAT32 + HALF
OUTPUT = ("output",)
GRAD = ("grad",)


@dataclass(frozen=True)
class Case:
    """One check of one kernel."""

    name: str
    op: Callable
    reference: Callable
    inputs: tuple[Callable[[np.random.Generator], np.ndarray], ...]
    """A maker for each input. float64 and complex128 are rounded to the dtype under test; the rest stay."""
    framework: str
    check: str
    """"output" or "grad"."""
    is_right: bool
    backward: Callable | None = None
    attrs: dict = field(default_factory=dict)
    dtypes: tuple[str, ...] = ALL
    contract: optest.Contract | None = None
    max_ulp: float | None = None
    out_dtype: str | None = None
    tf32_on_gpu: bool = False
    """The library uses TF32 for float32 on a GPU, so its user declares that there."""
    aligned_on_gpu: bool = False
    """PyTorch's fused attention ends the CUDA context on a view that starts one element in."""
    gives_reference: bool = True
    """False calls `check_grad` with the op alone; the reference then serves only the scorecard."""
    takes_float64: bool = True
    """Whether the kernel computes in float64 when given it, as the other gradient checkers need."""
    at_kinks: bool = False
    """The inputs sit where there is no derivative, which the other gradient checkers rule out."""

    @property
    def id(self):
        return f"{self.framework}-{self.name}-{self.check}"

    @property
    def places(self):
        return ("cpu",) if self.framework == "numpy" else ("cpu", "cuda")


def builders(framework):
    """`right` and `wrong` for one framework. Each returns a list of cases, one for each check.

    A right kernel gets both checks unless told otherwise, and a wrong one only the output check.
    """

    def builder(is_right, default_checks):
        def build(name, op, reference, *inputs, checks=default_checks, **options):
            return [
                Case(name, op, reference, inputs, framework, check, is_right, **options) for check in checks
            ]

        return build

    return builder(True, OUTPUT + GRAD), builder(False, OUTPUT)


def batches():
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.ispkg]


@cache
def load(batch):
    """The cases of a batch by id."""
    package = import_module(f"{__package__}.{batch}")
    cases = {}
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        for case in getattr(import_module(module.name), "CASES", ()):
            if cases.setdefault(case.id, case) is not case:
                raise ValueError(f"Batch {batch!r} has two cases with the id {case.id!r}.")
    return cases


def draw(case, dtype, seed):
    """The case's inputs as NumPy arrays."""
    rng = np.random.default_rng(seed)
    arrays = [np.asarray(make(rng)) for make in case.inputs]
    return [x.astype(optest.as_dtype(dtype)) if x.dtype in (np.float64, np.complex128) else x for x in arrays]


def to_framework(array, framework, device):
    """A copy of a NumPy array as the framework's own, made without optest's adapters."""
    if framework == "torch":
        import torch

        bits = torch.from_numpy(array.reshape(-1).view(np.uint8).copy())
        return bits.view(getattr(torch, array.dtype.name)).reshape(array.shape).to(device)
    if framework == "jax":
        import jax

        return jax.device_put(array.copy(), jax.devices(device)[0])
    return array.copy()


def require_device(framework, device):
    """Raise `optest.Unsupported`, which is a skip, unless the framework can reach the device."""
    if device == "cpu":
        return
    optest.require_place(device)
    if framework == "torch" and not import_module("torch").cuda.is_available():
        raise optest.Unsupported("This build of PyTorch cannot use the GPU.")
    if framework == "jax" and import_module("jax").default_backend() != "gpu":
        raise optest.Unsupported("This build of JAX cannot use the GPU.")


def run(case, dtype, seed=0, device="cpu"):
    """Return the check's record, or raise `optest.KernelError`."""
    require_device(case.framework, device)
    inputs = tuple(to_framework(x, case.framework, device) for x in draw(case, dtype, seed))
    contract = case.contract
    if case.tf32_on_gpu and (device, dtype) == ("cuda", "float32"):
        contract = optest.Contract(precision="tf32")
    if case.aligned_on_gpu and device == "cuda":
        contract = (contract or optest.Contract()) | optest.Contract(contiguous=True)
    shared = {"attrs": case.attrs, "contract": contract, "seed": seed}
    if case.check == "output":
        return optest.check_output(
            case.op,
            inputs,
            reference=case.reference,
            max_ulp=case.max_ulp,
            out_dtype=case.out_dtype,
            **shared,
        )
    reference = case.reference if case.gives_reference else None
    return optest.check_grad(case.op, inputs, backward=case.backward, reference=reference, **shared)
