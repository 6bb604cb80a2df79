import pytest

import optest


@pytest.fixture
def cupy():
    """CuPy, on a machine that has a GPU and cuDNN."""
    optest.get_operator("conv2d").kernel("cuda", "float32", {"use_cudnn": True})
    import cupy

    return cupy


@pytest.fixture
def plans(cupy, monkeypatch):
    """The plan cache of the current GPU: empty now, and as it was after the test."""
    from optest_ops.conv.cudnn_products import device_state

    state = device_state(cupy.cuda.Device().id)
    monkeypatch.setattr(state, "plans", type(state.plans)())
    monkeypatch.setattr("optest_ops.conv.dispatch.SHORTCUTS", {})
    return state.plans
