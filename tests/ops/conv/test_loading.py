"""cuDNN's frontend finds its libraries in wheels, with no toolkit on the loader's path. No GPU is needed."""

import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

import optest
from optest_ops.conv import libraries

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not all(map(find_spec, ["cudnn", "cupy"])),
    reason="This needs Linux, CuPy and cuDNN's frontend.",
)

# The frontend asks for these bare names. A toolkit would hide a miss, so only what is loaded counts.
ASSERT_RUNTIME_LOADED = """
import ctypes, os

def is_loaded(name):
    try:
        return bool(ctypes.CDLL(name, os.RTLD_NOLOAD))
    except OSError:
        return False

assert is_loaded("libcudart.so.12") or is_loaded("libcudart.so.13")
"""


def run_in_a_new_process(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_choosing_the_cudnn_kernel_loads_the_runtime():
    program = """
import contextlib, optest
from optest_ops.conv.libraries import cudnn_version

with contextlib.suppress(optest.Unsupported):
    cudnn_version()
"""
    run_in_a_new_process(program + ASSERT_RUNTIME_LOADED)


def test_so_does_a_kernel_that_is_called_without_being_chosen():
    program = "from optest_ops.conv.registration import KERNELS; KERNELS['conv2d', 'cudnn'].backend"
    run_in_a_new_process(program + ASSERT_RUNTIME_LOADED)


def test_the_cudnn_wheel_may_be_anywhere_on_the_path(tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("Building a stand-in for cuDNN needs gcc.")
    library = tmp_path / "nvidia/cudnn/lib/libcudnn.so.9"
    library.parent.mkdir(parents=True)
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-x", "c", "-"]
    subprocess.run(command, input=b"long cudnnGetVersion(void) { return 91901; }", check=True)
    program = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from optest_ops.conv.libraries import cudnn_version

assert cudnn_version() >= (9,)
"""
    run_in_a_new_process(program)


def test_a_missing_runtime_is_unsupported(monkeypatch):
    from cuda import pathfinder

    def load(name):
        raise pathfinder.DynamicLibNotFoundError(f"Failure finding lib{name}.so")

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", load)
    libraries.load_cudnn_dependencies.cache_clear()
    with pytest.raises(optest.Unsupported, match=r"cuDNN cannot be loaded \(.*libcudart.* Install optest"):
        libraries.cudnn_version()
