import pytest

import optest

from .corpus import require_device
from .planted import both_plans  # noqa: F401


@pytest.fixture
def cupy():
    optest.require_place("cuda")
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    """On a GPU."""
    module = pytest.importorskip("torch")
    require_device("torch", "cuda")
    return module


@pytest.fixture(autouse=True)
def _planted(planted):
    """Every test here may fail a kernel on purpose."""
