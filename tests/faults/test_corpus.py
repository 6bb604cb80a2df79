"""Every right kernel of the corpus passes, and every wrong one fails."""

import pytest

import optest

from . import corpus

pytest.importorskip("torch")
pytest.importorskip("jax")


def parameters(is_right):
    return [
        pytest.param(case, dtype, place, id=f"{batch}-{case.id}-{place}-{dtype}")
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
