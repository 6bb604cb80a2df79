"""Every right kernel of the corpus passes, and every wrong one fails."""

import pytest

import optest

from . import corpus

pytest.importorskip("torch")
pytest.importorskip("jax")


KNOWN_MISSES = {
    ("numpy-rsqrt_one_newton_step-output", "float16"): "An error of 2 roundings: only max_ulp shows it.",
    (
        "torch-z_term_has_no_gradient-grad",
        "float16",
    ): "Less than the error of reusing a rounded logsumexp of 24.",
}


def marks(case, dtype):
    reason = KNOWN_MISSES.get((case.id, dtype))
    return [pytest.mark.xfail(reason=reason, strict=True)] if reason else []


def parameters(is_right):
    return [
        pytest.param(case, dtype, place, id=f"{batch}-{case.id}-{place}-{dtype}", marks=marks(case, dtype))
        for batch in corpus.batches()
        for case in corpus.load(batch).values()
        if case.is_right == is_right
        for place in case.places
        for dtype in case.dtypes
    ]


@pytest.mark.parametrize(("case", "dtype", "place"), parameters(is_right=True))
def test_right_kernel_passes(case, dtype, place):
    assert corpus.run(case, dtype, device=place).status == "passed"


@pytest.mark.parametrize(("case", "dtype", "place"), parameters(is_right=False))
def test_wrong_kernel_fails(case, dtype, place):
    with pytest.raises(optest.KernelError):
        corpus.run(case, dtype, device=place)
