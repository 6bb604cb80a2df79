"""The manual, the imports and the wheel."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import optest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEEDS_GPU = "# Needs a GPU."


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)


def python(*args, cwd):
    done = subprocess.run([sys.executable, *map(str, args)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("page", "place"),
    [
        pytest.param(page, place, id=f"{page.name}-{place}")
        for page in PAGES
        for place in dict.fromkeys("cuda" if code.startswith(NEEDS_GPU) else "cpu" for code in blocks(page))
    ],
)
def test_snippets_run(page, place, tmp_path):
    """A page's blocks make one test module."""
    optest.require_place(place)
    source = "\n\n".join(code for code in blocks(page) if place == "cuda" or not code.startswith(NEEDS_GPU))
    if "optest_ops.onednn" in source or "import onednn" in source:
        optest.require_place("onednn")
    # Some pages have only top-level code, and pytest fails a run that has no test.
    (tmp_path / "test_page.py").write_text(source + "\n\ndef test_page_ran():\n    pass\n")
    python("-m", "pytest", "-q", "-p", "no:cacheprovider", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    for target, section in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", prose):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page.name)).read_text(), re.M)
        assert section in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]


def test_every_public_name_loads_and_is_in_the_reference():
    reference = (ROOT / "docs" / "api.md").read_text()
    names = [
        name
        for name in optest.__all__
        if getattr(optest, name) and not re.match(r"create_test_.+_class", name)
    ]
    assert [name for name in names if f"`{name}" not in reference] == []


def test_a_type_checker_sees_every_public_name_and_catches_slips(tmp_path):
    pytest.importorskip("mypy")
    slips = [
        "optest.check_output(abs, (), refrence=abs)",
        "optest.Contract(inplace='x')",
        "optest.chek_grad",
        "optest.OpTest().check_output(atoll=1)",
        "optest.OpTest().check_grad('X', 'Out', no_grads_set='Y')",
        "optest.OpTest().check_double_grad('X', 'Out', no_grads_set='Y')",
        "optest.create_test_fp16_class(optest.OpTest, grad_checks=False)",
        "ops.elementwise_add(1, 2, axes=1)",
        "ops.cast(1, 'int8', indtype='int8')",
    ]
    right = "optest.OpTest().check_double_grad('X', 'Out', no_grad_set={'Y'}, check_pir=True)"
    lines = ["import ops, optest", *slips, right, *(f"optest.{name}" for name in optest.__all__)]
    (tmp_path / "test_mine.py").write_text("\n".join(lines))
    done = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "test_mine.py"], cwd=ROOT, capture_output=True, text=True
    )
    refused = [lines[int(number) - 1] for number in re.findall(r"test_mine.py:(\d+): error", done.stdout)]
    assert refused == slips, done.stdout


def test_importing_everything_loads_no_test_runner_or_gpu_library(tmp_path):
    program = "import sys; from optest import *; operators(); print(*sys.modules)"
    loaded = set(python("-c", program, cwd=tmp_path).split())
    assert {"numpy", "ml_dtypes"} <= loaded
    assert not loaded & {"pytest", "hypothesis", "cupy", "torch", "jax", "cudnn"}


def test_operators_use_only_public_names():
    imports = [
        match
        for path in (ROOT / "ops").rglob("*.py")
        for match in re.findall(r"^\s*(?:from|import) optest\.\S+", path.read_text(), re.M)
    ]
    assert imports == []
    assert not any(
        "optest_ops" in line
        for path in (ROOT / "optest").rglob("*.py")
        for line in re.findall(r"^\s*(?:from|import) .*", path.read_text(), re.M)
    )


def test_wheel_runs_the_example_outside_the_checkout(tmp_path):
    pytest.importorskip("setuptools", minversion="70.1")
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("optest", "ops"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python(
        "-m",
        "pip",
        "install",
        "-q",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        source,
        cwd=tmp_path,
    )
    for package, folder in tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"][
        "package-dir"
    ].items():
        files = [path.relative_to(source / folder) for path in (source / folder).rglob("*.*")]
        assert [file for file in files if not (site / package / file).exists()] == []
    shutil.copy(ROOT / "examples" / "test_conv2d.py", site)
    program = "import optest, unittest; print(optest.__file__); unittest.main('test_conv2d')"
    assert python("-c", program, cwd=site).startswith(str(site))
