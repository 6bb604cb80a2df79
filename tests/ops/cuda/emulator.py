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
from math import prod
from pathlib import Path
from types import SimpleNamespace
from unittest import SkipTest, mock

import numpy as np

from optest_ops.cuda import device
from optest_ops.cuda.compiler import cache_directory
from optest_ops.cuda.source import included

DEVICE = -1
_FENCE, _POISON = 256, 0xFB
_FLAGS = "-std=c++17 -O0 -w -shared -fPIC -fwrapv -fno-strict-aliasing -fsanitize=alignment"
_LAUNCH = """
extern "C" int launch(unsigned blocks, unsigned threads, char** pointers, void* words, unsigned bytes) {{
  static char** data;
  static engine::Geometry* geometry;
  data = pointers, geometry = static_cast<engine::Geometry*>(words);
  thread_body = [] {{ engine::run(data, *geometry); }};
  if (bytes != sizeof(engine::Geometry)) return 1;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) if (!run_block(threads, {has_barriers})) return 2;
  return 0;
}}
"""
_fences = []


class HostArray:
    """As much of `cupy.ndarray` as the operators use."""

    def __init__(self, shape, dtype):
        nbytes = prod(shape) * np.dtype(dtype).itemsize
        memory = np.full(nbytes + 3 * _FENCE, _POISON, np.uint8)
        start = _FENCE + -memory.ctypes.data % _FENCE
        _fences.extend([memory[:start], memory[start + nbytes :]])
        self.host = memory[start : start + nbytes].view(dtype).reshape(shape)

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
        runtime=SimpleNamespace(getDevice=lambda: DEVICE),
        get_current_stream=lambda device=DEVICE: SimpleNamespace(ptr=0),
    )
    real = sys.modules.get("cupy")
    sys.modules["cupy"] = SimpleNamespace(ndarray=HostArray, cuda=cuda)
    try:
        with mock.patch.object(device, "load_kernel", _load_kernel):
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
    library = ctypes.CDLL(_compiled(source + _LAUNCH.format(has_barriers=int(name.endswith("summing")))))

    def kernel(grid, block, arguments):
        *arrays, geometry = arguments
        pointers = (ctypes.c_void_p * len(arrays))(*(None if a is None else a.data.ptr for a in arrays))
        status = library.launch(
            *grid, *block, pointers, ctypes.c_void_p(geometry.ctypes.data), geometry.nbytes
        )
        assert status == 0, ["", "The geometry has the wrong size.", "Threads disagree on a barrier."][status]

    return SimpleNamespace(kernel=kernel)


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
