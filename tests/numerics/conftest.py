import numpy as np
import pytest

from ..faults.corpus import require_device, to_framework

HOMES = [("numpy", "cpu"), ("torch", "cpu"), ("jax", "cpu"), ("torch", "cuda"), ("cupy", "cuda")]


@pytest.fixture(params=HOMES, ids="-".join)
def there(request):
    """Turns a NumPy array into one of each framework's in turn."""
    framework, place = request.param
    require_device(framework, place)
    module = pytest.importorskip(framework)
    convert = (
        module.asarray if framework == "cupy" else lambda x: to_framework(np.asarray(x), framework, place)
    )
    if framework == "jax":
        with module.enable_x64(True):
            yield convert
    else:
        yield convert
