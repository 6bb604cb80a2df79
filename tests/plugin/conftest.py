import shutil
import subprocess
from pathlib import Path

import pytest

from .suite import Suite


@pytest.fixture
def suite(tmp_path):
    return Suite(tmp_path)


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    """The environment in which libcuda.so.1 is the one of fake_cuda.c."""
    compiler = shutil.which("cc") or pytest.skip("The fake CUDA driver needs a C compiler, cc, on PATH.")
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("fake_cuda.c")
    build = [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", source]
    subprocess.run(build, check=True)
    return {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": None}
