"""A stand-in for CuPy that runs the engine's own kernel source on the host, compiled by g++.

It lets a machine with no GPU test the planners, the index arithmetic, the sums and the functors together.
New memory is poisoned and fenced, and a misaligned access is reported on stderr.
"""

import ctypes
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import SkipTest, mock

import numpy as np

from optest_ops.cuda import device
from optest_ops.cuda.compiler import cache_directory
from optest_ops.cuda.launching import bind
from optest_ops.cuda.source import included

DEVICE = -1
_FENCE, _POISON = 256, 0xFB
_FLAGS = "-std=c++17 -O0 -w -shared -fPIC -fwrapv -fno-strict-aliasing -fsanitize=alignment"
_LAUNCH = """
extern "C" int launch(unsigned blocks, unsigned threads, void** arguments) {{
  static char* data[engine::OPERANDS];
  static engine::Geometry* geometry;
  for (int i = 0; i < engine::OPERANDS; ++i) data[i] = *static_cast<char**>(arguments[i]);
  geometry = static_cast<engine::Geometry*>(arguments[engine::OPERANDS]);
  thread_body = [] {{ engine::run(data, *geometry); }};
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {{
    if (!run_block(threads, {has_barriers})) return false;
  }}
  return true;
}}
extern "C" int geometry_bytes() {{ return sizeof(engine::Geometry); }}
"""
_fences = []


def _allocate(nbytes):
    memory = np.full(nbytes + 3 * _FENCE, _POISON, np.uint8)
    start = _FENCE + -memory.ctypes.data % _FENCE
    _fences.extend([memory[:start], memory[start + nbytes :]])
    return SimpleNamespace(bytes=memory[start : start + nbytes], ptr=nbytes and memory.ctypes.data + start)


class HostArray:
    """As much of `cupy.ndarray` as the operators use."""

    def __init__(self, shape, dtype, memory):
        self.memory = memory
        self.host = memory.bytes.view(dtype).reshape(shape)

    @classmethod
    def of(cls, host):
        array = cls.__new__(cls)
        array.host = host
        return array

    def __getattr__(self, name):
        if name in ("transpose", "view", "reshape"):
            return lambda *arguments: self.of(getattr(self.host, name)(*arguments))
        if name in ("shape", "strides", "dtype", "itemsize", "size", "ndim", "fill"):
            return getattr(self.host, name)
        raise AttributeError(name)

    def __getitem__(self, index):
        return self.of(self.host[index])

    def __float__(self):
        return float(self.host)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.host.ctypes.data, device_id=DEVICE)


@contextmanager
def emulated_cupy():
    if not _has_compiler():
        raise SkipTest("Running kernels on the host needs g++ 12 or later.")
    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: DEVICE, setDevice=lambda device: None),
        driver=SimpleNamespace(launchKernel=_launch_kernel),
        alloc=_allocate,
        get_current_stream=lambda device=DEVICE: SimpleNamespace(ptr=0),
    )
    real = sys.modules.get("cupy")
    sys.modules["cupy"] = SimpleNamespace(ndarray=HostArray, cuda=cuda)
    try:
        with mock.patch.multiple(device, load_kernel=_load_kernel, bind=_bind):
            yield
        assert all((fence == _POISON).all() for fence in _fences), "A kernel wrote outside its arrays."
    finally:
        _fences.clear()
        del sys.modules["cupy"]
        if real:
            sys.modules["cupy"] = real


@cache
def _has_compiler():
    if not shutil.which("g++"):
        return False
    version = subprocess.run(["g++", "-dumpversion"], capture_output=True, text=True, check=True).stdout
    return int(re.split(r"\D", version)[0]) >= 12


@cache
def _load_kernel(source, name):
    source = source.replace(included("instructions.cuh"), Path(__file__).with_suffix(".h").read_text())
    library = ctypes.CDLL(
        _compiled(source + _LAUNCH.format(has_barriers=int(name.endswith(("summing", "tiled")))))
    )
    return SimpleNamespace(kernel=SimpleNamespace(ptr=library))


def _bind(kernel, grid, threads, addresses, geometry):
    assert kernel.kernel.ptr.geometry_bytes() == geometry.nbytes
    return bind(kernel, grid, threads, addresses, geometry)


def _launch_kernel(library, blocks, _y, _z, threads, _ty, _tz, _shared, _stream, arguments, _extra):
    assert library.launch(blocks, threads, ctypes.c_void_p(arguments)), "Threads disagree on a barrier."


def _compiled(source):
    path = cache_directory() / f"{hashlib.sha256((source + _FLAGS).encode()).hexdigest()}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            subprocess.run(
                ["g++", *_FLAGS.split(), "-o", draft, "-x", "c++", "-"], input=source.encode(), check=True
            )
            draft.replace(path)
    return str(path)
