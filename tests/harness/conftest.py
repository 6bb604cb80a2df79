import pytest


@pytest.fixture(autouse=True)
def _planted(planted):
    """Every test here may fail a kernel on purpose."""
