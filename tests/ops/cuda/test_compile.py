"""Every kernel that the bundled operators can launch compiles for sm_90. No GPU is needed."""

import pytest

from optest_ops import ElementwiseKernel, casting, elementwise
from optest_ops.cuda import compiler
from optest_ops.elementwise.functors import COUNT_ZEROS

pytest.importorskip("cuda.core", reason="Compiling CUDA kernels needs cuda-core and NVRTC.")

TINY = 'extern "C" __global__ void tiny(int* x) { *x = 1; }'
COMPILED = set()


def assert_all_compile(kernel, dtypes):
    # Gradients share the kernels that finish their sums.
    for instantiation in set(kernel.instantiations(dtypes)) - COMPILED:
        cubin = compiler.compile_source(instantiation.source(), "sm_90")
        assert f".text.{instantiation.entry}".encode() in cubin
        COMPILED.add(instantiation)


@pytest.mark.parametrize("op_type", elementwise.OPERATORS)
def test_elementwise(op_type):
    forward, backward = elementwise.OPERATORS[op_type].kernels
    arity = len(forward.functor.inputs)
    for dtype in elementwise.OPERATORS[op_type].dtypes:
        assert_all_compile(forward, [dtype] * (arity + 1))
        if dtype.kind != "i":
            assert_all_compile(backward, [dtype] * (2 * arity + 1))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_search_for_a_zero_divisor(dtype):
    assert_all_compile(COUNT_ZEROS, [dtype, dtype, "float32"])


@pytest.mark.parametrize("source", casting.DTYPES)
def test_cast(source):
    for dtype in casting.DTYPES:
        assert_all_compile(casting.cuda_kernel(), [source, dtype])


def test_an_error_names_the_expression_that_it_is_in():
    kernel = ElementwiseKernel("typo", ["x"], ["x", "x + w"])
    with pytest.raises(compiler.CompileError, match=r'outputs\[1\]\(1\): error: identifier "w" is undefined'):
        assert_all_compile(kernel, ["float32"] * 3)


def test_the_disk_cache_compiles_each_source_once(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTEST_CACHE_DIR", str(tmp_path))
    path = compiler.cached_cubin(TINY)
    assert compiler.cached_cubin(TINY, "sm_80") != path != compiler.cached_cubin(TINY.replace("1", "2"))
    monkeypatch.delattr(compiler, "compile_source")
    assert compiler.cached_cubin(TINY) == path
    assert path.is_relative_to(tmp_path) and path.read_bytes().startswith(b"\x7fELF")


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OPTEST_CACHE_DIR", str(tmp_path / "file"))
    assert compiler.cached_cubin(TINY).read_bytes().startswith(b"\x7fELF")


def test_bfloat16_compiles_for_a_card_with_no_instructions_for_it():
    dense = next(casting.cuda_kernel().instantiations(["float32", "bfloat16"]))
    assert compiler.compile_source(dense.source(), "sm_75").startswith(b"\x7fELF")
