"""The bundled operators compile for sm_90. No GPU is needed.

A structure sees only the types of its functor, so each functor is compiled with every dtype in one structure,
and with one dtype in every structure. That dtype differs from one functor to the next.
"""

import pytest

import optest
from optest_ops import ElementwiseKernel, casting, elementwise
from optest_ops.cuda import compiler
from optest_ops.cuda.source import Structure
from optest_ops.elementwise.functors import COUNT_ZEROS

pytest.importorskip("cuda.core", reason="Compiling CUDA kernels needs cuda-core and NVRTC.")

TINY = 'extern "C" __global__ void tiny(int* x) { *x = 1; }'
COMPILED = set()


def assert_all_compile(kernel, dtypes, every_structure=True):
    # Gradients share the kernels that finish their sums.
    for instantiation in set(kernel.instantiations(dtypes)) - COMPILED:
        if not every_structure and instantiation.structure is not Structure.DENSE:
            continue
        cubin = compiler.compile_source(instantiation.source(), "sm_90")
        assert f".text.{instantiation.entry}".encode() in cubin
        COMPILED.add(instantiation)


@pytest.mark.parametrize(("number", "op_type"), list(enumerate(elementwise.OPERATORS)))
def test_elementwise(number, op_type):
    operator = elementwise.OPERATORS[op_type]
    (forward, backward), dtypes = operator.kernels, operator.dtypes
    arity, chosen = len(forward.functor.inputs), dtypes[~number % len(dtypes)]
    for dtype in dtypes:
        assert_all_compile(forward, [dtype] * (arity + 1), dtype == chosen)
        if dtype.kind != "i":
            assert_all_compile(backward, [dtype] * (2 * arity + 1), dtype == chosen)


@pytest.mark.parametrize(
    ("name", "x", "y", "result"),
    [
        ("add", "float32", "complex64", "complex64"),
        ("sub", "complex128", "float64", "complex128"),
        ("mul", "complex64", "bfloat16", "complex64"),
        ("div", "float64", "complex64", "complex128"),
    ],
)
def test_a_real_and_a_complex_operand(name, x, y, result):
    forward, backward = elementwise.OPERATORS[f"elementwise_{name}"].kernels
    assert_all_compile(forward, [x, y, result], name == "mul")
    assert_all_compile(backward, [result, x, y, x, y], name == "mul")


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_search_for_a_zero_divisor(dtype):
    assert_all_compile(COUNT_ZEROS, [dtype, dtype, "float32"])


@pytest.mark.parametrize("source", casting.DTYPES)
def test_cast(source):
    chosen = casting.DTYPES[~casting.DTYPES.index(source)]
    for dtype in casting.DTYPES:
        assert_all_compile(casting.cuda_kernel(), [source, dtype], dtype == chosen)


def test_as_many_operands_as_a_kernel_may_have():
    kernel = ElementwiseKernel("wide", ["x", "like"], ["x"] * 30, sum_to=["like"] * 30)
    summing = next(i for i in kernel.instantiations(["complex128"] * 32) if i.structure is Structure.SUMMING)
    assert compiler.compile_source(summing.source()).startswith(b"\x7fELF")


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


@pytest.mark.parametrize("structure", Structure)
@pytest.mark.parametrize("capability", [35, 52, 61, 70, 75])
def test_an_old_card_gets_a_kernel_or_the_reason_why_not(capability, structure):
    from cuda.bindings import nvrtc

    backward = elementwise.OPERATORS["elementwise_pow"].kernels.backward
    source = next(i for i in backward.instantiations(["bfloat16"] * 5) if i.structure is structure).source()
    oldest = min(nvrtc.nvrtcGetSupportedArchs()[1])
    if capability >= max(oldest, 70):
        assert compiler.compile_source(source, f"sm_{capability}").startswith(b"\x7fELF")
        return
    needs = f"NVRTC .* {oldest / 10}" if capability < oldest else "The elementwise engine .* 7.0"
    with pytest.raises(optest.Unsupported, match=f"^{needs} or later, but this card has {capability / 10}"):
        compiler.cached_cubin(source, f"sm_{capability}")


def test_a_card_newer_than_the_compiler_is_unsupported():
    with pytest.raises(optest.Unsupported, match=r"does not know compute capability 99\.0"):
        compiler.compile_source(TINY, "sm_990")


def test_a_source_may_refuse_a_card():
    source = f"#if __CUDA_ARCH__ < 900\n#error Tiny needs compute capability 9.0 or later\n#endif\n{TINY}"
    assert compiler.compile_source(source, "sm_90")
    with pytest.raises(optest.Unsupported, match=r"^Tiny needs .* 9\.0 or later, but this card has 8\.6\.$"):
        compiler.compile_source(source, "sm_86")
    with pytest.raises(compiler.CompileError, match="Something else"):
        compiler.compile_source("#error Something else", "sm_86")
