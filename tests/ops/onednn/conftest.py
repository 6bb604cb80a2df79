import numpy as np
import pytest

from optest import as_dtype, require_place


@pytest.fixture(autouse=True)
def _needs_onednn():
    require_place("onednn")


@pytest.fixture
def draw():
    """Makes seeded normal arrays: `draw(2, 3)`."""
    generator = np.random.default_rng(0)
    return lambda *shape, dtype="float32": generator.standard_normal(shape).astype(as_dtype(dtype))
